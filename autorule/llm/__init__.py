"""Text generation, for teachers, policies and evaluators alike.

Callers depend on `LanguageModel`, and get one from `open_model`.
"""

from autorule.core.config import Config
from autorule.core.models import Pretrained
from autorule.llm.endpoint import Endpoint
from autorule.llm.generation import Generation, LanguageModel, Sampling, generate_with_progress
from autorule.llm.served import EndpointModel

__all__ = [
    "Endpoint",
    "Generation",
    "LanguageModel",
    "Sampling",
    "generate_with_progress",
    "open_model",
]


def open_model(
    origin: Endpoint | Pretrained, config: Config, role: str, batch_size: int, int8: bool = False
) -> LanguageModel:
    if isinstance(origin, Endpoint):
        return EndpointModel(origin)

    from autorule.llm.local import LocalModel  # It imports torch.

    return LocalModel(origin, config.hardware().with_int8(int8), role, batch_size)
