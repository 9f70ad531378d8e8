"""Scripts often try one forward pass and only then load their checkpoint."""

from torch import nn

from ..core.session import Session
from ..state.registry import Model, parameters_of
from ..torch_compat import eager as private


class TrialPasses:
    """Starts the run again where a model was reloaded or rebuilt before any training."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._weights: dict[Model, list[tuple[int, int]]] = {}

    @property
    def are_possible(self) -> bool:
        return not (self._session.loop.has_trained or self._session.steps.written)

    def pass_ended(self, module: nn.Module) -> None:
        if self.are_possible and (place := self._session.models.get(module)):
            self._weights[place.model] = _weight_versions(place.model)

    def restart_if_reloaded(self, model: Model) -> None:
        session, before = self._session, self._weights.get(model)
        if not self.are_possible:
            return
        reloaded = before is not None and before != _weight_versions(model)
        if not (reloaded or session.models.merged):
            return
        if session.models.merged:  # a part ran while its model was built, which was no pass
            session.steps.withdraw_ends()
        session.models.merged.clear()
        self._weights.clear()
        session.steps.restart()
        session.state.forget_models()
        for known in session.models.known:
            if known.started:
                known.started = False
                session.start_model(known)


def _weight_versions(model: Model) -> list[tuple[int, int]]:
    root = model.root()
    parameters = [] if root is None else parameters_of(root)
    return [(id(p), private.version(p)) for p in parameters if not nn.parameter.is_lazy(p)]
