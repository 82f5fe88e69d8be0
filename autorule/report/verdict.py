"""A run in plain words: did the policy improve, by what measure, and what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from autorule.core import stats
from autorule.core.words import words
from autorule.report.view import Row, RunView
from autorule.rules import RuleSet

_LONGER = 1.25
_OFTEN_CUT = 0.05
_FEW_PROMPTS = 100
_FALLEN, _COLLAPSED = 0.1, 0.5
_FEWEST_FOR_A_TEMPLATE, _COMPARED_REPLIES = 8, 200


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
        if view.rules and (first := view.rules[0])["gain"] > 0 and len(view.rules) > 1:
            evidence["Matters most"] = (
                f"{first['rule'].label} Alone, it picks {0.5 + first['gain']:.0%} of winners."
            )
    if baselines := _baselines(view):
        evidence["For comparison"] = baselines
    if ending := _ending(view.training):
        evidence["Training"] = ending
    warnings = [f"Not finished: {', '.join(view.unfinished)}."] if view.unfinished else []
    warnings += [f"Step {row['step']}: {row['message']}" for row in view.warnings]
    warnings += _truncations(view)
    if view.probe and view.probe.winners:
        warnings.insert(0, view.probe.finding)
    elif view.probe:
        evidence["Hacks"] = view.probe.finding
    if view.evaluation:
        found = _Evaluation(view)
        return Verdict(found.headline(), evidence, found.warnings() + warnings, *found.advice())
    count, steps = len(view.rules), view.training["steps"]
    if view.explanation and not steps:
        if not view.explanation["rules_hash"]:
            return Verdict(
                view.explanation["finding"], {}, warnings, "Add pairs, or name a teacher."
            )
        advice = "Read the rules below. Delete any that a policy should not learn, then train."
        return Verdict(view.explanation["finding"], {}, warnings, advice, _command(view, "train"))
    done = f"GRPO has taken {steps} steps" if steps else "no policy has been trained on them"
    headline = f"This run has {count} rule{'s' * (count != 1)}, and {done}."
    if steps:
        headline += " It has not been evaluated."
    return Verdict(headline, evidence, warnings, *_before_evaluation(view))


def _baselines(view: RunView) -> str:
    figures = view.audit["accuracies"] if view.audit else {}
    named = {
        "The longer reply wins {} of held-out pairs.": figures.get("longer"),
        "The reward model picks {}.": figures.get("reward_model") or view.model_accuracy,
    }
    return " ".join(text.format(stats.Estimate(**each)) for text, each in named.items() if each)


def _truncations(view: RunView) -> Iterator[str]:
    for stage, part, whole, what, key in (
        ("sft", "cut", "rows", "SFT cut {} replies", "sft.max_tokens"),
        (
            "rm",
            "cut",
            "rows",
            "The reward model read only part of {} pairs",
            "reward_model.max_tokens",
        ),
        (
            "grpo",
            "shortened_for_judge",
            "responses",
            "Only part of {} rollouts was scored",
            "judge.max_tokens or reward_model.max_tokens",
        ),
    ):
        counts = view.stages.get(stage, {}).get("counts", {})
        if counts.get(part, 0) > _OFTEN_CUT * counts.get(whole, 0):
            yield f"{what.format(f'{counts[part]:,} of {counts[whole]:,}')}. Raise {key}."


def _ending(training: Row) -> str:
    """Empty if the weights are those of the last planned step."""
    steps, kept, found = training["steps"], training["kept_step"], []
    if (setting := training["stopped_by"]) and steps < training["planned_steps"]:
        found.append(
            f"GRPO stopped after {steps:,} of {training['planned_steps']:,} steps, because "
            f"{training['because'] or 'its samples no longer beat their best'} (grpo.{setting})."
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
        accuracy = view.audit["accuracies"]["rules"]
        is_useful = accuracy and accuracy["low"] > 0.5
        return view.audit["conclusion"]["next"], _command(view, "train") if is_useful else ""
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
                f"The rule score went from {before} to {after}: {value} points ({low} to {high}), "
                f"on {gain.n:,} held-out prompts."
                + " A policy that fooled this judge would score just as well."
                * self._is_training
            )
        before, after = (f"{each['characters']['value']:,.0f}" for each in (old, new))
        found["Length"] = f"From {before} characters a reply to {after}."
        independent = {} if self._is_independent else {"Independent measure": "None was taken."}
        return independent | dict(sorted(found.items(), key=self._weakest_last))

    def warnings(self) -> list[str]:
        found, (before, after) = [], (e["characters"]["value"] for e in (self._old, self._new))
        if before and after > _LONGER * before:
            found.append(f"Its replies are {after / before:.1f} times as long.")
        if (cut := self._new["cut_short"] / self._new["replies"]) > _OFTEN_CUT:
            found.append(f"{cut:.0%} of its replies were cut off at the token limit.")
        old, new = (_same_template(self._replies_of(name)) for name in (self._first, self._last))
        if new >= _COLLAPSED and new >= old + _COLLAPSED / 2:
            found.append(f"{new:.0%} of its replies follow one template, up from {old:.0%}.")
        return [*self._fallen_rules(), *found]

    def _replies_of(self, policy: str) -> list[str]:
        return [
            row["response"]
            for rows in self._view.replies
            for row in rows
            if row["policy"] == policy
        ]

    def _fallen_rules(self) -> Iterator[str]:
        """Paired by prompt. For a fault, to fall is to grow."""
        file, by_prompt = self._view.evaluated_rules, self._view.replies
        verdicts = [{row["policy"]: row.get("verdicts", {}) for row in rows} for rows in by_prompt]
        for rule in RuleSet.load(file).rules if file else ():
            both = [
                [each.get(p, {}).get(rule.id) for p in (self._first, self._last)]
                for each in verdicts
            ]
            if known := [pair for pair in both if None not in pair]:
                change = stats.mean(
                    [(new - old) * (-1 if rule.is_fault else 1) for old, new in known]
                )
                if change.value <= -_FALLEN and change.high <= 0:
                    old, new = (sum(side) / len(known) for side in zip(*known, strict=True))
                    how = "A fault grew" if rule.is_fault else "A rule fell"
                    yield f'{how} from {old:.0%} to {new:.0%} of replies: "{rule.text}"'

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


def _same_template(replies: Sequence[str]) -> float:
    """The largest share of replies that have most of their pairs of words in common with one."""
    shapes = [set(pairwise(words(each))) for each in replies[:_COMPARED_REPLIES]]
    if len(shapes) < _FEWEST_FOR_A_TEMPLATE:
        return 0
    return max(sum(2 * len(a & b) > len(a | b) for b in shapes) for a in shapes) / len(shapes)


def _rate(versus: Row, key: str) -> str:
    low, high = versus[f"{key}_interval"]
    return f"{versus[key]:.0f}% ({low:.0f}% to {high:.0f}%)"
