"""The probe for compiled graphs, their kernels, the user's own kernels and CUDA graphs."""

from tracetui.trace.metadata import CaveatKind
from tracetui.trace.records import Level

from ...buffer.step_buffer import StepBuffer
from ...core.listeners import Listener
from ...core.session import Session
from ...core.updates import UpdateRecorder
from ...torch_compat import inductor as private
from ...torch_compat.eager import MODES_ALLOW_COMPILING
from ..ops.mode_effects import RECOMPILED
from ..ops.probe import OpCapture
from .cuda_graphs import CudaGraphCapture
from .custom import CustomKernels
from .generated import GeneratedKernels
from .graphs import GraphCapture
from .kernel_records import KernelRecorder
from .updates import CompiledUpdates


class CompiledCapture(Listener):
    """Installs the parts that the recording's level needs."""

    def __init__(self, session: Session, updates: UpdateRecorder, ops: OpCapture | None) -> None:
        self._session = session
        self._updates = CompiledUpdates(updates)
        self._ops = ops
        self._graph_count = private.compiled_graphs()

    def install(self) -> None:
        session = self._session
        kernel_recorder = KernelRecorder(session, self._ops)
        generated = GeneratedKernels(kernel_recorder)
        # At every level, since a graph may be where a step begins or ends.
        self._updates.install()
        graphs = GraphCapture(kernel_recorder, generated, self._updates)
        session.patches.wrap_on_import(*private.GRAPH, "__call__", graphs.wrap)
        if session.options.level > Level.STEP:
            CudaGraphCapture(kernel_recorder).install()
        if self._ops is None:
            return
        session.patches.wrap_on_import(*private.GENERATED_TRITON, "run", generated.wrap_triton)
        CustomKernels(kernel_recorder).install()
        if not MODES_ALLOW_COMPILING:
            session.listen(self)

    def before_write(self, step: int, part: StepBuffer) -> None:
        """In torch 2.6 a dispatch mode fails Dynamo's guards, and stays on as it recompiles."""
        before, self._graph_count = self._graph_count, private.compiled_graphs()
        if self._graph_count > before and self._session.options.level_at(step) is Level.KERNEL:
            self._session.sink.caveat(CaveatKind.PERTURBED, RECOMPILED)
