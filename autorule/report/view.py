"""What a report shows of a run, whose stages may be missing or unfinished."""

from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.core import migrations
from autorule.core.errors import UsageError
from autorule.core.files import read_jsonl, read_versioned
from autorule.core.run import FORMAT, STAGES, Run
from autorule.reward.probe import ProbeResult
from autorule.rules import Rule, RuleSet

Row = dict[str, Any]

AUC_TITLES = {
    "length": "Length alone",
    "rules": "The rules",
    "rules_and_length": "The rules and length",
    "black_box": "A black box (TF-IDF and length)",
    "reward_model": "The reward model",
}
_SOURCES_A_RULE = 8


class RunView:
    def __init__(self, run: Run, with_text: bool) -> None:
        if not (run.explanation.is_file() or any(run.stage(name).path.is_dir() for name in STAGES)):
            raise UsageError(f"{run.path} holds no run. Give the directory that --out named.")
        self.run, self._with_text = run, with_text
        self.name = run.path.resolve().name
        self.stages = {
            name: run.stage(name).record() for name in STAGES if run.stage(name).finished
        }
        self.unfinished = [n for n in STAGES if run.stage(n).path.is_dir() and n not in self.stages]
        self.unfinished += [f"{n} (incomplete)" for n in self.stages if run.stage(n).unanswered]
        self.audit, self.evaluation = self._metrics("audit"), self._metrics("eval")
        if self.evaluation:
            self.evaluation = migrations.eval_metrics(self.evaluation, _rows(run.eval_outputs))
        self.steps = _rows(run.stage("grpo").metrics_log)
        self.warnings = _rows(run.warnings)
        if self.explanation and not self.explanation["rules_hash"]:  # That is its result.
            self.unfinished = [name for name in self.unfinished if name != "select"]

    @cached_property
    def explanation(self) -> Row | None:
        """Unless the run's rules have changed since."""
        found = read_versioned(file, FORMAT) if (file := self.run.explanation).is_file() else None
        own = self.rule_set.hash if self.rule_set and "select" in self.stages else None
        return found if found and found["rules_hash"] == own else None

    @cached_property
    def probe(self) -> ProbeResult | None:
        """Unless it was of other rules."""
        found = ProbeResult.read(self.run) if self.run.probe.is_file() else None
        return found if found and self.rule_set and found.rules_hash == self.rule_set.hash else None

    @property
    def model_accuracy(self) -> Row | None:
        has_figure = "rm" in self.stages and self.run.stage("rm").metrics.is_file()
        return (self._metrics("rm") or {}).get("accuracy") if has_figure else None

    @cached_property
    def training(self) -> Row:
        """How GRPO ended. An unfinished stage has only its log."""
        logged = max((row["step"] for row in self.steps), default=0)
        recorded = self.run.stage("grpo").metrics.is_file()
        return migrations.grpo_ending(self._metrics("grpo") if recorded else None, logged)

    @cached_property
    def rule_set(self) -> RuleSet | None:
        """The one that was trained on, or else the latest."""
        return next(map(RuleSet.load, self._rule_files), None)

    @cached_property
    def rules(self) -> list[Row]:
        audited = {(r["id"], r["text"]): r for r in self.audit["rules"]} if self.audit else {}
        policies = self.evaluation["policies"] if self.evaluation else {}
        rates = [{r["id"]: r["rate"] for r in p.get("pass_rates", [])} for p in policies.values()]
        rows = [
            {
                "rule": rule,
                "audit": (audit := audited.get((rule.id, rule.text), {})),
                "gain": _gain(audit),
                "flags": [n for n, p in audit.get("probes", {}).items() if p["flagged"]],
                "rates": [each.get(rule.id) for each in rates],
                "sources": self._sources(rule),
            }
            for rule in (self.rule_set.rules if self.rule_set else ())
        ]
        return sorted(rows, key=lambda row: -row["gain"])

    @cached_property
    def replies(self) -> list[list[Row]]:
        """For each prompt of the evaluation, each policy's reply."""
        by_item: dict[tuple[str, int], list[Row]] = {}
        for row in _rows(self.run.eval_outputs) if self.evaluation else ():
            by_item.setdefault((row["item"], row["turn"]), []).append(row)
        return list(by_item.values())

    @property
    def evaluated_rules(self) -> Path | None:
        """Whichever of the run's rule files the evaluation used."""
        wanted = self.stages["eval"]["inputs"].get("rules")
        files = [self.run.eval_rules, *self._rule_files]
        return next((f for f in files if f.is_file() and RuleSet.load(f).hash == wanted), None)

    @property
    def _rule_files(self) -> list[Path]:
        run = self.run
        made = (run.pinned_rules, run.audited_rules, run.selected_rules, run.extracted_rules)
        return [file for file in (*made, run.eval_rules) if file.is_file()]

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


def _gain(audit: Row) -> float:
    """How far above chance the rule alone picks winners."""
    agreement, coverage = audit.get("agreement"), audit.get("coverage")
    return coverage["value"] * (agreement["value"] - 0.5) if agreement and coverage else 0


def _rows(path: Path) -> list[Row]:
    return list(read_jsonl(path)) if path.is_file() else []
