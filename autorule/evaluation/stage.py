"""Sample both policies on test prompts, and score their replies with the training reward."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from autorule import stats
from autorule.chat import Response
from autorule.config import Config
from autorule.console import is_main_process, progress, warn
from autorule.data import Splits
from autorule.files import digest, write_json, write_jsonl
from autorule.llm import Sampling
from autorule.models import Pretrained
from autorule.reward import Reward
from autorule.run import FORMAT, Recipe, Run

_BATCH_SIZE = 32


class BeforeAndAfter:
    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        self._config, self._run = config, run
        self._prompts = splits.test.prompts[: config.eval.prompts]

    def recipe(self) -> Recipe:
        return Recipe(
            settings={"eval": self._config.eval.changed()},
            inputs={
                "prompts": digest(self._prompts),
                "grpo": self._run.stage("grpo").record()["hash"],
            },
            models={name: policy.identity for name, policy in self._policies().items()},
            seed=self._config.seed,
        )

    def execute(self) -> dict[str, int]:
        if not is_main_process():
            return {}
        if not self._prompts:
            warn("the test split is empty, so there is nothing to compare. Raise data.test_share.")
        sampled = {name: self._sample(name, policy) for name, policy in self._policies().items()}
        reward = Reward.from_config(self._config)
        rows = [
            {"policy": name, "prompt": response.prompt, "response": response.text}
            | reward.evaluate([response]).rows()[0]
            for name, responses in sampled.items()
            for response in progress(responses, f"judge {name}", len(responses))
        ]
        policies = {
            name: _summarise([row for row in rows if row["policy"] == name], reward)
            for name in sampled
        }
        write_jsonl(self._run.eval_outputs, rows)
        write_json(self._run.stage("eval").metrics, {"format": FORMAT, "policies": policies})
        return {
            "prompts": len(self._prompts),
            "failed_replies": len(sampled) * len(self._prompts) - len(rows),
            "unscored": sum(row["score"] is None for row in rows),
        }

    def _policies(self) -> dict[str, Pretrained]:
        return {
            "before": Pretrained.named(self._run.starting_policy(self._config), "policy"),
            "after": Pretrained(str(self._run.stage("grpo").model)),
        }

    def _sample(self, name: str, policy: Pretrained) -> list[Response]:
        from autorule.llm.local import LocalModel

        config = self._config
        model = LocalModel(policy, config.hardware(), "policy", _BATCH_SIZE)
        sampling = Sampling(config.eval.max_tokens, config.eval.temperature, config.seed)
        replies = progress(
            model.generate(self._prompts, sampling), f"sample {name}", len(self._prompts)
        )
        return [
            Response(self._prompts[at], reply.text)
            for at, reply in sorted(replies)
            if not reply.error
        ]


def _summarise(rows: Sequence[dict[str, Any]], reward: Reward) -> dict[str, Any]:
    def estimate(how: Any, values: list[float | None]) -> dict[str, Any] | None:
        known = [value for value in values if value is not None]
        return asdict(how(known)) if known else None

    return {
        "rule_mean": estimate(stats.mean, [row["score"] for row in rows]),
        "pass_rates": {
            rule.id: estimate(stats.share, [row["verdicts"][rule.id] for row in rows])
            for rule in reward.rules.rules
        },
        "mean_characters": float(np.mean([len(row["response"]) for row in rows])) if rows else None,
    }
