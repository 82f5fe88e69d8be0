"""The eval stage: sample each policy, check its rules, and compare it with the baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from autorule.core import secrets
from autorule.core.config import Config
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_jsonl, write_json, write_jsonl
from autorule.core.logs import check_failures, logger, progress
from autorule.core.models import is_same_model, release_memory
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.data import Splits
from autorule.evaluation import results, winrate
from autorule.evaluation.evaluator import Evaluator
from autorule.evaluation.policies import ALPACA_EVAL, CHOSEN, Policy, Reply, load_items
from autorule.reward import RuleReward, reward_fingerprint

Row = dict[str, Any]

_REPLIES_A_CALL = 64


class Evaluated(NamedTuple):
    prompts: int
    failed_judgments: int


class Evaluation:
    """With no policy named, it compares a run's own: after GRPO against before."""

    def __init__(self, config: Config, splits: Splits | None, run: Run) -> None:
        self._config, self._run, settings = config, run, config.eval
        self._own = None if settings.source else splits  # Its prompts may have rules of their own.
        self._folder = run.stage("eval").path
        self._calls = self._folder / "calls.jsonl"
        self._items = load_items(settings, config.data, config.seed, splits)
        if not self._items:
            raise UsageError(
                "There are no test prompts. Raise data.test_share, or set eval.source."
            )
        is_wanted = settings.policies or config.evaluator.model or config.evaluator.url
        self._evaluator = (
            Evaluator(config.evaluator, config.hardware, self._calls) if is_wanted else None
        )
        self._difficulties = None
        if settings.difficulty:
            self._difficulties = winrate.read_difficulties(Path(settings.difficulty))

    def fingerprint(self) -> Fingerprint:
        config, evaluator = self._config, self._evaluator
        free = (
            "policies",
            "baseline",
            "source",
            "difficulty",
            "api_key_env",
            "batch_size",
            "price",
        )
        settings: Row = {"eval": secrets.omitted(config.eval.changed(*free))}
        models = {f"policy {policy.name}": policy.identity for policy in self._policies}
        if config.eval.policies and config.grpo.template_kwargs:  # Or GRPO's own record has them.
            settings["chat_template_kwargs"] = config.grpo.template_kwargs
        if evaluator:
            prompts = {name: prompt.hash for name, prompt in evaluator.prompts.items()}
            settings["evaluator"] = {**config.evaluator.outcome_settings(), "prompts": prompts}
            models["evaluator"] = evaluator.identity
        inputs = {
            "prompts": digest([asdict(item) for item in self._items]),
            "baseline": self._policies[0].name,
            "difficulties": digest(list((self._difficulties or {}).items())),
        }
        inputs |= self._own.checklist_inputs if self._own else {}
        base = reward_fingerprint(config) if config.rules else Fingerprint({}, {}, {}, config.seed)
        return base.extended(settings, inputs, models)

    def execute(self) -> Evaluated:
        replies = {policy.name: self._sample(policy) for policy in self._policies}
        thinking = self._config.reward.include_thinking
        rows = {
            name: [_row(name, reply, thinking) for reply in each] for name, each in replies.items()
        }
        reward = RuleReward(self._config, splits=self._own) if self._config.rules else None
        if reward:
            reward.rules.save(self._run.eval_rules)
        for name in replies:
            results.export(name, replies[name], self._folder)
            for row, more in zip(rows[name], self._measure(replies[name], reward), strict=True):
                row.update(more)
        write_jsonl(self._run.eval_outputs, [row for each in rows.values() for row in each])

        baseline, *challengers = replies
        rules = reward.rules if reward else None
        policies = {name: results.describe(rows[name], rules) for name in rows}
        judgments = []
        for name in challengers if self._evaluator else ():
            judgments += (judged := self._judge(baseline, name, replies))
            policies[name]["versus"] = winrate.summarise(judged, self._difficulties)
        write_jsonl(self._run.eval_judgments, judgments)
        if self._calls.exists():  # Their order must not tell of a race, or an outage.
            write_jsonl(self._calls, sorted(read_jsonl(self._calls), key=lambda row: row["key"]))
        metrics = {"prompts": len(self._items), "baseline": baseline, "policies": policies}
        write_json(self._run.stage("eval").metrics, {"format": FORMAT, **metrics, **self._about()})
        return Evaluated(len(self._items), sum(row["preference"] is None for row in judgments))

    @cached_property
    def _policies(self) -> list[Policy]:
        """The baseline first."""
        config, settings = self._config, self._config.eval
        named = partial(Policy, settings=settings, template_kwargs=config.grpo.template_kwargs)
        if not settings.policies:
            if not self._run.stage("grpo").finished:
                raise UsageError("No policy is named. Pass --policy, or give --out a trained run.")
            start = self._run.starting_policy(config)
            before = named(str(start.model), name="before", revision=start.revision)
            baseline = named(settings.baseline) if settings.baseline else before
            return [baseline, named(str(self._run.stage("grpo").model), name="after")]
        usual = ALPACA_EVAL if settings.source == ALPACA_EVAL else CHOSEN
        specs = [settings.baseline or usual, *settings.policies]
        if specs[0] == CHOSEN and not settings.baseline and self._items[0].chosen is None:
            specs = specs[
                len(specs) > 2 :
            ]  # With nothing chosen, the first policy is the baseline.
        policies = list(map(named, specs))
        seen: Counter[str] = Counter()
        for policy in policies:
            seen[name := policy.name] += 1
            policy.name += f" ({seen[name]})" if seen[name] > 1 else ""
        return policies

    def _with_checklists(self, replies: Sequence[Reply]) -> list[Response]:
        own = self._own
        return [
            replace(r.response, checklist=own.checklist(r.item.prompt) if own else ())
            for r in replies
        ]

    def _sample(self, policy: Policy) -> list[Reply]:
        config = self._config
        replies, failures = policy.reply(self._items, self._calls, config.hardware, config.seed)
        release_memory()
        _check(f"replies of {policy.name}", Counter(failures), len(replies) + len(failures))
        return replies

    def _measure(self, replies: Sequence[Reply], reward: RuleReward | None) -> list[Row]:
        """Each reply's verdicts, and its grade if it answers an MT-Bench question."""
        found: list[Row] = [{} for _ in replies]
        if reward:
            starts = range(0, len(replies), _REPLIES_A_CALL)
            responses = self._with_checklists(replies)
            batches = [responses[at : at + _REPLIES_A_CALL] for at in starts]
            scored = [reward.evaluate(each) for each in progress(batches, "rules", len(batches))]
            found = [row for scores in scored for row in scores.rows(with_probabilities=True)]
            if reason := next((scores.failure for scores in scored if scores.failure), None):
                failed = sum(row["score"] is None for row in found)
                _check("rule checks", Counter({reason: failed}), len(found))
        if (evaluator := self._evaluator) and evaluator.is_chat and replies[0].item.category:
            grades = evaluator.grade(replies)
            _check("grades", Counter({evaluator.failure: grades.count(None)}), len(grades))
            found = [{**row, "grade": grade} for row, grade in zip(found, grades, strict=True)]
        return found

    def _judge(self, baseline: str, name: str, replies: dict[str, list[Reply]]) -> list[Row]:
        assert self._evaluator
        both = _matched(replies[baseline], replies[name])
        verdicts = self._evaluator.compare([(a.response, b.response) for a, b in both])
        failed = sum(verdict["preference"] is None for verdict in verdicts)
        _check("comparisons", Counter({self._evaluator.failure: failed}), len(both))
        return [
            {
                "item": a.item.id,
                "instruction": a.item.instruction,
                "output_1": a.response.text,
                "generator_1": baseline,
                "output_2": b.response.text,
                "generator_2": name,
                "annotator": self._evaluator.identity,
                **verdict,
            }
            for (a, b), verdict in zip(both, verdicts, strict=True)
        ]

    def _about(self) -> Row:
        if not (evaluator := self._evaluator):
            return {"evaluator": None}
        runs = [self._run, *(r for spec in self._config.eval.policies for r in _runs_around(spec))]
        trained_by = [
            run.stage("grpo").record()["models"] for run in runs if run.stage("grpo").finished
        ]
        named = {"judge": self._config.judge.model, "reward_model": self._config.reward_model.model}
        roles = {
            role.replace("_", " ")
            for models in (*trained_by, named)
            for role in named
            if is_same_model(models.get(role), evaluator.identity)
        }
        note = evaluator.note
        if roles:
            note = (
                f"also the training {' and '.join(sorted(roles))}, so it cannot see it being gamed"
            )
            logger.warning(f"the evaluator is {note}. Name another --evaluator.")
        return {"evaluator": {"name": evaluator.identity, "note": note}}


def _matched(baseline: Sequence[Reply], replies: Sequence[Reply]) -> list[tuple[Reply, Reply]]:
    """On the first turn alone: after it, the two have different conversations."""
    base = {reply.item.id: reply for reply in baseline if reply.turn == 1}
    return [(base[r.item.id], r) for r in replies if r.turn == 1 and r.item.id in base]


def _runs_around(policy: str) -> list[Run]:
    """The run that a model, adapter or checkpoint folder may lie in."""
    return [Run(folder) for folder in Path(policy).resolve().parents][1:3]


def _row(policy: str, reply: Reply, include_thinking: bool) -> Row:
    return {
        "policy": policy,
        "item": reply.item.id,
        "turn": reply.turn,
        "category": reply.item.category,
        "prompt": reply.response.prompt,
        "response": as_scored([reply.response], include_thinking)[0].text,
        "cut_short": reply.cut_short,
    }


def _check(what: str, reasons: Counter[str], total: int) -> None:
    check_failures(reasons, total, f"{what} failed", "Fix that")
