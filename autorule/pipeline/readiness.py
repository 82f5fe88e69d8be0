"""What GRPO refuses to start on. Training cannot be mended afterwards."""

from collections.abc import Collection

from autorule.core.config import Config
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import process_count
from autorule.core.models import release_memory
from autorule.core.run import Run
from autorule.judge.loading import load_judge, require_passed_check
from autorule.reward.reward import fitted_elsewhere
from autorule.rules import RuleSet
from autorule.rules.rule import DEFAULT_THRESHOLD

MAKE_THE_REWARD = ("extract", "select", "distill")


def require_sound_reward(
    config: Config, run: Run, accepts_gaps: bool, to_run: Collection[str] = ()
) -> None:
    """Stages that are yet `to_run` may mend it."""
    if run.stage("grpo").has_work:
        return
    go_on = "If an answer never comes, pass --accept-changes."
    for name in MAKE_THE_REWARD:
        if run.stage(name).unanswered and name not in to_run and not accepts_gaps:
            raise AutoRuleError(
                f"GRPO has not begun, since {name} is incomplete. Run the command that made it "
                f"again, and it asks only for what is missing. {go_on}"
            )
    if {"extract", "select"} & set(to_run):
        return
    rules = RuleSet.load(str(config.rules))
    if (lost := rules.provenance.incomplete) and not accepts_gaps:
        raise UsageError(
            f"{config.rules} is incomplete: {lost} answers were lost to an outage. Run the command "
            f"that made it again, and it asks only for those. {go_on}"
        )
    is_fitted = any(
        r.scale or (r.threshold not in (None, DEFAULT_THRESHOLD) and not r.check)
        for r in rules.rules
    )
    if is_fitted and (problem := fitted_elsewhere(rules, config)):
        raise UsageError(f"{problem} To train without them, delete each `threshold` and `scale`.")
    # GRPO tries its judge too, but that may be hours of training away.
    has_training_first = any(not run.stage(name).finished for name in {"sft", "rm"} & set(to_run))
    if has_training_first and config.judge.startup_check and process_count() == 1:
        require_passed_check(load_judge(config.judge, config.hardware, rules.rules))
        release_memory()
