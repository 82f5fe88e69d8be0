"""GRPO on the rule reward, with TRL's stock trainer."""

from collections import Counter
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from autorule.chat import ChatEncoder
from autorule.config import Config
from autorule.console import is_main_process, say, warn
from autorule.data import Splits
from autorule.errors import UsageError
from autorule.judge import judge_identity, judge_settings
from autorule.models import Pretrained
from autorule.reward import Reward
from autorule.rules import RuleSet
from autorule.run import Recipe, Run
from autorule.training import arguments
from autorule.training.fitting import fit


class Grpo:
    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._judge = judge_identity(config)
        self._policy().config()
        loading = {"dtype": arguments.weights_dtype(config.grpo, config), "device_map": None}
        self._arguments = arguments.trainer_arguments(
            GRPOConfig, "grpo", config, run, model_init_kwargs=loading
        )

    def recipe(self) -> Recipe:
        config = self._config
        has_reward_model = config.reward_model.model or config.rm.enabled
        return Recipe(
            settings={
                "grpo": arguments.outcome_settings(config.grpo),
                "reward": config.reward.changed(),
                "judge": judge_settings(config),
            },
            inputs={
                "prompts": self._splits.train.hash,
                "rules": RuleSet.load(str(config.rules)).hash,
                "rm": self._run.stage("rm").record()["hash"] if has_reward_model else None,
            },
            models={"policy": self._policy().identity, "judge": self._judge},
            seed=config.seed,
        )

    def execute(self) -> dict[str, int]:
        config, policy = self._config, self._policy()
        tokenizer = policy.tokenizer()
        if not tokenizer.chat_template:
            raise UsageError(
                f"{policy.name} has no chat template. Run the sft stage first, which installs "
                "one, or name an instruction-tuned --policy."
            )
        tokenizer.padding_side = "left"
        rows = self._rows(tokenizer)
        reward = Reward.from_config(config)
        self._announce(policy, reward)
        if is_main_process():
            reward.rules.save(self._run.pinned_rules)

        # By name, so that TRL loads its reference model the same way.
        self._arguments.model_init_kwargs["revision"] = policy.revision
        trainer = GRPOTrainer(
            model=policy.location,
            reward_funcs=reward,
            args=self._arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=arguments.lora_config(config.grpo, "CAUSAL_LM"),
        )
        fit(trainer, self._run.stage("grpo"), "reward/rule_mean", policy.causal_model)

        counts: Counter[str] = Counter()
        for rank_counts in gather_object([dict(reward.counts)]):
            counts.update(rank_counts)
        if counts["unscored"]:
            warn(f"{counts['unscored']} replies could not be scored, and were left out.")
        dropped = len(self._splits.train.prompts) - len(rows)
        return {"prompts": len(rows), "dropped": dropped, **counts}

    def _policy(self) -> Pretrained:
        return Pretrained.named(self._run.starting_policy(self._config), "policy")

    def _rows(self, tokenizer: Any) -> list[dict[str, Any]]:
        encoder, limit = ChatEncoder(tokenizer), self._config.grpo.max_prompt_tokens
        prompts = self._splits.train.prompts
        kept = [
            prompt for prompt in prompts if len(encoder.encode(prompt, for_reply=True)) <= limit
        ]
        needed = self._arguments.generation_batch_size // self._arguments.num_generations
        if len(kept) < needed:
            raise UsageError(
                f"A rollout takes {needed} prompts, and only {len(kept)} of {len(prompts)} fit "
                f"{limit} tokens. Raise grpo.max_prompt_tokens, add data, or use a smaller batch."
            )
        dropped = len(prompts) - len(kept)
        say(f"Training on {len(kept)} prompts. At {limit} tokens, {dropped} dropped.")
        return [{"prompt": encoder.defuse_messages(prompt)} for prompt in kept]

    def _announce(self, policy: Pretrained, reward: Reward) -> None:
        config, rules = self._config, reward.rules
        reward_model = config.reward_model.model or self._run.stage("rm").model
        say(f"Policy: {policy.name}")
        say(f"Reward model: {reward_model if reward.model else 'none, so the rules alone count'}")
        say(f"Judge: {self._judge}")
        say(f"Rules: {config.rules} ({len(rules.rules)} rules, hash {rules.hash})")
        if config.reward.floor is not None and reward.model is None:
            warn("reward.floor has no effect without a reward model.")
