"""Text generation, for teachers, policies and evaluators alike.

Callers get a `LanguageModel` from `load_model`, and ask it through a `journal.Journal`.
"""

from autorule.core.hardware import Detect
from autorule.core.models import Pretrained
from autorule.llm import dry_run
from autorule.llm.endpoint import Endpoint
from autorule.llm.generation import CountingModel, Generation, LanguageModel, Sampling
from autorule.llm.served import EndpointModel

__all__ = ["Endpoint", "Generation", "LanguageModel", "Sampling", "load_model"]


def load_model(
    origin: Endpoint | Pretrained, hardware: Detect, role: str, batch_size: int
) -> LanguageModel:
    if dry_run.current():
        served = origin if isinstance(origin, Endpoint) else None
        return CountingModel(dry_run.Meter(role, bool(served), served.price if served else None))
    if isinstance(origin, Endpoint):
        return EndpointModel(origin)

    from autorule.llm.local import LocalModel  # It imports torch.

    return LocalModel(origin, hardware(), role, batch_size)
