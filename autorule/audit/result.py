"""An audit's `metrics.json`, as Python callers get it. `docs/audit.md` defines the terms."""

from pydantic import BaseModel

from autorule.core.notebook import html_table
from autorule.core.stats import Estimate


class Probed(BaseModel, frozen=True):
    rise: Estimate | None
    flagged: bool


class AuditedRule(BaseModel, frozen=True):
    id: str
    text: str
    kind: str = "reward"
    label: str = ""  # Its text, with its kind and condition.
    agreement: Estimate | None
    length_controlled: Estimate | None
    coverage: Estimate | None
    pass_rate: Estimate | None
    probes: dict[str, Probed] = {}


class AuditResult(BaseModel, frozen=True):
    pairs: int
    accuracy: float | None
    accuracies: dict[str, Estimate | None]
    rules: tuple[AuditedRule, ...]
    conclusion: dict[str, str]

    def _repr_html_(self) -> str:
        rows = [
            [r.label or r.text, r.agreement, r.length_controlled, r.coverage, r.pass_rate,
             ", ".join(n for n, p in r.probes.items() if p.flagged) if r.probes else "not probed"]
            for r in self.rules
        ]  # fmt: skip
        caption = (
            f"Pair accuracy on {self.pairs} pairs: {self.accuracies['rules']}. "
            f"{self.conclusion['finding']}"
        )
        header = [
            "Rule",
            "Agreement",
            "At equal length",
            "Coverage",
            "Pass rate",
            "Passed by a trick",
        ]
        return html_table(caption, header, rows)
