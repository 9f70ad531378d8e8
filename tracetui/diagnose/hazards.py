"""The ops that are known to give different bits for equal inputs. The first row that fits counts.

No ATen op is tagged as such, so this follows `torch.use_deterministic_algorithms`'s own lists,
and the kernels' source where those are silent.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

from tracetui.trace.metadata import Setting
from tracetui.trace.records import Record, Role, Slot
from tracetui.trace.vocabulary import SlotName, python_value


class DeterminismLevel(IntEnum):
    """The mode of `torch.use_deterministic_algorithms`, numbered as torch does."""

    OFF = 0
    WARN_ONLY = 1
    ON = 2


def values_of(record: Record, digests: Sequence[int]) -> dict[str, Setting]:
    """A record's inputs that are not tensors. `digests` starts at its first slot."""
    both = zip(record.inputs, digests, strict=False)
    return {slot.name: python_value(slot, bits) for slot, bits in both if slot.role is Role.VALUE}


@dataclass(frozen=True)
class OpCall:
    record: Record
    arguments: Mapping[str, Setting]  # those left at their default are missing
    settings: Mapping[str, Setting]  # as its step began

    @property
    def tensors(self) -> list[Slot]:
        slots = (*self.record.inputs, *self.record.outputs)
        return [slot for slot in slots if slot.role is not Role.VALUE]

    @property
    def device(self) -> str:
        devices = (slot.device.partition(":")[0] for slot in self.tensors)
        return next((device for device in devices if device != "cpu"), "cpu")

    @property
    def dtype(self) -> str:
        return next((slot.dtype for slot in self.tensors), "")

    @property
    def threads(self) -> int:
        threads = self.settings.get("torch.num_threads")
        return threads if isinstance(threads, int) else 2

    @property
    def mode(self) -> DeterminismLevel:
        own = self.arguments.get(SlotName.DETERMINISTIC_MODE)
        if isinstance(own, int) and own in list(DeterminismLevel):
            return DeterminismLevel(own)
        if not self.settings.get("torch.deterministic_algorithms"):
            return DeterminismLevel.OFF
        warns = self.settings.get("torch.deterministic_warn_only")
        return DeterminismLevel.WARN_ONLY if warns else DeterminismLevel.ON

    def has(self, name: str) -> bool:
        return any(slot.name == name for slot in self.record.inputs)

    @property
    def scattered(self) -> int:
        """How many elements it writes by index; 0 if their order cannot matter."""
        slots = {slot.name: slot for slot in self.record.inputs if slot.role is not Role.VALUE}
        indices = [slot for name, slot in slots.items() if name.startswith(("index", "indices"))]
        source = next((slots[name] for name in ("values", "source", "src") if name in slots), None)
        if source is None or math.prod(source.shape) < 2:
            return 0
        if indices and all(slot.dtype in ("bool", "uint8") for slot in indices):
            return 0  # a mask names no element twice
        return max(math.prod(slot.shape) for slot in (source, *indices))


# From these sizes on, ATen's CPU kernels split the writes among threads.
_PARALLEL_ADDS = 32_768
_PARALLEL_WRITES = 3_000


class Remedy(str, Enum):
    """What deterministic mode does about an op."""

    FIXES = "fixes"
    FIXES_IF_STRICT = "fixes-if-strict"  # not with warn_only
    RAISES = "raises"  # and with warn_only leaves it
    NONE = "none"


@dataclass(frozen=True)
class Hazard:
    """Calls that can race. The texts are for people, and no code reads them."""

    ops: str  # a pattern for the whole name
    device: str
    why: str  # follows the op's name in a sentence
    remedy: Remedy
    when: str = ""  # `applies`, in words
    applies: Callable[[OpCall], bool] = lambda _: True
    instead: str = ""  # another way out, as a clause
    snippet: str = ""  # for that way out
    kernels: str = ""  # a pattern in the name of the device kernel that races
    needs_kernel: bool = False  # the op has other kernels, which do not race


def _aten(*names: str) -> str:
    return rf"aten\.({'|'.join(names)})_?"


def _adds(call: OpCall) -> bool:
    return bool(call.arguments.get("accumulate"))


def _adds_in_parallel(call: OpCall) -> bool:
    is_large = call.scattered >= _PARALLEL_ADDS
    return _adds(call) and call.threads > 1 and call.dtype == "float32" and is_large


def _writes_in_parallel(least: int) -> Callable[[OpCall], bool]:
    return lambda call: not _adds(call) and call.threads > 1 and call.scattered > least


def _reduces(*how: str) -> Callable[[OpCall], bool]:
    return lambda call: _rounds(call) and call.arguments.get("reduce") in how


def _rounds(call: OpCall) -> bool:
    """Integers add up the same in any order."""
    return "float" in call.dtype or "complex" in call.dtype


def _scans_one_row(call: OpCall) -> bool:
    """Only then does ATen use CUB's scan, whose blocks add what the others have finished so far."""
    shape, dim = call.tensors[0].shape if call.tensors else (), call.arguments.get("dim", 0)
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        return False
    return _rounds(call) and math.prod(shape) == shape[dim] > 1


def _selects_by_radix(call: OpCall) -> bool:
    return call.dtype == "float32" and call.arguments.get("k") in (64, 128, 256, 512, 1024)


_INDEX_PUT = ("index_put", "_index_put_impl", "_unsafe_index_put")
_ATOMICS = "adds with atomics, in no fixed order"
_LAST_WINS = "lets any writer win where indices repeat"
_UNIQUE = "make the indices unique"
_ON_CPU = "run this op on the CPU"
_ONE_THREAD = "use one thread", "torch.set_num_threads(1)"
_SCATTER_KERNEL = "_scatter_gather_elementwise_kernel"
_ATTENTION_KERNELS = "flash_bwd|FlashAttnBwd|fmha_cutlassB"
_ONE_ROW = "in floating point, over a tensor that is in effect 1-D"
_FUSED = r"_fused_.*(index_put|index_add|scatter_add|embedding_dense_backward).*"

# fmt: off
CATALOGUE = (
    Hazard(
        _aten(*_INDEX_PUT, "put"), "cpu", "adds from several threads in no fixed order",
        Remedy.FIXES, "accumulating float32, from 32,768 elements, on 2 or more threads",
        _adds_in_parallel, *_ONE_THREAD,
    ),
    Hazard(
        _aten(*_INDEX_PUT), "cpu", _LAST_WINS, Remedy.FIXES,
        "over 3,000 elements, on 2 or more threads", _writes_in_parallel(_PARALLEL_WRITES), _UNIQUE,
    ),
    Hazard(
        _aten("put"), "cpu", _LAST_WINS, Remedy.RAISES,
        "over 3,000 elements, on 2 or more threads", _writes_in_parallel(_PARALLEL_WRITES), _UNIQUE,
    ),
    Hazard(
        _aten("index_copy"), "cpu", _LAST_WINS, Remedy.FIXES,
        "over 32,768 elements, on 2 or more threads", _writes_in_parallel(_PARALLEL_ADDS), _UNIQUE,
    ),
    Hazard(
        _aten("max_unpool[23]d"), "cpu", _LAST_WINS, Remedy.RAISES, "on 2 or more threads",
        lambda call: call.threads > 1, "pool with windows that do not overlap",
    ),
    Hazard(
        _aten("linalg_lstsq"), "cpu", "varies from call to call, even on one thread", Remedy.FIXES,
        "with the default driver, gelsy",
        lambda call: call.arguments.get("driver") in (None, "gelsy"),
        "choose another driver", 'torch.linalg.lstsq(A, B, driver="gelsd")',
    ),
    Hazard(
        f"cpp{_FUSED}", "cpu", "may add with atomics, in no fixed order", Remedy.FIXES,
        "compiled by Inductor, on 2 or more threads", lambda call: call.threads > 1, *_ONE_THREAD,
    ),
    Hazard(
        rf"triton_\w+{_FUSED}", "cuda", "may add with atomics, in no fixed order", Remedy.FIXES,
        "compiled by Inductor",
    ),
    Hazard(
        _aten("index_add"), "cuda", _ATOMICS, Remedy.FIXES, "in floating point", _rounds,
        kernels="indexFunc(Small|Large)Index",
    ),
    Hazard(
        _aten("scatter_add"), "cuda", _ATOMICS, Remedy.FIXES, "in floating point", _rounds,
        kernels=_SCATTER_KERNEL,
    ),
    Hazard(
        _aten("scatter_reduce", "scatter"), "cuda", _ATOMICS, Remedy.FIXES,
        "for a floating-point sum or mean", _reduces("sum", "mean", "add"), kernels=_SCATTER_KERNEL,
    ),
    Hazard(
        _aten("scatter_reduce", "index_reduce"), "cuda", "reduces with atomics, in no fixed order",
        Remedy.RAISES, "for a floating-point product or mean", _reduces("prod", "mean"), _ON_CPU,
    ),
    Hazard(
        _aten(*_INDEX_PUT, "index_copy", "scatter"), "cuda", _LAST_WINS, Remedy.FIXES,
        "writing a tensor by index", lambda call: not _adds(call) and call.scattered > 1, _UNIQUE,
    ),
    Hazard(
        _aten("put", "max_unpool[23]d"), "cuda", "writes in no fixed order", Remedy.RAISES,
        instead="use index_put",
    ),
    Hazard(
        _aten("embedding_dense_backward"), "cuda", _ATOMICS, Remedy.FIXES,
        "when it takes its atomic kernel", kernels="compute_grad_weight_atomic", needs_kernel=True,
    ),
    Hazard(
        _aten("_embedding_bag(_dense)?_backward"), "cuda", _ATOMICS, Remedy.RAISES,
        "with mode='max'", lambda call: call.arguments.get("mode") == 2, "use another mode",
    ),
    Hazard(
        _aten("(_scaled_dot_product)?_(flash|efficient|cudnn)_attention_backward"), "cuda",
        "splits the keys and adds their gradients in no fixed order", Remedy.FIXES_IF_STRICT,
        instead="use the math backend, with `sdpa_kernel(SDPBackend.MATH)`",
        kernels=_ATTENTION_KERNELS,
    ),
    Hazard(
        r"(?!aten\.|compiled graph).*(attn|attention).*(backward|bwd).*", "cuda", _ATOMICS,
        Remedy.NONE, "outside ATen, unless it is asked to be deterministic",
        lambda call: not call.arguments.get("deterministic"),
        "pass that library's `deterministic=True`", kernels=_ATTENTION_KERNELS, needs_kernel=True,
    ),
    Hazard(
        _aten("convolution_backward"), "cuda", "may take a cuDNN algorithm that adds with atomics",
        Remedy.FIXES, "unless cudnn.deterministic is set",
        lambda call: not call.settings.get("cudnn.deterministic"),
        "restrict cuDNN alone", "torch.backends.cudnn.deterministic = True", "wgrad|dgrad",
    ),
    Hazard(
        _aten(
            "replication_pad[123]d_backward", "max_pool3d_with_indices_backward",
            "upsample_(bilinear2d|trilinear3d)_backward", "reflection_pad2d_backward",
        ),
        "cuda", _ATOMICS, Remedy.FIXES,
    ),
    Hazard(
        _aten(
            "_adaptive_avg_pool[23]d_backward", "adaptive_max_pool2d_backward",
            "avg_pool3d_backward", "fractional_max_pool[23]d_backward",
        ),
        "cuda", _ATOMICS, Remedy.RAISES, instead="use AvgPool2d, MaxPool2d or mean()",
    ),
    Hazard(
        _aten("upsample_(linear1d|bicubic2d)_backward", "_upsample_bi(linear|cubic)2d_aa_backward"),
        "cuda", _ATOMICS, Remedy.RAISES, instead="interpolate with mode='nearest'",
    ),
    Hazard(
        _aten("reflection_pad[13]d_backward"), "cuda", _ATOMICS, Remedy.RAISES,
        instead="pad with flip() and cat()",
    ),
    Hazard(
        _aten("grid_sampler_[23]d_backward", "cudnn_grid_sampler_backward", "_ctc_loss_backward"),
        "cuda", _ATOMICS, Remedy.RAISES, instead=_ON_CPU,
    ),
    Hazard(
        _aten("nll_loss2d_forward"), "cuda", _ATOMICS, Remedy.RAISES, "for a sum or mean",
        lambda call: call.arguments.get("reduction") != 0,
        "pass reduction='none', and take the mean yourself",
    ),
    Hazard(
        _aten("histc"), "cuda", "adds in no fixed order", Remedy.RAISES,
        "in floating point", _rounds, _ON_CPU,
    ),
    Hazard(
        _aten("cumsum"), "cuda", "adds in no fixed order", Remedy.FIXES, _ONE_ROW, _scans_one_row,
    ),
    Hazard(
        _aten("cumprod", "logcumsumexp", "_logcumsumexp"), "cuda",
        "combines its blocks in no fixed order", Remedy.NONE, _ONE_ROW, _scans_one_row, _ON_CPU,
    ),
    Hazard(
        _aten("topk"), "cuda", "picks any of equal values", Remedy.FIXES,
        "from torch 2.13 with CuTeDSL, in float32, for k a power of two from 64 to 1,024",
        _selects_by_radix, kernels="cutlass|RadixSelectTopK", needs_kernel=True,
    ),
    Hazard(
        _aten("bmm"), "cuda", "takes a cuSPARSE algorithm that adds in no fixed order",
        Remedy.FIXES, "with a sparse operand", lambda call: call.has("self.indices"),
    ),
    Hazard(
        _aten("bincount"), "cuda", _ATOMICS, Remedy.RAISES, "with weights",
        lambda call: call.has("weights"), "use index_add under deterministic mode",
    ),
    Hazard(
        _aten("(nan)?median"), "cuda", "returns the index of any one of equal values",
        Remedy.RAISES, "along a dimension", lambda call: call.has("dim"), "use a stable sort",
    ),
)
# fmt: on

_SAFE_FROM = {
    Remedy.FIXES: DeterminismLevel.WARN_ONLY,
    Remedy.FIXES_IF_STRICT: DeterminismLevel.ON,
    Remedy.RAISES: DeterminismLevel.ON,
}


@functools.lru_cache(maxsize=4096)
def hazards_for(op: str) -> tuple[Hazard, ...]:
    # The patterns backtrack, and a name in a trace may be of any length.
    return tuple(each for each in CATALOGUE if re.fullmatch(each.ops, op[:300]))


def hazard_of(call: OpCall) -> Hazard | None:
    """None if the op is not known to race on this device, at this size, under these settings."""
    for row in hazards_for(call.record.name):
        kernels = call.record.kernels if row.needs_kernel else ()
        may_have_launched = not kernels or any(re.search(row.kernels, k.name) for k in kernels)
        if row.device == call.device and row.applies(call) and may_have_launched:
            return None if call.mode >= _SAFE_FROM.get(row.remedy, len(DeterminismLevel)) else row
    return None


def hazard_of_caught(op: str, call: OpCall | None) -> tuple[Hazard | None, DeterminismLevel]:
    """The row and the mode of an op that was seen to race. With no call, only its name is known."""
    if call is not None:
        return hazard_of(call), call.mode
    rows = hazards_for(op)
    return rows[0] if len({row.remedy for row in rows}) == 1 else None, DeterminismLevel.OFF
