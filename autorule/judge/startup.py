"""Try a judge on cases with known answers before anything depends on it."""

import secrets
from dataclasses import dataclass

import numpy as np

from autorule.chat import Response
from autorule.errors import AutoRuleError
from autorule.judge.verdicts import Judge
from autorule.judge.vllm import prefix_cache_counters
from autorule.llm import Endpoint
from autorule.rules import Rule

_PROMPT = "Which is the largest planet?"
_REPLIES = (
    "Jupiter is the largest planet. It is a gas giant.",
    "I have no idea, but I baked a chocolate cake in my kitchen.",
)
# The first two hold for the first reply alone, and the last two for the second.
_RULES = (
    "The reply names a planet.",
    "The reply is about astronomy.",
    "The reply mentions food.",
    "The reply mentions a kitchen.",
)
_TRUTH = np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
_FEWEST_RIGHT = 7


@dataclass(frozen=True)
class StartupReport:
    right: int
    cases: int
    separation: float  # Mean probability on the true cases, less that on the false ones.
    cached_share: float | None  # Of the prompt tokens, by vLLM's own counters.

    @property
    def tells_apart(self) -> bool:
        return self.right >= _FEWEST_RIGHT

    def __str__(self) -> str:
        text = f"{self.right} of {self.cases} known cases right, separation {self.separation:.2f}"
        if self.cached_share is not None:
            text += f", {self.cached_share:.0%} of prompt tokens from the server's cache"
        return text


def check_judge(judge: Judge, vllm: Endpoint | None) -> StartupReport:
    """Raises if the judge is not answering the question at all."""
    # A conversation that the server has not seen, or its cache would look better than it is.
    prompt = f"{_PROMPT} (Ticket {secrets.randbelow(10**9)}.)" if vllm else _PROMPT
    responses = [Response(({"role": "user", "content": prompt},), reply) for reply in _REPLIES]
    before = prefix_cache_counters(vllm) if vllm else (0, 0)
    verdicts = judge.judge(responses, [Rule.model_validate(text) for text in _RULES])
    sent, cached = np.subtract(prefix_cache_counters(vllm) if vllm else (0, 0), before)

    if (failures := verdicts.failures).total() >= _TRUTH.size / 2:
        raise AutoRuleError(
            f"The judge gave no verdict on {failures.total()} of {_TRUTH.size} known cases: "
            f"{failures.most_common(1)[0][0]}\n"
            "Use an instruction-tuned model that answers at once, with its own chat template. "
            "For a served model that must think first, set judge.thinking_tokens."
        )
    found = verdicts.probabilities
    return StartupReport(
        right=int((verdicts.passed == _TRUTH).sum()),
        cases=_TRUTH.size,
        separation=float(np.nanmean(found[_TRUTH == 1]) - np.nanmean(found[_TRUTH == 0])),
        cached_share=float(cached / sent) if sent > 0 else None,
    )
