"""Recording changes no bit of a run, even for the ops that a bare dispatch mode does change."""

import contextlib
from functools import cache, partial

import pytest
import torch
from torch import linalg, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import recorder
from recorder.probes.ops.mode_effects import SENSITIVE_COMPOSITES, SENSITIVE_NODES
from recorder.torch_compat.eager import MODES_ALLOW_COMPILING
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import CaveatKind, EndKind
from tracetui.trace.records import Kind, Phase

STEPS = 2
SIZE = 48
LEVELS = ["step", "layer", "kernel"]

pytestmark = pytest.mark.usefixtures("one_thread")


class BareMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return tensor.dtype, tensor.stride(), flat.view(torch.uint8).numpy().tobytes()


def train(build, shape, context):
    """The final weights, and whatever else the model kept."""
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with context:
        for _ in range(STEPS):
            optimizer.zero_grad()
            output = model(torch.randn(shape))
            (output * torch.randn(output.shape)).sum().backward()
            optimizer.step()
    return [bits(each) for each in (*model.state_dict().values(), *getattr(model, "kept", ()))]


def finished_trace(path, *, is_perturbed=False):
    trace = open_trace(path).ranks[0]
    assert trace.ending.kind is EndKind.FINISHED
    assert len(trace.index) == STEPS
    assert [each.kind for each in trace.caveats] == [CaveatKind.PERTURBED] * is_perturbed
    return trace


def ops_of(trace):
    return [record for record in trace.read(STEPS - 1).records if record.kind is Kind.OP]


def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1) for _ in range(2)))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten()),
        nn.Linear(200, 10),
    )


class Recurrent(nn.LSTM):
    def forward(self, batch):
        return super().forward(batch)[0]


MODELS = {
    "transformer": (transformer, (12, 4, 32)),
    "cnn": (cnn, (4, 3, 16, 16)),
    "lstm": (partial(Recurrent, 16, 24, num_layers=2, dropout=0.1), (12, 4, 16)),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", MODELS)
def test_recording_leaves_a_models_weights_alone(name, level, tmp_path):
    expected = train(*MODELS[name], contextlib.nullcontext())
    assert train(*MODELS[name], recorder.record(tmp_path / "a", level=level)) == expected
    assert bool(ops_of(finished_trace(tmp_path / "a"))) == (level == "kernel")


EVALUATED = {
    "linear": lambda: nn.Linear(8, 24),
    "gru": lambda: nn.GRU(8, 8),
    "lstm": lambda: nn.LSTM(8, 8, proj_size=4),
    "attention": lambda: nn.MultiheadAttention(8, 2, batch_first=True),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.no_grad])
def test_an_eval_pass_on_a_strided_batch_keeps_its_bits(grad_mode, tmp_path):
    """`matmul` picks its formula by whether a view of a weight requires a gradient."""
    torch.manual_seed(0)
    models = {name: build().eval() for name, build in EVALUATED.items()}
    batches = [torch.randn(size, 8, 7).permute(2, 0, 1) for size in (1, 3)]

    def evaluate():
        with grad_mode():
            for name, model in models.items():
                for batch in batches:
                    result = model(*[batch] * (3 if name == "attention" else 1))
                    yield name, (result[0] if isinstance(result, tuple) else result).tolist()

    expected = list(evaluate())
    with recorder.record(tmp_path / "a", level="kernel"):
        seen = list(evaluate())
    assert [each[0] for each, own in zip(expected, seen, strict=True) if each != own] == []
    assert any(each.kind is Kind.OP for each in open_trace(tmp_path / "a").ranks[0].read(0).records)


class Around(nn.Module):
    """Trains through one function, keeping its results and gradients: the update rounds them."""

    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SIZE, SIZE))
        self.function = function
        self.kept = []

    def forward(self, batch):
        x = self.weight * batch
        x.register_hook(self.kept.append)
        self.kept.append(self.function(x))
        return x * self.kept[-1].abs().mean() if not self.kept[-1].requires_grad else self.kept[-1]


def frozen(function, *, autocast=False, inference=False):
    def call(x):
        with torch.inference_mode(inference), torch.autocast("cpu", enabled=autocast):
            result = function(x.detach())
        return result.clone()

    return call


def on_view(write):
    def call(x):
        copy = x.clone()
        write(copy[3:], x)
        return copy

    return call


def smoothed_losses(x):
    labels = torch.randint(SIZE, (8, SIZE)).index_fill(1, torch.arange(0, SIZE, 3), -100)
    weight = torch.rand(SIZE)
    return torch.stack([F.cross_entropy(x, each, weight, label_smoothing=0.3) for each in labels])


def ctc(x):
    lengths = torch.tensor([48, 40, 30, 20]), torch.tensor([9, 7, 3, 5])
    return F.ctc_loss(x.view(SIZE, 4, 12).log_softmax(2), torch.randint(1, 12, (4, 9)), *lengths)


def least_squares(x):
    # Not the default driver, which reads uninitialised pivots and differs from call to call.
    system = torch.complex(x, x.T)
    fit = linalg.lstsq(system[:, :20], system[:, 20:], driver="gels")
    return fit.solution.abs() + fit.residuals


@torch.library.custom_op("same_bits::norms", mutates_args=())
def norms(x: torch.Tensor) -> torch.Tensor:
    return torch.vmap(torch.dot)(x, x)


def encoder_fast_path(x):
    with torch.no_grad():
        return nn.TransformerEncoderLayer(SIZE, 4, 64, batch_first=True).eval()(x[None])


@torch.library.custom_op("same_bits::correlate", mutates_args=())
def correlate(x: torch.Tensor) -> torch.Tensor:
    spectrum = torch.fft.rfft(x)
    return torch.fft.irfft(spectrum * spectrum.conj())


@torch.library.custom_op("same_bits::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def rows(x):
    return x.view(SIZE, 1, SIZE)


BOUNDED = ("clamp", "clamp_max", "clamp_min", "fmax", "fmin", "maximum", "minimum")


def against_a_row(name):
    return lambda x: getattr(x.T, name)(x[0])


def against_a_row_in_place(name):
    def call(x):
        copy = x.T.clone()
        getattr(copy[3:], f"{name}_")(x[0])
        return copy

    return call


# By the name of the op that the trace shows in their place, and a variant.
DIVERTED = {
    "bilinear": frozen(lambda x: F.bilinear(x, x, torch.randn(5, SIZE, SIZE)), autocast=True),
    "binary_cross_entropy_with_logits_backward": lambda x: F.binary_cross_entropy_with_logits(
        x.bfloat16(), torch.rand(SIZE, SIZE)
    ),
    **{f"{name}_backward": against_a_row(name) for name in BOUNDED},
    **{f"{name}_backward on a view": against_a_row_in_place(name) for name in BOUNDED[:3]},
    "cross_entropy_loss": smoothed_losses,
    "ctc_loss": ctc,
    "cumprod_backward": lambda x: (x - x.detach() * (x > 2)).cumprod(1),
    "cumprod_backward on a view": on_view(lambda view, x: view.cumprod_(1)),
    "linalg_det_backward": lambda x: torch.autograd.grad((x / 4).det(), x, create_graph=True)[0],
    "linalg_eig_backward": lambda x: linalg.eig(x).eigenvectors.abs(),
    "linalg_eigvals": frozen(linalg.eigvals),
    "linalg_eigvalsh": frozen(linalg.eigvalsh),
    "linalg_householder_product_backward": lambda x: linalg.householder_product(
        x.T / 9, x[0].detach()
    ),
    "linalg_svdvals": frozen(linalg.svdvals),
    "linalg_svdvals in cond": frozen(linalg.cond),
    "linear": lambda x: F.linear(x.view(4, 12, -1).mT.bfloat16(), x[:, :12].bfloat16(), x[1]),
    "masked_fill_backward": lambda x: x.masked_fill(x > 0, x[0, 0]),
    "masked_fill_backward on a view": on_view(lambda view, x: view.masked_fill_(view > 0, x[0, 0])),
    "masked_select_backward": lambda x: x.T.masked_select(x > 0),
    "matmul": lambda x: rows(x) @ torch.randn(1, SIZE, SIZE),
    "matmul with out": frozen(lambda x: torch.matmul(rows(x), x[None], out=torch.empty(0))),
    "max_backward": lambda x: x.T.max(),
    "max_pool1d": frozen(lambda x: F.max_pool1d(x.view(4, 12, SIZE).mT, 3)),
    "median_backward": lambda x: x.T.median(),
    "min_backward": lambda x: x.T.min(),
    "nanmedian_backward": lambda x: x.T.nanmedian(),
    "ormqr_backward": lambda x: torch.ormqr(x.T / 9, x[0].detach(), torch.randn(SIZE, SIZE)),
    "pinverse": frozen(torch.pinverse, autocast=True),
    "prod_backward": lambda x: x[0].prod(),
    "prod_backward along a dimension": lambda x: x.prod(1),
    "prod_backward recomputed": partial(checkpoint, lambda x: x.prod(1), use_reentrant=True),
}

# These kernels call other ops, and need the dispatch keys that a mode turns off.
NESTING = {
    "lstsq": least_squares,
    "pinv": frozen(linalg.pinv, autocast=True),
    "affine_grid": frozen(
        lambda x: F.affine_grid(x.view(-1, 2, 3), (384, 1, 5, 5), False), autocast=True
    ),
    "encoder fast path": frozen(encoder_fast_path, autocast=True),
    "composite in inference": frozen(torch.cov, autocast=True, inference=True),
    "custom op with conj": frozen(correlate),
    "custom op with vmap": frozen(norms),
    "custom op in autocast": frozen(square, autocast=True),
}
if hasattr(linalg, "polar"):
    NESTING["polar"] = frozen(lambda x: linalg.polar(x)[1], autocast=True)
FUNCTIONS = DIVERTED | NESTING

# A mode changes the path that these take, but not their bits in every build of PyTorch.
MAY_AGREE = {"ctc_loss", "cumprod_backward", "cumprod_backward on a view", "linalg_eigvals"}
# Nor on every CPU: which sum rounds otherwise depends on its vector units.
MAY_AGREE |= {"bilinear", "prod_backward"}
if torch.__version__ < "2.14":
    MAY_AGREE |= {name for name in DIVERTED if name.split("_backward")[0] in BOUNDED}
# Under a mode eig skips a check and vmap raises; pinverse is diverted for the sake of pinv.
MAY_AGREE |= {"linalg_eig_backward", "custom op with vmap", "pinverse"}


def train_around(function, context):
    return train(partial(Around, function), (SIZE, SIZE), context)


@cache
def unrecorded(name):
    return train_around(FUNCTIONS[name], contextlib.nullcontext())


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_recording_leaves_a_sensitive_op_alone(name, level, tmp_path):
    expected = unrecorded(name)
    assert train_around(FUNCTIONS[name], recorder.record(tmp_path / "a", level=level)) == expected
    recorded = {op.name for op in ops_of(finished_trace(tmp_path / "a"))}
    if level == "kernel" and name in DIVERTED:
        assert f"aten.{name.split()[0]}" in recorded


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - MAY_AGREE))
def test_a_bare_mode_does_change_a_sensitive_op(name):
    expected = unrecorded(name)
    assert train_around(FUNCTIONS[name], BareMode()) != expected


def test_every_diverted_op_has_a_case():
    listed = {name.removeprefix("aten.") for name in SENSITIVE_NODES.values()}
    listed |= {name.partition(".")[0] for name in SENSITIVE_COMPOSITES}
    assert listed == {name.split()[0] for name in DIVERTED}


def test_backward_of_a_diverted_op_keeps_its_module_and_line(tmp_path):
    def function(x):
        product = rows(x) @ torch.randn(1, SIZE, SIZE)
        torch.zeros(1)  # makes no node, and must not claim the last one
        return product

    recording = recorder.record(tmp_path / "a", level="kernel")
    train(lambda: nn.Sequential(Around(function)), (SIZE, SIZE), recording)
    ops = ops_of(finished_trace(tmp_path / "a"))
    (forward,) = (op for op in ops if op.name == "aten.matmul")
    (backward,) = (op for op in ops if op.name == "aten.bmm" and op.phase is Phase.BACKWARD)
    assert (backward.module, backward.source) == ("0", forward.source)
    assert forward.source.endswith(f":{function.__code__.co_firstlineno + 1}")
    assert {op.source for op in ops if op.name == "aten.zeros"}.isdisjoint(
        op.source for op in ops if op.phase is Phase.BACKWARD
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_code_with_diverted_ops_keeps_its_bits(dynamic, tmp_path):
    def function(x):
        product = x.unsqueeze(1) @ x.detach()[None]
        return F.linear(product, x, linalg.svdvals(x.detach())).tanh().prod(2)

    def train_compiled(context):
        torch.compiler.reset()
        options = {"backend": "aot_eager", "fullgraph": True, "dynamic": dynamic}
        return train_around(torch.compile(function, **options), context)

    recorded = train_compiled(recorder.record(tmp_path / "a", level="kernel"))
    assert recorded == train_compiled(contextlib.nullcontext())
    assert ops_of(finished_trace(tmp_path / "a", is_perturbed=not MODES_ALLOW_COMPILING))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_arithmetic_on_a_gradient_known_to_be_zero_keeps_its_bits(dtype, tmp_path):
    def results():
        x = torch.ones(3, dtype=dtype, requires_grad=True)
        (zero,) = torch.autograd.grad(x.sgn().sum(), x)  # a ZeroTensor, which has no memory
        found = zero + 1, zero + 0.1, zero - 0.1, 0.1 - zero, zero + True, zero * 2, zero / 3
        return [(each.dtype, each.clone().tolist()) for each in (*found, zero.add(0.1, alpha=3))]

    expected = results()
    with recorder.record(tmp_path / "a", level="kernel") as run:
        for _ in range(STEPS):
            assert results() == expected
            run.step()
    finished_trace(tmp_path / "a")


def test_backward_that_should_raise_still_raises(tmp_path):
    vectors = linalg.eig(torch.randn(8, 8, dtype=torch.cfloat, requires_grad=True)).eigenvectors
    with recorder.record(tmp_path / "a", level="kernel") as run:
        with pytest.raises(RuntimeError, match="ill-defined"):
            vectors.imag.sum().backward()
        run.mark("after", torch.ones(3).exp())
        run.step()
    assert "aten.exp" in {
        record.name for record in open_trace(tmp_path / "a").ranks[0].read(0).records
    }


def test_forward_mode_through_torch_func_keeps_its_bits(tmp_path):
    def function(x):
        normalise = partial(F.layer_norm, normalized_shape=(SIZE,))
        return torch.func.jvp(normalise, (x,), (torch.randn_like(x),))[1]

    expected = train_around(function, contextlib.nullcontext())
    assert train_around(function, recorder.record(tmp_path / "a", level="kernel")) == expected
    finished_trace(tmp_path / "a")


def test_forward_mode_derivative_that_a_mode_changes_is_reported(tmp_path):
    x = torch.randn(SIZE, SIZE)
    with recorder.record(tmp_path / "a", level="kernel") as run, forward_ad.dual_level():
        run.mark("tangent", forward_ad.unpack_dual(forward_ad.make_dual(x, x).prod(1)).tangent)
        run.step()
    (caveat,) = open_trace(tmp_path / "a").ranks[0].caveats
    assert caveat.kind is CaveatKind.PERTURBED
    assert "aten.prod" in caveat.text
