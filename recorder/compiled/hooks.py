"""Put the hooks on Inductor, Triton and CUDA graphs."""

from tracetui.store.records import Level

from ..capture.ops import OpCapture
from ..session import Session
from . import private
from .cuda_graphs import CudaGraphCapture
from .custom import CustomKernels
from .generated import GeneratedKernels
from .graphs import GraphCapture
from .imports import LatePatches
from .launcher import Launcher
from .results import Results
from .updates import CompiledUpdates


def install(session: Session, ops: OpCapture | None, updates: CompiledUpdates) -> None:
    launcher, results, late = Launcher(session, ops), Results(session), LatePatches(session)
    generated = GeneratedKernels(launcher)
    late.install()
    # At every level, since a graph may be where a step begins or ends.
    late.patch(*private.GRAPH, "__call__", GraphCapture(launcher, generated, updates, results).wrap)
    if session.options.level > Level.STEP:
        CudaGraphCapture(launcher, results).install()
    if ops is None:
        return
    custom = CustomKernels(launcher)
    custom.install()
    late.patch(*private.GENERATED_TRITON, "run", generated.wrap_triton)
    for module, owner in private.USER_TRITON:
        late.patch(module, owner, "run", custom.wrap_triton)
    for module, owner, method in private.TRIALS:
        late.patch(module, owner, method, custom.wrap_trials)
