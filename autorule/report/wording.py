"""A run's outcome, in two sentences."""

from autorule.report.reading import RunView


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
    baseline = view.evaluation["baseline"].replace("before", "its starting point")
    judge = evaluator["name"].partition("@")[0] + (
        f", {evaluator['note']}" if evaluator["note"] else ""
    )
    return f"{who} wins {rate:.0f}% ({low:.0f} to {high:.0f}) against {baseline}, by {judge}."


def _audit(view: RunView) -> str | None:
    return view.audit["conclusion"]["finding"] if view.audit else None
