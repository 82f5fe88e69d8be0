"""Text generation, for teachers and policies alike.

Callers depend on `LanguageModel`. `EndpointModel` speaks to a server, and `LocalModel` (in
`autorule.llm.local`, which imports torch) runs in this process.
"""

from autorule.llm.base import Generation, LanguageModel, Sampling
from autorule.llm.endpoint import Endpoint
from autorule.llm.served import EndpointModel

__all__ = ["Endpoint", "EndpointModel", "Generation", "LanguageModel", "Sampling"]
