"""Text generation, for teachers, policies and evaluators alike.

Callers depend on `LanguageModel`, and get one from `open_model`.
"""

from autorule.llm.base import Generation, LanguageModel, Sampling, generate_with_progress
from autorule.llm.endpoint import Endpoint
from autorule.llm.opening import open_model

__all__ = [
    "Endpoint",
    "Generation",
    "LanguageModel",
    "Sampling",
    "generate_with_progress",
    "open_model",
]
