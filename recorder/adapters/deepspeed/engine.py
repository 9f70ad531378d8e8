"""DeepSpeed's engine: its settings, its loss scale, and when it reduces gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from tracetui.trace.records import Kind, Level, Phase
from tracetui.trace.vocabulary import SCALE, SlotName

from ...buffer.records import OpenRecord, text_slot
from ...core.listeners import Listener
from ...core.patches import Function, enclosed_by, preceded_by
from ...core.session import guarded
from ...core.updates import UpdateRecorder
from ...fingerprint.machine import is_distributed
from ...tensors.digest.deferred import batched
from ...tensors.groups import group_text, members
from .optimizers import partition_of

_ENGINE = "deepspeed.runtime.engine", "DeepSpeedEngine"
_ZERO = "deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"
_ZERO_3 = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"
_REDUCES = (
    (*_ENGINE, "allreduce_gradients"),
    (*_ZERO, "reduce_ipg_grads"),
    (*_ZERO_3, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"),
)
# Each takes a parameter's `.grad` away, or copies it into a bucket on another stream.
_MOVES = (*_ZERO, "process_gradients"), (*_ZERO_3, "reduce_ready_partitions_and_remove_grads")
_SCATTER = *_ZERO_3, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
# For the fingerprint: what changes the order or the precision of sums, by the engine's method.
_SETTINGS = {
    "stage": "zero_optimization_stage",
    "accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "reduce_bucket_size": "zero_reduce_bucket_size",
    "reduce_scatter": "zero_reduce_scatter",
    "overlap_comm": "zero_overlap_comm",
    "dtypes": "get_data_types",
}


class EngineHooks(Listener):
    """Describes the engine, tracks its loss scale, and records its reduces."""

    def __init__(self, updates: UpdateRecorder) -> None:
        self.session = updates.session
        self._is_described = False
        self._owners: dict[int, tuple[str, str, str]] | None = None  # found once for each pass

    def install(self) -> None:
        self.session.listen(self)
        wrap = self.session.patches.wrap_on_import
        wrap(*_ENGINE, "backward", preceded_by(self._track))
        wrap(*_SCATTER, self._wrap_scatter)
        for method in _REDUCES:
            wrap(*method, enclosed_by(self._reduce_begins, self.session.loop.end_reduce))
        for method in _MOVES:
            wrap(*method, self._wrap_move)

    def backward_begins(self, roots: Any, *, outermost: bool) -> None:
        if outermost:
            self._owners = None

    @guarded
    def _track(self, engine: Any) -> None:
        session = self.session
        if not session.loop.on_training_thread():
            return
        if not self._is_described:
            self._is_described = True
            session.sink.describe(
                {
                    f"layout.deepspeed.{key}": value
                    if isinstance(value, int | float)
                    else str(value)
                    for key, name in _SETTINGS.items()
                    if hasattr(type(engine), name)
                    for value in [getattr(engine, name)()]
                }
            )
        scaler = getattr(engine.optimizer, "loss_scaler", None)
        if getattr(scaler, "dynamic", False):
            session.add(*session.state.start_values(scaler, lambda each: {SCALE: each.cur_scale}))

    def _wrap_move(self, original: Function) -> Function:
        def move(zero: Any, parameter: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            self._gradient_moves(parameter)
            return original(zero, parameter, *args, **kwargs)

        return move

    @guarded
    def _gradient_moves(self, parameter: torch.Tensor) -> None:
        for listener in self.session.listeners:
            listener.gradient_moves(parameter)

    @guarded
    def _reduce_begins(self, owner: object) -> Phase | None:
        loop = self.session.loop
        return loop.begin_reduce() if loop.on_training_thread() and is_distributed() else None

    def _wrap_scatter(self, original: Function) -> Function:
        # ZeRO 3 pads what it sends with uninitialised memory, so it is recorded by parameter.

        def scatter(zero: Any, parameters: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
            if (records := self._read_local(parameters)) is None:
                return original(zero, parameters, *args, **kwargs)
            with self.session.loop.sending_padding():
                partitions = original(zero, parameters, *args, **kwargs)
            self._add_reduced(records, parameters, partitions)
            return partitions

        return scatter

    @guarded
    @batched()
    def _read_local(self, parameters: Sequence[Any]) -> dict[int, OpenRecord] | None:
        """Read local gradients before the reduce overwrites them. Returns records by id."""
        session = self.session
        if not session.loop.on_training_thread():
            return None
        if self._owners is None:
            self._owners = session.state.owners() if is_distributed() else {}
        records = {}
        for parameter in () if session.steps.is_loss_only else reversed(parameters):
            if (owner := self._owners.get(id(parameter))) is None:
                continue
            model, module, name = owner
            record = OpenRecord(Kind.REDUCTION, Phase.REDUCE, Level.STEP, name, model, module)
            group = group_text(members(parameter.ds_process_group))
            record.inputs = [
                text_slot(SlotName.GROUP, group),
                *session.reader.read(SlotName.LOCAL_GRADIENT, parameter.grad, at_boundary=True),
            ]
            records[id(parameter)] = record
        return records

    @guarded
    @batched()
    def _add_reduced(
        self,
        records: dict[int, OpenRecord],
        parameters: Sequence[Any],
        partitions: Sequence[torch.Tensor],
    ) -> None:
        reader = self.session.reader
        for parameter, partition in zip(parameters, partitions, strict=True):
            piece = partition_of(parameter, partition)
            if reader.follows_ops:
                reader.writers.wrote(piece.tensor, None)
            if (record := records.get(id(parameter))) is not None:
                record.outputs = reader.read(SlotName.GRADIENT, piece)
        self.session.add(*records.values())
        for parameter, partition in zip(parameters, partitions, strict=True):
            if reader.follows_ops and id(parameter) in records:  # as views: they share a buffer
                reader.writers.wrote_part(partition, records[id(parameter)].outputs[0])
