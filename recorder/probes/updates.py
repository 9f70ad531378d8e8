"""TRANSITIONAL: what compiled/updates.py subclasses."""

from typing import Any

from ..adapters.torch_optim import TorchUpdater
from ..core.updates import UpdateRecorder


class UpdateCapture:
    recorder: UpdateRecorder

    def __init__(self, session: Any) -> None:
        self.session = session

    def install(self) -> None:
        pass

    @property
    def _updates(self) -> int:
        return self.recorder.count

    def _before(self, optimizer: Any, args: Any, kwargs: Any, frame: Any) -> None:
        self.recorder.begin(TorchUpdater(optimizer), frame)

    def _after(self, frame: Any) -> None:
        self.recorder.end(frame)

    def _begin(self, optimizer: Any) -> None:
        self.recorder.add_unread(TorchUpdater(optimizer))

    def _finish(self, optimizer: Any) -> None:
        pass
