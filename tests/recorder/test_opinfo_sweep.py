"""PyTorch's own samples of every op: recorded against unrecorded, and under poisoned memory."""

import functools
import itertools
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import recorder
from tests.training import poisoned
from tracetui.job.traces import open_trace
from tracetui.report.comparison import Comparison
from tracetui.trace.metadata import EndKind
from tracetui.trace.records import Kind

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("opinfo"),
    pytest.mark.usefixtures("one_thread"),
]

SAMPLES_PER_OP = 3


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype = torch.float32
    gradients: int = 1  # how many times to differentiate
    transposed: bool = False
    autocast: bool = False
    inference: bool = False
    on_view: bool = False  # the in-place variant, on a view


SETTINGS = {
    "backward": Setting(),
    "no gradients": Setting(gradients=0),
    "transposed": Setting(transposed=True),
    "double backward": Setting(gradients=2),
    "complex": Setting(dtype=torch.complex64),
    "autocast": Setting(autocast=True),
    "inference": Setting(gradients=0, autocast=True, inference=True),
    "in place on a view": Setting(on_view=True),
}


@functools.cache
def samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in op_db:
            if "empty" in op.name or dtype not in op.supported_dtypes("cpu"):
                continue
            torch.manual_seed(0)
            made = op.sample_inputs("cpu", dtype, op.supports_autograd, set_seed=False)
            usable = [each for each in itertools.islice(made, 60) if is_repeatable(op, each)]
            for each in usable[:: -max(1, len(usable) // SAMPLES_PER_OP)][:SAMPLES_PER_OP]:
                found.append((op, (each.input, each.args, each.kwargs)))
    return found


def is_repeatable(op, sample):
    # LAPACK's gelsy reads pivots that PyTorch leaves uninitialised: no two calls need agree.
    return op.name != "linalg.lstsq" or "gelsy" not in (*sample.args, *sample.kwargs.values())


def fresh_cases(setting):
    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach().clone()
        if setting.transposed and tensor.layout is torch.strided and tensor.dim() > 1:
            tensor = tensor.mT.contiguous().mT
        return tensor.requires_grad_(value.requires_grad and setting.gradients > 0)

    return [
        (op, tree_map(copy, sample))
        for op, sample in samples(setting.dtype)
        if op.inplace_variant or not setting.on_view
        # Called directly on such strides, this kernel leaves part of its result unwritten.
        if not (setting.transposed and op.name.endswith("flash_attention_for_cpu"))
    ]


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def results(op, sample, setting):
    first, args, kwargs = sample
    with torch.inference_mode(setting.inference), torch.autocast("cpu", enabled=setting.autocast):
        if setting.on_view:
            result = torch.stack([first, first])
            op.inplace_variant(result[0], *args, **kwargs)
        else:
            result = op.op(first, *args, **kwargs)
    latest = tensors_in(result)
    yield from latest
    inputs = [tensor for tensor in tensors_in(sample) if tensor.requires_grad]
    for remaining in reversed(range(setting.gradients)):
        roots = [tensor for tensor in latest if tensor.requires_grad]
        if roots and inputs:
            seeds = [torch.randn(root.shape, dtype=root.dtype) for root in roots]
            latest = tensors_in(
                torch.autograd.grad(
                    roots, inputs, seeds, allow_unused=True, create_graph=remaining > 0
                )
            )
            yield from latest


def outcome(op, sample, setting):
    """The results, and the errors and warnings: not every sample suits every setting."""
    torch.default_generator.manual_seed(0)
    tensors, complaints = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            tensors.extend(results(op, sample, setting))
        except Exception as error:
            complaints.append(type(error))
    return tensors, {*complaints, *(warning.category for warning in caught)}


def bits(tensor):
    with torch.inference_mode():
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    strides = [step for step, size in zip(dense.stride(), dense.shape, strict=True) if size > 1]
    data = flat.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
    return dense.dtype, dense.shape, data and strides, data


def record_sweep(path, level, setting):
    cases, outcomes = fresh_cases(setting), []
    with recorder.record(path, level=level) as run:
        for op, sample in cases:
            outcomes.append(outcome(op, sample, setting))
            run.mark(op.name, outcomes[-1][0])
            run.step()
    trace = open_trace(path).ranks[0]
    assert trace.ending.kind is EndKind.FINISHED
    assert len(trace.index) == len(cases)
    if level == "kernel":
        some = [trace.read(number).records for number in range(0, len(cases), 50)]
        assert (
            sum(any(each.kind is Kind.OP for each in records) for records in some) > len(some) / 2
        )
    return outcomes


@pytest.mark.parametrize(
    ("level", "name"),
    [("step", "backward"), ("layer", "backward"), *(("kernel", name) for name in SETTINGS)],
)
def test_recording_changes_no_result(level, name, tmp_path):
    setting = SETTINGS[name]
    cases = fresh_cases(setting)
    expected = [outcome(op, sample, setting) for op, sample in cases]
    recorded = record_sweep(tmp_path / "a.trace", level, setting)

    # Many warnings come once in a process, so the second pass may have fewer.
    changed = {
        f"{op.name} {op.variant_test_name}"
        for (op, _), (plain, allowed), (seen, complaints) in zip(
            cases, expected, recorded, strict=True
        )
        if list(map(bits, plain)) != list(map(bits, seen)) or complaints - allowed
    }
    assert not changed
    assert sum(bool(tensors) for tensors, _ in expected) > 0.7 * len(cases)


@pytest.mark.parametrize("size", [4, 100, 1000, 100_000])
def test_the_poison_reaches_tensors_as_small_as_the_samples(size):
    with poisoned(0x3C):
        for _ in range(20):
            fresh = torch.empty(size, dtype=torch.uint8)
            assert set(fresh.tolist()) == {0x3C ^ 0xFF}
            fresh.zero_()
            del fresh


def compare_poisoned(folder, record):
    paths = folder / "a.trace", folder / "b.trace"
    for path, byte in zip(paths, (0x3C, 0xC1), strict=True):
        with poisoned(byte):
            record(path)
    return Comparison(*map(open_trace, paths)).summary


@pytest.mark.parametrize("name", SETTINGS)
def test_uninitialised_memory_of_an_op_is_no_divergence(name, tmp_path):
    summary = compare_poisoned(tmp_path, lambda path: record_sweep(path, "kernel", SETTINGS[name]))
    assert summary.verdict == "identical", summary.headline


def compare_program(folder, program):
    def record(path):
        torch.manual_seed(0)
        with recorder.record(path, level="kernel") as run:
            run.mark("result", program())
            run.step()

    return compare_poisoned(folder, record)


def through(module, *inputs, train=True):
    output = tensors_in(module.train(train)(*inputs))[0]
    output.square().sum().backward()
    return output, [each.grad for each in (*module.parameters(), *inputs) if each.requires_grad]


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def bags(mode, **options):
    indices, offsets = torch.randint(50, (400,)), torch.arange(0, 600, 3).clamp(max=400)
    return through(torch.nn.EmbeddingBag(50, 8, mode=mode, **options), indices, offsets)


def ctc():
    lengths = torch.tensor([30, 22, 17]), torch.tensor([9, 4, 6])
    logits, targets = leaf(30, 3, 12), torch.randint(1, 12, (3, 9))
    torch.nn.functional.ctc_loss(logits.log_softmax(2), targets, *lengths).backward()
    return logits.grad


def convolution(*, frozen):
    module = torch.nn.Conv2d(4, 8, 3)
    images = leaf(2, 4, 12, 12).requires_grad_(frozen != "input")
    if frozen != "input":
        getattr(module, frozen).requires_grad_(False)
    return through(module, images)


def routed_rows():
    rows, experts = leaf(64, 16), torch.randint(3, (64,))
    merged = torch.empty(64, 16)
    for expert in range(3):
        merged[experts == expert] = rows[experts == expert] * expert
    merged.square().sum().backward()
    return merged, rows.grad


def partly_filled_cache():
    cache = torch.empty(64, 16)
    cache[:8] = torch.randn(8, 16)
    cache.index_copy_(0, torch.tensor([8, 9]), torch.randn(2, 16))
    return cache[torch.arange(10)]


PROGRAMS = {
    "lstm": lambda: through(torch.nn.LSTM(8, 20, 2, bidirectional=True), leaf(7, 3, 8)),
    "lstm without bias": lambda: through(torch.nn.LSTM(8, 20, bias=False), leaf(7, 3, 8)),
    "gru": lambda: through(torch.nn.GRU(8, 20, 2), leaf(7, 3, 8)),
    "ctc": ctc,
    **{f"bag {mode}": functools.partial(bags, mode) for mode in ("sum", "mean", "max")},
    "bag with padding": lambda: bags("sum", padding_idx=3),
    "batch norm in eval": lambda: through(torch.nn.BatchNorm2d(4), leaf(3, 4, 8, 8), train=False),
    "rrelu": lambda: through(torch.nn.RReLU(), leaf(30, 30)),
    "rrelu in eval": lambda: through(torch.nn.RReLU(), leaf(30, 30), train=False),
    "attention": lambda: through(
        torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), leaf(37, 2, 16)
    ),
    **{
        f"convolution, frozen {part}": functools.partial(convolution, frozen=part)
        for part in ("input", "weight", "bias")
    },
    "circular padding": lambda: through(
        torch.nn.Conv2d(4, 8, 3, padding=1, padding_mode="circular"), leaf(2, 4, 12, 12)
    ),
    "routed rows": routed_rows,
    "partly filled cache": partly_filled_cache,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_uninitialised_memory_of_a_layer_is_no_divergence(name, tmp_path):
    summary = compare_program(tmp_path, PROGRAMS[name])
    assert summary.verdict == "identical", summary.headline


def test_uninitialised_memory_that_is_read_is_a_divergence(tmp_path):
    assert compare_program(tmp_path, lambda: torch.empty(4096) + 1).verdict == "diverged"


def test_a_difference_scattered_into_empty_memory_is_still_traced(tmp_path):
    for scale in (2, 3):
        with recorder.record(tmp_path / str(scale), level="kernel") as run:
            merged = torch.empty(8)
            merged[torch.arange(4)] = torch.ones(4) * scale
            merged[torch.arange(4, 8)] = torch.ones(4)
            run.mark("result", merged + 1)
            run.step()
    summary = Comparison(open_trace(tmp_path / "2"), open_trace(tmp_path / "3")).summary
    assert summary.first.op == "aten.mul"
