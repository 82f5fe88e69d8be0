"""Count the calls that a judge would make, less those that its cache would save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autorule.core.chat import Response
from autorule.core.config import JudgeConfig
from autorule.core.hardware import Detect
from autorule.judge import loading
from autorule.judge.backends.question import Question
from autorule.judge.backends.vllm import VllmJudge
from autorule.judge.cache import Entry, VerdictCache
from autorule.judge.conditions import conditions_of
from autorule.judge.judging import RuleJudge
from autorule.judge.student import Student
from autorule.judge.verdicts import Verdicts
from autorule.llm.forecast import Forecast, Step, tokens
from autorule.rules import Rule


class JudgeForecast:
    """A real `RuleJudge` decides what would be asked. Behind it is a counter, and not a model."""

    def __init__(self, settings: JudgeConfig, hardware: Detect, forecast: Forecast) -> None:
        self._student = loading.student_of(settings)
        self._settings = (settings.fallback or settings) if self._student else settings
        self._hardware, self.forecast = hardware, forecast
        self._judge: RuleJudge | None = None
        self._unsaved = _Unsaved(self._settings)
        self._is_batched = False

    def add(self, name: str, responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        if conditions_of(rules):
            self.forecast.note("A condition that is not yet judged is counted as if it held.")
        if any(rule.needs_judge for rule in rules):
            self._count(self._opened(rules), name, responses, rules)

    def add_unsaved(self, name: str, responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        """For verdicts that are asked for whatever the cache holds."""
        if any(rule.needs_judge for rule in rules):
            self._count(replace(self._opened(rules), cache=None), name, responses, rules)

    def add_draws(
        self, name: str, responses: Sequence[Response], rules: Sequence[Rule], draws: int
    ) -> None:
        """Repeats that only a chat server with no log-probabilities is asked for."""
        if not (rules and self._settings.url) or self._student:
            return
        judge, saved = self._opened(rules), self._unsaved.saved
        if self._is_batched or not saved <= {0, 1}:
            return
        if not saved:
            calls = draws * len(responses) * len(rules)
            self.forecast.note(
                f"If the judge gives no log-probabilities, {name} adds {calls:,} calls."
            )
        for number in range(draws if saved else 0):
            self._count(judge.for_draw(number), name, responses, rules)

    def _count(
        self, judge: RuleJudge, name: str, responses: Sequence[Response], rules: Sequence[Rule]
    ) -> None:
        step = self.forecast.step(name, self._settings)
        counter = _Counter(step, self._settings, self._is_batched, self._student)
        replace(judge, back_end=counter).judge(responses, rules)

    def _opened(self, rules: Sequence[Rule]) -> RuleJudge:
        """Weights are not loaded, so a local judge's saved verdicts cannot be found."""
        settings = self._settings
        if self._judge is None and not settings.url:
            self._judge = RuleJudge(None, cache=self._unsaved)
            self.forecast.note("A local judge is free, and its count takes in what it has saved.")
        elif self._judge is None:
            unchecked = settings.model_copy(update={"startup_check": False})
            judge = loading.load_judge(unchecked, self._hardware, rules)
            self._is_batched = isinstance(judge.back_end, VllmJudge)
            self._judge = replace(judge, cache=self._unsaved if judge.cache else None)
            if settings.startup_check:
                checked = loading.at_its_url(self._judge, settings)
                self._count(checked, "start-up check", *loading.known_cases(self._is_batched))
        return self._judge


@dataclass
class _Counter:
    step: Step
    settings: JudgeConfig
    is_batched: bool  # A reply's rules go in one call.
    student: Student | None  # It answers what it knows, at no cost.
    cache_name: str = ""

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        question, thinking = Question(self.settings), self.settings.thinking_tokens or 1
        asked = self.student.unknown(rules) if self.student else rules
        frames = sum(tokens(question.messages("", "", question.statement(r))) for r in asked)
        calls, written = (1, len(asked)) if self.is_batched else (len(asked), thinking)
        for response in responses if asked else ():
            material = "".join(question.roughly_fitted(*Question.material(response)))
            read = frames + len(asked) * tokens([], material)
            self.step.add(calls, read, written, written)
        return Verdicts(rules, [[1.0] * len(rules)] * len(responses), [False] * len(responses))


class _Unsaved(VerdictCache):
    """Reads the real cache, and only remembers what it is given."""

    def __init__(self, settings: JudgeConfig) -> None:
        super().__init__(settings.cache_dir)
        self._counted: dict[str, Entry] = {}
        self.saved: set[float] = set()  # The real probabilities that were found.

    def read(self, keys: Sequence[str]) -> dict[str, Entry]:
        found = super().read(keys)
        self.saved |= {probability for probability, _ in found.values()}
        return found | {key: self._counted[key] for key in keys if key in self._counted}

    def write(self, entries: Mapping[str, Entry]) -> None:
        self._counted |= entries
