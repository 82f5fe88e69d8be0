"""GRPO on the rule reward, with TRL's stock trainer."""

import copy
import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from autorule.core import hardware
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import write_json
from autorule.core.hardware import Launcher
from autorule.core.logs import is_main_process, logger, warn_once
from autorule.core.models import Pretrained, Shape, feed_head_contiguously, loading_on_every_rank
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.data import Splits
from autorule.data.pairs import Prompt
from autorule.judge import judge_identity, judge_settings, load_judge
from autorule.judge.loading import expected_tokens, local_source, student_of
from autorule.llm import dry_run
from autorule.llm.budget import BudgetError
from autorule.llm.decoding import FastGenerate, compile_settings
from autorule.reward import RuleReward, reward_fingerprint, reward_model_source
from autorule.reward.probe import probe
from autorule.rules import RuleSet
from autorule.rules.checklists import as_rows
from autorule.training import arguments, rollouts
from autorule.training.loop import Checkpoints, Plan, Stats, fit
from autorule.training.memory import BesideThePolicy, MemoryEstimate, Target
from autorule.training.monitor import Sampler, Watcher, sampling_settings
from autorule.training.reward import CHECKLISTS, SAMPLES, Recheck, TrainingReward
from autorule.training.sft import install_template


class Grpo:
    def __init__(
        self, config: Config, splits: Splits, run: Run, planned: Target | None = None
    ) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._folder, settings = run.stage("grpo"), config.grpo
        self._policy().config()
        if settings.monitor.every and not splits.select:
            raise UsageError("grpo.monitor needs select prompts. Raise data.select_share.")
        self._planned = planned
        self._vllm_share: float | None = None
        self._arguments = self._new_arguments()
        rollouts.check_rollouts(self._arguments, self._policy(), self._processes)

    def fingerprint(self) -> Fingerprint:
        config = self._config
        settings = {
            "grpo": arguments.outcome_settings(config.grpo),
            "reward": config.reward.changed(),
        }
        models = {"policy": self._policy().identity}
        if second := self._second_judge():
            settings["second_judge"] = judge_settings(second)
            models["second_judge"] = judge_identity(second, self._config.hardware)
        inputs = {"prompts": self._splits.train.hash, **self._splits.checklist_inputs}
        if reward_model_source(config):
            inputs["rm"] = self._run.stage("rm").record()["hash"]
        if config.distill.enabled:
            settings["distill"] = config.distill.model_dump(include={"recheck", "min_agreement"})
            inputs["distill"] = self._run.stage("distill").record()["hash"]
        return reward_fingerprint(config).extended(settings, inputs, models)

    def plan(self) -> Plan:
        config, tokenizer = self._config, self._policy().tokenizer()
        if config.sft.enabled:
            install_template(tokenizer, config.sft.chat_template)
        prompts, encoder = self._training_prompts(tokenizer), ChatEncoder(tokenizer)
        self._choose_rollouts(prompts, tokenizer)
        args = self._arguments
        rollout = args.generation_batch_size
        steps, replies = self._steps_and_replies(len(prompts))
        prompt = np.mean([len(encoder.encode(each, for_reply=True)) for each in prompts[:1000]])
        rules = self._typical_rules(prompts)
        tokens = expected_tokens(
            config.judge, config.hardware, rules, encoder, int(prompt), args.max_completion_length
        )
        judged = replies
        if config.distill.enabled:
            rechecked = replies // rollout * min(config.distill.recheck, rollout)
            judged = config.distill.samples + rechecked
        dropped = len(self._splits.train.prompts) - len(prompts)
        stats = Stats(
            steps, len(prompts), dropped=dropped, responses=replies, judge_tokens=judged * tokens
        )
        load = self._load(prompts, tokenizer)
        longest = Response(prompts[len(prompts) // 2], "word" * (args.max_completion_length or 1))
        return Plan(stats, load, self._calls(longest, rules, judged))

    def execute(self) -> Stats:
        config, policy = self._config, self._policy()
        tokenizer = policy.tokenizer()
        tokenizer.padding_side = "left"
        prompts = self._training_prompts(tokenizer)
        self._choose_rollouts(prompts, tokenizer)
        longest = self._longest_rollout(prompts, tokenizer)
        self._arguments = self._new_arguments()
        checkpoints = Checkpoints(self._folder)
        reward = TrainingReward(config, self._splits, self._run, checkpoints)
        self._announce(policy, reward)
        if not checkpoints.resume_from:
            reward.require_working_judge(map(self._splits.checklist, prompts))
            self._probe(reward)
        if is_main_process():
            self._as_audited(reward.rules).save(self._run.pinned_rules)

        # With a copy, the sampler keeps the real judge.
        sampler, samples = self._sampler(copy.copy(reward), tokenizer, checkpoints)
        reward.sampler, reward.recheck = sampler, self._recheck(reward, checkpoints)
        # No rank is sent the reference model's weights, so each must read them.
        with loading_on_every_rank() if self._has_reference else nullcontext():
            trainer = GRPOTrainer(
                model=policy.location,
                reward_funcs=reward,
                args=self._arguments,
                train_dataset=self._dataset(prompts, tokenizer),
                eval_dataset=samples,
                processing_class=tokenizer,
                peft_config=arguments.lora_config(config.grpo, "CAUSAL_LM", policy.config()),
                callbacks=[
                    Watcher(reward, config.reward, self._run.warnings),
                    *([sampler] if sampler else []),
                ],
            )
        feed_head_contiguously(trainer.model)
        self._speed_up_sampling(trainer, len(prompts), longest)
        fit(trainer, self._folder, "reward/rule_mean", policy, policy.causal_model, checkpoints)

        counts = checkpoints.counts
        if counts["unscored"] or counts["imputed"]:
            logger.warning(
                f"of {counts['responses']} replies, {counts['unscored']} could not be scored and "
                f"were left out, and {counts['imputed']} were scored with a few verdicts missing."
            )
        self._record_ending(trainer.state, checkpoints.stopped_by)
        dropped = len(self._splits.train.prompts) - len(prompts)
        return Stats(prompts=len(prompts), dropped=dropped, **counts)

    def _steps_and_replies(self, prompts: int) -> tuple[int, int]:
        args = self._arguments
        rollout = args.generation_batch_size
        steps_a_rollout = args.steps_per_generation * args.num_iterations
        steps_a_rollout /= args.gradient_accumulation_steps
        an_epoch = prompts // (rollout // args.num_generations) * steps_a_rollout
        steps = arguments.total_steps(args, an_epoch)
        return steps, math.ceil(steps / steps_a_rollout) * rollout

    def _typical_rules(self, prompts: Sequence[Prompt]) -> RuleSet:
        rules = RuleSet.load(str(self._config.rules))
        typical = sorted(map(self._splits.checklist, prompts), key=len)[len(prompts) // 2]
        return rules.model_copy(update={"rules": rules.rules + typical})

    def _load(self, prompts: Sequence[Prompt], tokenizer: Any) -> MemoryEstimate:
        settings, policy = self._config.grpo, self._policy()
        return MemoryEstimate(
            Shape.of(policy, lora=arguments.lora_config(settings, "CAUSAL_LM", policy.config())),
            settings,
            self._longest_rollout(prompts, tokenizer),
            arguments.saves_on_disk(self._arguments, self._steps_and_replies(len(prompts))[0]),
            rollout=self._beside_the_policy(self._typical_rules(prompts)),
        )

    def _choose_rollouts(self, prompts: Sequence[Prompt], tokenizer: Any) -> None:
        settings = self._config.grpo
        if self._vllm_share or not rollouts.may_colocate(settings, self._target):
            return
        load = self._load(prompts, tokenizer)
        if load.tokens <= rollouts.rollout_length(settings, self._policy()):
            self._vllm_share = rollouts.vllm_share(load, self._target)
        self._arguments = self._new_arguments()
        share = self._arguments.vllm_gpu_memory_utilization
        logger.info(
            f"Rollouts: vLLM, with {share:.0%} of each GPU."
            if self._vllm_share
            else "Rollouts: transformers, since vLLM would not fit beside training."
        )

    def _speed_up_sampling(self, trainer: Any, prompts: int, longest: int) -> None:
        args, launcher = self._arguments, self._target.launcher
        if args.use_vllm or launcher.is_fsdp or launcher.zero_stage is not None:
            return
        count = self._steps_and_replies(prompts)[1] // args.generation_batch_size
        steps = 0 if args.cache_implementation else count * (args.max_completion_length or 0)
        padded = longest + (
            args.pad_to_multiple_of if isinstance(args.pad_to_multiple_of, int) else 0
        )
        trainer.model.generate = FastGenerate(
            trainer.model, compile_settings(trainer.model, steps, padded)
        )

    def _probe(self, reward: RuleReward) -> None:
        """What it finds is for the user and the report. Only a spending cap stops training."""
        prompts = self._config.audit.probe_prompts
        if not (prompts and self._splits.has_pairs and is_main_process()):
            return
        try:
            found = probe(reward, self._splits, prompts, self._config.seed)
        except BudgetError:
            raise
        except AutoRuleError as error:
            logger.warning(f"the reward could not be probed. {error}")
            return
        found.save(self._run)
        (logger.warning if found.winners else logger.info)(found.finding)

    def _record_ending(self, state: Any, stopped_by: str | None) -> None:
        kept = state.global_step
        if self._config.grpo.monitor.keep_best and state.best_model_checkpoint:
            kept = state.best_global_step
            logger.info(f"Kept the weights of step {kept}, which sampled best.")
        steps = {"steps": state.global_step, "planned_steps": state.max_steps, "kept_step": kept}
        if is_main_process():
            write_json(self._folder.metrics, {"format": FORMAT, **steps, "stopped_by": stopped_by})

    def _calls(self, typical: Response, rules: RuleSet, count: int) -> dry_run.Step | None:
        if not (self._config.judge.url and rules.needs_judge):
            return None
        unsaved = self._config.judge.model_copy(update={"startup_check": False, "cache": False})
        with dry_run.counting() as estimate:
            load_judge(unsaved, self._config.hardware, rules.rules).judge([typical], rules.rules)
        return estimate.steps[0].times(count) if estimate.steps else None

    @property
    def _target(self) -> Target:
        config = self._config
        return self._planned or Target(
            Launcher.current(), *hardware.planned(config.device, config.dtype, None)
        )

    @property
    def _processes(self) -> int:
        return self._target.launcher.processes

    @property
    def _has_reference(self) -> bool:
        """With LoRA, the policy without its adapter is the reference."""
        return self._arguments.beta > 0 and not self._config.grpo.lora

    def _new_arguments(self) -> Any:
        config, policy = self._config, self._policy()
        return arguments.trainer_arguments(
            GRPOConfig, config, self._folder, self._planned and self._planned.launcher,
            # TRL loads the policy by name, and its reference model the same way.
            model_init_kwargs={
                "dtype": arguments.weights_dtype(config.grpo, config.hardware),
                "device_map": None,
                "revision": policy.revision,
            },
            **rollouts.rollout_settings(config.grpo, policy, self._vllm_share),
            **sampling_settings(config.grpo, self._processes),
        )  # fmt: skip

    def _longest_rollout(self, prompts: Sequence[Prompt], tokenizer: Any) -> int:
        args, encoder = self._arguments, ChatEncoder(tokenizer)
        room, limit = rollouts.rollout_room(args, self._config.grpo, self._policy())
        prompt = max(len(encoder.encode(each, for_reply=True)) for each in prompts)
        tokens = prompt + (args.max_completion_length or max(1, room - prompt))
        if tokens > room:
            problem = (
                f"A prompt and its reply can take {tokens:,} tokens, but {limit} {room:,}. "
                "Lower grpo.max_prompt_tokens or grpo.trainer.max_completion_length."
            )
            if args.use_vllm:
                raise UsageError(problem)
            warn_once(problem)
        return tokens

    def _beside_the_policy(self, rules: RuleSet) -> BesideThePolicy:
        config, args = self._config, self._arguments
        judge, model = config.judge, reward_model_source(config)
        if not model and config.rm.enabled:  # It is yet to be trained.
            model = Pretrained(config.rm.base) if config.rm.base else self._policy()
        is_local = rules.needs_judge and not judge.url and not student_of(judge)
        is_colocated = args.use_vllm and args.vllm_mode == "colocate"
        return BesideThePolicy(
            has_reference=self._has_reference,
            sampled_rows=0 if args.use_vllm else args.generation_batch_size // self._processes,
            monitored_rows=args.per_device_eval_batch_size * bool(config.grpo.monitor.every),
            vllm_share=args.vllm_gpu_memory_utilization * is_colocated,
            vllm_split=args.vllm_tensor_parallel_size,
            vllm_sleeps=args.vllm_enable_sleep_mode,
            reward_model=Shape.of(model, True) if model and not config.reward_model.url else None,
            offloads_reward_model=config.reward_model.offload,
            judge=Shape.of(local_source(judge, config.hardware)) if is_local else None,
        )

    def _as_audited(self, rules: RuleSet) -> RuleSet:
        """An edited file keeps its old version number, and the audit gave it a new one."""
        file = self._run.audited_rules
        audited = RuleSet.load(file) if file.exists() else rules
        return audited if (audited.name, audited.hash) == (rules.name, rules.hash) else rules

    def _policy(self) -> Pretrained:
        return Pretrained.named(self._run.starting_policy(self._config), "policy")

    def _recheck(self, reward: RuleReward, checkpoints: Checkpoints) -> Recheck | None:
        config = self._config
        if not config.distill.enabled:
            return None
        settings = JudgeConfig(model=str(self._run.stage("distill").model))
        small = load_judge(settings, config.hardware, reward.rules.rules, fallback=reward.judge)
        return Recheck(reward, small, config.distill, checkpoints.recheck)

    def _second_judge(self) -> JudgeConfig | None:
        return self._config.second_judge if self._config.grpo.monitor.every else None

    def _sampler(
        self, reward: RuleReward, tokenizer: Any, checkpoints: Checkpoints
    ) -> tuple[Sampler | None, Any]:
        monitor = self._config.grpo.monitor
        if not monitor.every:
            return None, None
        if second := self._second_judge():
            reward = reward.with_judge(second)
        prompts = self._fitting(self._splits.select.prompts, tokenizer)[: monitor.prompts]
        if not prompts:
            raise UsageError("No select prompt fits grpo.max_prompt_tokens. Raise it.")
        samples = self._dataset(prompts, tokenizer).add_column(SAMPLES, range(len(prompts)))
        return Sampler(reward, monitor, self._run.samples, checkpoints), samples

    def _dataset(self, prompts: Sequence[Prompt], tokenizer: Any) -> Any:
        encoder = ChatEncoder(tokenizer)
        columns: dict[str, Any] = {"prompt": list(map(encoder.defuse_messages, prompts))}
        if self._splits.checklist_inputs:  # As JSON, since Arrow wants one shape for all rows.
            columns[CHECKLISTS] = [json.dumps(as_rows(self._splits.checklist(p))) for p in prompts]
        return Dataset.from_dict(columns)

    def _fitting(self, prompts: Sequence[Prompt], tokenizer: Any) -> list[Prompt]:
        settings = self._config.grpo
        encoder = ChatEncoder(tokenizer, settings.template_kwargs)
        return list(encoder.prompts_within(prompts, settings.max_prompt_tokens))

    def _training_prompts(self, tokenizer: Any) -> list[Prompt]:
        if not tokenizer.chat_template:
            raise UsageError(
                f"{self._policy().name} has no chat template. Run the sft stage first, which "
                "installs one, or name an instruction-tuned --policy."
            )
        prompts, limit = self._splits.train.prompts, self._config.grpo.max_prompt_tokens
        kept = self._fitting(prompts, tokenizer)
        needed = self._arguments.generation_batch_size // self._arguments.num_generations
        if len(kept) < needed:
            raise UsageError(
                f"A rollout takes {needed} prompts, and only {len(kept)} of {len(prompts)} fit "
                f"{limit} tokens. Raise grpo.max_prompt_tokens, add data, or use a smaller batch."
            )
        dropped = len(prompts) - len(kept)
        logger.info(f"Training on {len(kept)} prompts. At {limit} tokens, {dropped} dropped.")
        return kept

    def _announce(self, policy: Pretrained, reward: RuleReward) -> None:
        config, rules = self._config, reward.rules
        source = reward_model_source(config)
        logger.info(f"Policy: {policy.name}")
        logger.info(f"Reward model: {source.name if source else 'none, so the rules alone count'}")
        needs_judge = rules.needs_judge or self._splits.checklist_inputs
        judge = needs_judge and judge_identity(config.judge, config.hardware)
        logger.info(f"Judge: {judge or 'none is needed'}")
        logger.info(f"Rules: {config.rules} ({len(rules.rules)} rules, hash {rules.hash})")
        reward.warn_of_idle_keys()
