"""One way to a language model, whether it is served or runs here."""

from autorule.config import Config
from autorule.llm.base import LanguageModel
from autorule.llm.endpoint import Endpoint
from autorule.llm.served import EndpointModel
from autorule.models import Pretrained


def open_model(
    origin: Endpoint | Pretrained, config: Config, role: str, batch_size: int, int8: bool = False
) -> LanguageModel:
    if isinstance(origin, Endpoint):
        return EndpointModel(origin)

    from autorule.llm.local import LocalModel  # It imports torch.

    return LocalModel(origin, config.hardware().with_int8(int8), role, batch_size)
