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
    """Calls that can race."""

    id: str  # of its words in tracetui/report/hazards.py
    ops: str  # a pattern for the whole name
    device: str
    remedy: Remedy
    applies: Callable[[OpCall], bool] = lambda _: True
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
_SCATTER_KERNEL = "_scatter_gather_elementwise_kernel"
_ATTENTION_KERNELS = "flash_bwd|FlashAttnBwd|fmha_cutlassB"
_FUSED = r"_fused_.*(index_put|index_add|scatter_add|embedding_dense_backward).*"

# fmt: off
CATALOGUE = (
    Hazard("cpu-indexed-add", _aten(*_INDEX_PUT, "put"), "cpu", Remedy.FIXES, _adds_in_parallel),
    Hazard(
        "cpu-index-put", _aten(*_INDEX_PUT), "cpu", Remedy.FIXES,
        _writes_in_parallel(_PARALLEL_WRITES),
    ),
    Hazard("cpu-put", _aten("put"), "cpu", Remedy.RAISES, _writes_in_parallel(_PARALLEL_WRITES)),
    Hazard(
        "cpu-index-copy", _aten("index_copy"), "cpu", Remedy.FIXES,
        _writes_in_parallel(_PARALLEL_ADDS),
    ),
    Hazard(
        "cpu-unpool", _aten("max_unpool[23]d"), "cpu", Remedy.RAISES, lambda call: call.threads > 1
    ),
    Hazard(
        "cpu-lstsq", _aten("linalg_lstsq"), "cpu", Remedy.FIXES,
        lambda call: call.arguments.get("driver") in (None, "gelsy"),
    ),
    Hazard("cpu-compiled", f"cpp{_FUSED}", "cpu", Remedy.FIXES, lambda call: call.threads > 1),
    Hazard("compiled", rf"triton_\w+{_FUSED}", "cuda", Remedy.FIXES),
    Hazard(
        "index-add", _aten("index_add"), "cuda", Remedy.FIXES, _rounds,
        kernels="indexFunc(Small|Large)Index",
    ),
    Hazard(
        "scatter-add", _aten("scatter_add"), "cuda", Remedy.FIXES, _rounds, kernels=_SCATTER_KERNEL
    ),
    Hazard(
        "scatter-sum", _aten("scatter_reduce", "scatter"), "cuda", Remedy.FIXES,
        _reduces("sum", "mean", "add"), kernels=_SCATTER_KERNEL,
    ),
    Hazard(
        "scatter-product", _aten("scatter_reduce", "index_reduce"), "cuda", Remedy.RAISES,
        _reduces("prod", "mean"),
    ),
    Hazard(
        "indexed-write", _aten(*_INDEX_PUT, "index_copy", "scatter"), "cuda", Remedy.FIXES,
        lambda call: not _adds(call) and call.scattered > 1,
    ),
    Hazard("put", _aten("put", "max_unpool[23]d"), "cuda", Remedy.RAISES),
    Hazard(
        "embedding", _aten("embedding_dense_backward"), "cuda", Remedy.FIXES,
        kernels="compute_grad_weight_atomic", needs_kernel=True,
    ),
    Hazard(
        "embedding-bag", _aten("_embedding_bag(_dense)?_backward"), "cuda", Remedy.RAISES,
        lambda call: call.arguments.get("mode") == 2,
    ),
    Hazard(
        "attention", _aten("(_scaled_dot_product)?_(flash|efficient|cudnn)_attention_backward"),
        "cuda", Remedy.FIXES_IF_STRICT, kernels=_ATTENTION_KERNELS,
    ),
    Hazard(
        "library-attention", r"(?!aten\.|compiled graph).*(attn|attention).*(backward|bwd).*",
        "cuda", Remedy.NONE, lambda call: not call.arguments.get("deterministic"),
        kernels=_ATTENTION_KERNELS, needs_kernel=True,
    ),
    Hazard(
        "convolution", _aten("convolution_backward"), "cuda", Remedy.FIXES,
        lambda call: not call.settings.get("cudnn.deterministic"), kernels="wgrad|dgrad",
    ),
    Hazard(
        "pad-or-resize",
        _aten(
            "replication_pad[123]d_backward", "max_pool3d_with_indices_backward",
            "upsample_(bilinear2d|trilinear3d)_backward", "reflection_pad2d_backward",
        ),
        "cuda", Remedy.FIXES,
    ),
    Hazard(
        "pooling",
        _aten(
            "_adaptive_avg_pool[23]d_backward", "adaptive_max_pool2d_backward",
            "avg_pool3d_backward", "fractional_max_pool[23]d_backward",
        ),
        "cuda", Remedy.RAISES,
    ),
    Hazard(
        "interpolation",
        _aten("upsample_(linear1d|bicubic2d)_backward", "_upsample_bi(linear|cubic)2d_aa_backward"),
        "cuda", Remedy.RAISES,
    ),
    Hazard("reflection-pad", _aten("reflection_pad[13]d_backward"), "cuda", Remedy.RAISES),
    Hazard(
        "grid-or-ctc",
        _aten("grid_sampler_[23]d_backward", "cudnn_grid_sampler_backward", "_ctc_loss_backward"),
        "cuda", Remedy.RAISES,
    ),
    Hazard(
        "nll-loss", _aten("nll_loss2d_forward"), "cuda", Remedy.RAISES,
        lambda call: call.arguments.get("reduction") != 0,
    ),
    Hazard("histc", _aten("histc"), "cuda", Remedy.RAISES, _rounds),
    Hazard("cumsum", _aten("cumsum"), "cuda", Remedy.FIXES, _scans_one_row),
    Hazard(
        "cumprod", _aten("cumprod", "logcumsumexp", "_logcumsumexp"), "cuda", Remedy.NONE,
        _scans_one_row,
    ),
    Hazard(
        "topk", _aten("topk"), "cuda", Remedy.FIXES, _selects_by_radix,
        kernels="cutlass|RadixSelectTopK", needs_kernel=True,
    ),
    Hazard("sparse-bmm", _aten("bmm"), "cuda", Remedy.FIXES, lambda call: call.has("self.indices")),
    Hazard("bincount", _aten("bincount"), "cuda", Remedy.RAISES, lambda call: call.has("weights")),
    Hazard("median", _aten("(nan)?median"), "cuda", Remedy.RAISES, lambda call: call.has("dim")),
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
