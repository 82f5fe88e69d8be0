"""What a report shows of a run, whose stages may be missing or unfinished."""

from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.files import read_jsonl, read_versioned
from autorule.core.run import FORMAT, STAGES, Run
from autorule.rules import Rule, RuleSet

Row = dict[str, Any]

_SOURCES_A_RULE, _PROMPTS_SHOWN = 8, 24


class RunView:
    def __init__(self, run: Run, with_text: bool) -> None:
        if not any(run.stage(name).path.is_dir() for name in STAGES):
            raise UsageError(f"{run.path} holds no run. Give the directory that --out named.")
        self.run, self._with_text = run, with_text
        self.name = run.path.resolve().name
        self.stages = {
            name: run.stage(name).record() for name in STAGES if run.stage(name).finished
        }
        self.unfinished = [n for n in STAGES if run.stage(n).path.is_dir() and n not in self.stages]
        self.unfinished += [f"{n} (incomplete)" for n in self.stages if run.stage(n).gaps]
        self.audit, self.evaluation = self._metrics("audit"), self._metrics("eval")
        self.steps = _rows(run.stage("grpo").metrics_log)
        self.warnings = _rows(run.warnings)

    @cached_property
    def rule_set(self) -> RuleSet | None:
        """The one that was trained on, or else the latest."""
        run = self.run
        files = (run.pinned_rules, run.audited_rules, run.selected_rules, run.extracted_rules)
        return next((RuleSet.load(file) for file in files if file.is_file()), None)

    @cached_property
    def rules(self) -> list[Row]:
        audited = {rule["id"]: rule for rule in self.audit["rules"]} if self.audit else {}
        policies = self.evaluation["policies"] if self.evaluation else {}
        rates = [{r["id"]: r["rate"] for r in p.get("pass_rates", [])} for p in policies.values()]
        return [
            {
                "rule": rule,
                "audit": audited.get(rule.id, {}),
                "flags": [
                    n for n, p in audited.get(rule.id, {}).get("probes", {}).items() if p["flagged"]
                ],
                "rates": [each.get(rule.id) for each in rates],
                "sources": self._sources(rule),
            }
            for rule in (self.rule_set.rules if self.rule_set else ())
        ]

    @cached_property
    def replies(self) -> list[list[Row]]:
        """For some prompts, each policy's reply."""
        by_item: dict[tuple[str, int], list[Row]] = {}
        for row in _rows(self.run.eval_outputs) if self._with_text else ():
            by_item.setdefault((row["item"], row["turn"]), []).append(row)
        return list(by_item.values())[:_PROMPTS_SHOWN]

    def _sources(self, rule: Rule) -> list[Row]:
        return [self._studied[pair] for pair in rule.pairs if pair in self._studied][
            :_SOURCES_A_RULE
        ]

    @cached_property
    def _studied(self) -> dict[str, Row]:
        """The pairs that the teacher saw, each with its chain."""
        folders = [self.run.stage("extract").path, *self.run.stage("select").path.glob("round-*")]
        found: dict[str, Row] = {}
        for folder in folders if self._with_text else ():
            chains = {row["pair"]: row for row in _rows(folder / "chains.jsonl")}
            pairs = [row for row in _rows(folder / "pairs.jsonl") if row["pair"] in chains]
            found |= {row["pair"]: row | chains[row["pair"]] for row in pairs}
        return found

    def _metrics(self, stage: str) -> Row | None:
        return (
            read_versioned(self.run.stage(stage).metrics, FORMAT) if stage in self.stages else None
        )


def _rows(path: Path) -> list[Row]:
    return list(read_jsonl(path)) if path.is_file() else []


def outcome(view: RunView) -> list[str]:
    sentences = [each for each in (_rules_followed(view), _wins(view), _audit(view)) if each]
    if not view.evaluation:
        count = len(view.rules)
        steps = max((row["step"] for row in view.steps), default=0)
        done = f"GRPO has taken {steps} steps" if steps else "no policy has been trained on them"
        sentences.insert(0, f"This run has {count} rule{'s' * (count != 1)}, and {done}.")
        sentences.append("It has not been evaluated.")
    return sentences[:2]


def _rules_followed(view: RunView) -> str | None:
    if not view.evaluation:
        return None
    policies = view.evaluation["policies"]
    (first, before), *_, (last, after) = policies.items()
    start = f"On {view.evaluation['prompts']} held-out prompts, "
    if before.get("rule_mean") and after.get("rule_mean"):
        old, new = (f"{each['rule_mean']['value']:.0%}" for each in (before, after))
        if (first, last) == ("before", "after"):
            return f"{start}training took the rules' mean pass rate from {old} to {new}."
        return f"{start}{last} passes {new} of the rules, and {first} passes {old}."
    old, new = (f"{each['characters']['value']:.0f}" for each in (before, after))
    return f"{start}{last} writes {new} characters a reply, and {first} writes {old}."


def _wins(view: RunView) -> str | None:
    if not view.evaluation or not (evaluator := view.evaluation["evaluator"]):
        return None
    name, figures = [*view.evaluation["policies"].items()][-1]
    rate, (low, high) = (figures["versus"][key] for key in ("win_rate", "win_rate_interval"))
    who = "The trained policy" if name == "after" else name
    baseline = view.evaluation["baseline"]
    baseline = "its starting point" if baseline == "before" else baseline
    judge = evaluator["name"].partition("@")[0] + (
        f", {evaluator['note']}" if evaluator["note"] else ""
    )
    return f"{who} wins {rate:.0f}% ({low:.0f} to {high:.0f}) against {baseline}, by {judge}."


def _audit(view: RunView) -> str | None:
    return view.audit["conclusion"]["finding"] if view.audit else None
