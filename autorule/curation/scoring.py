"""Score each reply of a file, with the judge's reasons if they are wanted; or rank several
replies, and make pairs of the best and the worst.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Message, Response, stored
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.logs import logger
from autorule.core.resources import Template, quoted
from autorule.curation.inspection import TRL_COLUMNS
from autorule.data.columns import Row, beside
from autorule.data.replies import Answered, Candidates
from autorule.judge.backends.question import Question
from autorule.judge.cache import VerdictCache
from autorule.judge.loading import local_source
from autorule.judge.verdicts import Verdicts, warn_of_constant_rules
from autorule.llm import Endpoint, Sampling, load_model
from autorule.llm.generation import generate_with_progress
from autorule.reward import RuleReward
from autorule.reward.reward import Shortfall

_REASON_TOKENS = 96

_CHUNK_ROWS, _CHUNK_ROWS_OF_CHECKS = 64, 512  # Rows are printed a chunk at a time.
# Some rows lack these, and a user's column must have one name in every row.
_ADDED = ("vetoed_by", "not_applicable", "missing", "notes", "truncated", "degrees")


class Explainer:
    def __init__(self, settings: JudgeConfig, hardware: Detect) -> None:
        origin = Endpoint(settings, "judge") if settings.url else local_source(settings, hardware)
        self._model = load_model(
            origin, lambda: hardware().with_int8(settings.int8), "judge", settings.batch_size
        )
        thinking = settings.thinking_tokens or 0
        self._sampling = Sampling(_REASON_TOKENS + thinking, thinking=bool(thinking))
        self._question, self._prompt = Question(settings), Template("judge/explain")
        self._cache = VerdictCache.of(settings)
        server = [settings.url, settings.model] if settings.url else []
        self._fingerprint = [origin.identity, settings.outcome_settings(), *server]
        self.failures: Counter[str] = Counter()

    def reasons(
        self, responses: Sequence[Response], verdicts: Verdicts
    ) -> list[dict[str, str | None]]:
        """By rule id, for the verdicts that the model gave. None where it gave no reason."""
        asked, conversations = [], []
        for row, response in enumerate(responses):
            conversation, reply = self._question.roughly_fitted(response)
            parts = filter(None, (verdicts.row(row), verdicts.checklists[row]))
            for rule, is_met in (p for v in parts for p in zip(v.rules, v.passed[0], strict=True)):
                if reply.strip() and rule.check is None and not np.isnan(is_met):
                    asked.append((row, rule.id))
                    messages = self._prompt.messages(
                        conversation=conversation,
                        reply=reply,
                        rule=quoted(rule.text),
                        is_met=is_met,
                    )
                    conversations.append(messages)
        keys = [digest([self._fingerprint, each]) for each in conversations]
        known = self._cache.read_reasons(keys) if self._cache else {}
        lacking = {k: each for k, each in zip(keys, conversations, strict=True) if k not in known}
        order = list(lacking)
        questions = [*lacking.values()]
        for at, answer in generate_with_progress(self._model, questions, self._sampling, "reasons"):
            if not (reason := answer.text.strip()):
                self.failures[answer.error or "the answer is empty"] += 1
                continue
            known[order[at]] = reason
            if self._cache:
                self._cache.write_reason(order[at], reason)
        reasons: list[dict[str, str | None]] = [{} for _ in responses]
        for key, (row, rule_id) in zip(keys, asked, strict=True):
            reasons[row][rule_id] = known.get(key)
        return reasons


def score(
    reward: RuleReward,
    config: Config,
    replies: Sequence[Answered],
    probabilities: bool,
    explain: bool,
) -> Iterator[Row]:
    shortfall, passed = Shortfall(), []
    can_explain = explain and reward.judge.is_generative
    explainer = Explainer(config.judge, config.hardware) if can_explain else None
    if explain and not explainer:
        logger.warning("only a chat judge gives reasons. Name one with --judge or --judge-url.")
    size = _CHUNK_ROWS if reward.judge.back_end or reward.model else _CHUNK_ROWS_OF_CHECKS
    for start in range(0, len(replies), size):
        responses, own_columns = zip(*replies[start : start + size], strict=True)
        scores = shortfall.noted(reward.evaluate(responses))
        passed.append(scores.verdicts.passed)
        rows = scores.rows(probabilities)
        if explainer:
            reasons = explainer.reasons(reward.as_scored(responses), scores.verdicts)
            rows = [row | {"reasons": each} for row, each in zip(rows, reasons, strict=True)]
        for row, own in zip(rows, own_columns, strict=True):
            yield beside(own, row, _ADDED)

    for reason, count in explainer.failures.most_common(1) if explainer else ():
        logger.warning(f"{count} reasons are missing: {reason}")
    warn_of_constant_rules(reward.rules.rules, np.vstack(passed))
    shortfall.check(has_gaps=False)  # Each row is there, and says what it lacks.
    scored = len(replies) - shortfall.unscored
    theirs = " and their own" if any(each.response.checklist for each in replies) else ""
    logger.info(
        f"Scored {scored} of {len(replies)} rows on {len(reward.rules.rules)} rules{theirs}."
    )


@dataclass(frozen=True)
class Ranked:
    candidates: Candidates
    scores: list[float | None]

    @property
    def order(self) -> list[int]:
        """Of those with a score, the best first. Equals keep their order."""
        known = [(-score, at) for at, score in enumerate(self.scores) if score is not None]
        return [at for _, at in sorted(known)]

    def row(self) -> Row:
        best = next(iter(self.order), None)
        return beside(self.candidates.row, {"scores": self.scores, "best": best})

    def pair(self, min_margin: float, as_text: bool) -> Row | None:
        known = [score for score in self.scores if score is not None]
        margin = round(max(known) - min(known), 9) if known else 0
        if not margin or margin < min_margin:
            return None
        chosen, rejected = (self.candidates.responses[self.order[at]] for at in (0, -1))
        pair = _as_columns(chosen, rejected, as_text) | {"margin": margin}
        return beside(self.candidates.own, pair, TRL_COLUMNS)


def rank(reward: RuleReward, rows: Sequence[Candidates], as_pairs: bool) -> Iterator[Ranked]:
    """By the rules' score, or by the whole reward where that has more to it."""
    shortfall, has_lost_a_pair = Shortfall(), False
    groups = reward.evaluate_groups([[*row.responses.values()] for row in rows], "rank", shortfall)
    for (scores, place), row in zip(groups, rows, strict=True):
        values = (scores.reward if scores.shows_reward else scores.rule_mean)[place]
        known = {
            at: round(float(v), 9)
            for at, v in zip(row.responses, values, strict=True)
            if not np.isnan(v)
        }
        has_lost_a_pair |= len(known) < len(row.responses) and len({*known.values()}) < 2
        yield Ranked(row, [known.get(at) for at in range(row.places)])
    shortfall.check(shortfall.had_outage or (as_pairs and has_lost_a_pair))


def _as_columns(chosen: Response, rejected: Response, as_text: bool) -> Row:
    if as_text:
        return {
            "prompt": chosen.prompt[0]["content"],
            "chosen": chosen.written,
            "rejected": rejected.written,
        }
    return {"prompt": chosen.prompt, "chosen": _as_stored(chosen), "rejected": _as_stored(rejected)}


def _as_stored(response: Response) -> list[Message]:
    turns = (
        t._replace(written=response.written) if t is response.answer else t for t in response.turns
    )
    return list(stored(turns))
