"""The stage before GRPO: a small judge learns from the real one, on the policy's own samples."""

import shutil
from pathlib import Path

from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_jsonl, write_jsonl
from autorule.core.logs import logger
from autorule.core.models import Pretrained, release_memory
from autorule.core.run import Fingerprint, Run
from autorule.data import Splits, to_response
from autorule.judge import distillation, judge_identity, judge_settings
from autorule.judge.labels import Labels
from autorule.rules import named_rules
from autorule.training.loop import Plan, Stats
from autorule.training.memory import Target
from autorule.training.sampling import rollout_sampling, sample_policy


class Distillation:
    def __init__(
        self, config: Config, splits: Splits, run: Run, planned: Target | None = None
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
            "grpo": rollout_sampling(config).key,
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
            config = self._config
            drawn = sample_policy(
                config, self._policy(), self._splits.train.prompts, config.distill.samples
            )
            write_jsonl(file, ({"prompt": each.prompt, "response": each.written} for each in drawn))
        return [to_response(row["prompt"], row["response"], str(file)) for row in read_jsonl(file)]

    def _policy(self) -> Pretrained:
        return Pretrained.named(self._run.starting_policy(self._config), "policy")
