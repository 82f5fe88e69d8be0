"""The stage before GRPO: a small judge learns from the real one, on the policy's own samples."""

import shutil
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from trl import GRPOConfig

from autorule.core.chat import ChatEncoder, Response, join_thinking
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_jsonl, write_jsonl
from autorule.core.hardware import Launcher
from autorule.core.logs import check_failures, logger
from autorule.core.models import Pretrained, release_memory
from autorule.core.run import Fingerprint, Run
from autorule.data import Splits, to_response
from autorule.judge import distillation, judge_identity, judge_settings
from autorule.judge.labels import Labels
from autorule.llm import Sampling, load_model
from autorule.llm.generation import generate_with_progress
from autorule.rules import named_rules
from autorule.training.loop import Plan, Stats

_BATCH_ROWS = 32


class Distillation:
    def __init__(
        self, config: Config, splits: Splits, run: Run, planned: Launcher | None = None
    ) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._folder = run.stage("distill")
        if not config.distill.enabled:
            raise UsageError(
                "GRPO would not use a distilled judge. Add --set distill.enabled=true."
            )
        if config.distill.samples < distillation.FEWEST_ROWS:
            raise UsageError(f"Raise distill.samples to {distillation.FEWEST_ROWS} or more.")
        self._encoder = distillation.Encoder.chosen(config.distill, config.hardware())
        Pretrained(self._encoder.name).config()

    def fingerprint(self) -> Fingerprint:
        config = self._config
        labels = self._labels()
        own = config.distill.changed("enabled", "base", "labels", "recheck", "min_agreement")
        settings = {
            "distill": own,
            "grpo": self._sampling().key,
            "judge": judge_settings(config.judge),
            "reward": {"include_thinking": config.reward.include_thinking},
        }
        inputs = {
            "prompts": self._splits.train.hash,
            "rules": named_rules(config).hash,
            "labels": digest([labels.hash, labels.values.tolist()]) if labels else None,
        }
        models = {
            "policy": self._policy().identity,
            "judge": judge_identity(config.judge, config.hardware),
            "encoder": Pretrained(self._encoder.name).identity,
        }
        return Fingerprint(settings, inputs, models, config.seed)

    def plan(self) -> Plan:
        return Plan(Stats(rows=self._config.distill.samples))

    def execute(self) -> Stats:
        samples = self._samples()
        release_memory()
        shutil.rmtree(self._folder.model, ignore_errors=True)
        result = distillation.distil(
            self._config, named_rules(self._config), self._labels(), samples, self._folder.model
        )
        for each in result.validations:
            logger.info(f"Same verdict as {each.source} on held-out prompts: {each.same}.")
        logger.info(f"{result.cuts} Each rule's figures are in {self._folder.model}/README.md.")
        return Stats(rows=len(samples), cut=result.replies_cut)

    def _labels(self) -> Labels | None:
        file = self._config.distill.labels
        return Labels.read(Path(file).expanduser(), named_rules(self._config)) if file else None

    def _samples(self) -> list[Response]:
        """Kept, so that a rerun finds the judge's verdicts on them in its cache."""
        file = self._folder.path / f"samples-{self.fingerprint().hash}.jsonl"
        if not file.exists():
            write_jsonl(file, self._draw())
        return [to_response(row["prompt"], row["response"], str(file)) for row in read_jsonl(file)]

    def _draw(self) -> list[dict[str, object]]:
        config, policy = self._config, self._policy()
        encoder, limit = ChatEncoder(policy.chat_tokenizer("policy")), config.grpo.max_prompt_tokens
        fitting = encoder.prompts_within(self._splits.train.prompts, limit)
        if not (prompts := list(islice(cycle(fitting), config.distill.samples))):
            raise UsageError("No training prompt fits grpo.max_prompt_tokens. Raise it.")
        model = load_model(policy, config.hardware, "policy", _BATCH_ROWS)
        answers = dict(generate_with_progress(model, prompts, self._sampling(), "sample"))
        failures = Counter(each.error for each in answers.values() if each.error)
        check_failures(failures, len(prompts), "samples failed", "Fix that")
        return [
            {"prompt": prompts[index], "response": join_thinking(each.reasoning, each.text)}
            for index, each in sorted(answers.items())
            if not each.error
        ]

    def _sampling(self) -> Sampling:
        """As GRPO will sample."""
        own = self._config.grpo.trainer
        tokens = own.get("max_completion_length") or GRPOConfig.max_completion_length
        return Sampling(tokens, own.get("temperature", GRPOConfig.temperature), self._config.seed)

    def _policy(self) -> Pretrained:
        return Pretrained.named(self._run.starting_policy(self._config), "policy")
