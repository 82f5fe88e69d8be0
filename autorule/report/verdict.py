"""A run in plain words: did the policy improve, by what measure, and what to do next."""

import shlex
from dataclasses import dataclass

from autorule.core import stats
from autorule.report.view import Row, RunView

_LONGER = 1.25
_OFTEN_CUT = 0.05
_FEW_PROMPTS = 100
_STOPS = {
    "stop_at_score": "nearly all of a rollout's replies met the rules",
    "monitor.patience": "its samples no longer beat their best",
}


@dataclass(frozen=True)
class Verdict:
    headline: str
    evidence: dict[str, str]  # By the measure's name.
    warnings: list[str]
    advice: str
    command: str = ""


def verdict_on(view: RunView) -> Verdict:
    evidence = _Evaluation(view).evidence() if view.evaluation else {}
    if view.audit:
        accuracy, finding = view.audit["accuracies"]["rules"], view.audit["conclusion"]["finding"]
        if accuracy:
            picks = f"They pick the winner of {stats.Estimate(**accuracy)} of {accuracy['n']:,}"
            finding = f"{picks} held-out pairs. {finding}"
        evidence["The rules"] = finding
    if ending := _ending(view.training):
        evidence["Training"] = ending
    warnings = [f"Not finished: {', '.join(view.unfinished)}."] if view.unfinished else []
    warnings += [f"Step {row['step']}: {row['message']}" for row in view.warnings]
    if view.evaluation:
        found = _Evaluation(view)
        return Verdict(found.headline(), evidence, found.warnings() + warnings, *found.advice())
    count, steps = len(view.rules), view.training["steps"]
    done = f"GRPO has taken {steps} steps" if steps else "no policy has been trained on them"
    headline = f"This run has {count} rule{'s' * (count != 1)}, and {done}."
    if steps:
        headline += " It has not been evaluated."
    return Verdict(headline, evidence, warnings, *_before_evaluation(view))


def _ending(training: Row) -> str:
    """Empty if the weights are those of the last planned step."""
    steps, kept, found = training["steps"], training["kept_step"], []
    if (setting := training["stopped_by"]) and steps < training["planned_steps"]:
        found.append(
            f"GRPO stopped after {steps:,} of {training['planned_steps']:,} steps, because "
            f"{_STOPS[setting]} (grpo.{setting})."
        )
    if kept != steps:
        found.append(f"The weights are those of step {kept:,}, which sampled best.")
    return " ".join(found)


def _before_evaluation(view: RunView) -> tuple[str, str]:
    if view.unfinished:
        return "Run the last command again. It continues where it stopped.", ""
    if "grpo" in view.stages:
        return "Compare the policy with its starting point.", _command(view, "eval")
    if view.audit:
        return view.audit["conclusion"]["next"], ""
    if view.rules:
        return "Measure the rules on held-out pairs.", _command(view, "audit")
    return "Find some rules.", _command(view, "extract")


def _command(view: RunView, *words: str) -> str:
    return shlex.join(["autorule", *words, "--out", str(view.run.path)])


class _Evaluation:
    """The last policy against the baseline."""

    def __init__(self, view: RunView) -> None:
        assert view.evaluation
        self._view, self._prompts = view, view.evaluation["prompts"]
        (self._first, self._old), *_, (self._last, self._new) = view.evaluation["policies"].items()
        self._is_training = self._last == "after"
        self._who = "The trained policy" if self._is_training else self._last
        self._whom = "its starting point" if self._first == "before" else self._first
        self._evaluator = view.evaluation["evaluator"]
        # A note says why an evaluator cannot tell a better reply from a gamed one.
        self._is_independent = bool(self._evaluator and not self._evaluator["note"])
        self._gain = self._rule_gain()

    def headline(self) -> str:
        who, whom = self._who, self._whom
        if self._is_independent:
            low, high = self._new["versus"]["win_rate_interval"]
            if high < 50:
                return f"{who} is worse than {whom}, by an independent evaluator."
            if low <= 50:
                return f"{who} is not shown to be better or worse than {whom}."
            if self._new["versus"]["lc_win_rate_interval"][0] <= 50:
                return f"{who} beats {whom}, but length may be the reason."
            return f"{who} is better than {whom}, by an independent evaluator."
        unknown = "No independent measure says whether its replies are better."
        if not self._gain:
            return f"{who} has been compared with {whom}. {unknown}"
        how = "more" if self._gain.low > 0 else "less" if self._gain.high < 0 else "about as"
        than = "as" if how == "about as" else "than"
        return f"{who} follows the rules {how} closely {than} {whom}. {unknown}"

    def evidence(self) -> dict[str, str]:
        found, old, new = {}, self._old, self._new
        if self._evaluator:
            name, note = self._evaluator["name"].partition("@")[0], self._evaluator["note"]
            wins = f"wins {_rate(new['versus'], 'win_rate')} of {new['versus']['n']:,} prompts"
            wins += f", and {_rate(new['versus'], 'lc_win_rate')} at equal length"
            found["Evaluator"] = f"By {name}, it {wins}." + (f" That is {note}." if note else "")
        if gain := self._gain:
            before, after = (f"{each['rule_mean']['value']:.0%}" for each in (old, new))
            value, low, high = (f"{100 * each:+z.0f}" for each in (gain.value, gain.low, gain.high))
            found["Rule judge"] = (
                f"The rule score is {after} against {before}: {value} points ({low} to {high}), on "
                f"{gain.n:,} held-out prompts."
                + " Training aimed at this, so it cannot show gaming."
                * self._is_training
            )
        before, after = (f"{each['characters']['value']:,.0f}" for each in (old, new))
        found["Length"] = f"{after} characters a reply, against {before}."
        independent = {} if self._is_independent else {"Independent measure": "None was taken."}
        return independent | dict(sorted(found.items(), key=self._weakest_last))

    def warnings(self) -> list[str]:
        found, (before, after) = [], (e["characters"]["value"] for e in (self._old, self._new))
        if before and after > _LONGER * before:
            found.append(f"Its replies are {after / before:.1f} times as long.")
        if (cut := self._new["cut_short"] / self._new["replies"]) > _OFTEN_CUT:
            found.append(f"{cut:.0%} of its replies were cut off at the token limit.")
        return found

    def advice(self) -> tuple[str, str]:
        if not self._is_independent:
            advice = "Read the replies below, and compare them by a model that training never used."
            return advice, self._again("--evaluator-url", "URL")
        low, high = self._new["versus"]["win_rate_interval"]
        if low > 50:
            use = " Its folder has a model card, and is ready to share." * self._is_training
            return f"Read the replies below, to confirm it.{use}", ""
        if high >= 50 and self._prompts < _FEW_PROMPTS:
            return f"{self._prompts} prompts are few. Evaluate on more.", self._again(
                "--prompts", "FILE"
            )
        if self._is_training and self._gain and self._gain.low > 0:
            return "The rules rose and the evaluator did not. Check the judge's verdicts below.", ""
        return "Read the replies below, to see where they differ.", ""

    def _again(self, *flags: str) -> str:
        """Into another run, since this one keeps its evaluation."""
        if not self._is_training:
            return ""
        run = self._view.run
        start = [
            "--baseline",
            str(run.stage("sft").model if "sft" in self._view.stages else "MODEL"),
        ]
        policy = ["--config", str(run.config), "--policy", str(run.stage("grpo").model)]
        return shlex.join(["autorule", "eval", *policy, *start, *flags])

    def _weakest_last(self, measure: tuple[str, str]) -> bool:
        return measure[0] == "Evaluator" and not self._is_independent

    def _rule_gain(self) -> stats.Estimate | None:
        """Paired by prompt."""
        scores = [{row["policy"]: row.get("score") for row in rows} for rows in self._view.replies]
        pairs = [(each.get(self._first), each.get(self._last)) for each in scores]
        gains = [new - old for old, new in pairs if old is not None and new is not None]
        return stats.mean(gains) if gains else None


def _rate(versus: Row, key: str) -> str:
    low, high = versus[f"{key}_interval"]
    return f"{versus[key]:.0f}% ({low:.0f}% to {high:.0f}%)"
