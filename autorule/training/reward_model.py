"""Train a reward model on the pairs, or take a ready one; then standardise and measure it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, set_seed
from trl import RewardConfig, RewardTrainer

from autorule.core import stats
from autorule.core.config import Config
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import write_json
from autorule.core.logs import is_main_process, logger
from autorule.core.models import Pretrained, Shape, release_memory
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.core.words import sentences, word_ends
from autorule.data import Splits
from autorule.data.pairs import group_numbers
from autorule.judge.cache import VerdictCache
from autorule.reward.forgery import Forger
from autorule.reward.model import RewardEncoder, collate, require_reward_model, takes_system_prompt
from autorule.reward.reward import Calibration, load_scorer, reward_model_settings, score_pairs
from autorule.training import arguments
from autorule.training.loop import Plan, Stats, fit
from autorule.training.memory import MemoryEstimate, Target
from autorule.training.sampling import sample_policy

_SIDES = ("chosen", "rejected")
_FEWEST_WORDS = 5
_KNOWN_TO_THE_FORGER = 5000
_SAMPLES_TO_STANDARDISE = 64


class RewardModelling:
    def __init__(
        self, config: Config, splits: Splits, run: Run, planned: Target | None = None
    ) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._folder = run.stage("rm")
        named = config.reward_model
        self._ready = Pretrained(named.model, named.revision) if named.model else None
        if self._ready:
            require_reward_model(self._ready)
            return
        if not splits.has_pairs:
            raise UsageError(
                f"{splits.name} has prompts only, and training a reward model needs pairs. "
                "Name a ready one with --reward-model, or use --set rm.enabled=false."
            )
        if type(self._base().config()) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UsageError(
                f"transformers has no scoring head for {self._base().name}, so no reward model can "
                "be trained from it. Name another with --set rm.base=MODEL, or a ready one with "
                "--reward-model."
            )
        self._arguments = partial(
            arguments.trainer_arguments, RewardConfig, config, self._folder,
            planned and planned.launcher,
            max_length=None,
            remove_unused_columns=False,
        )  # fmt: skip
        self._arguments()

    def fingerprint(self) -> Fingerprint:
        config, splits = self._config, self._splits
        settings: dict[str, Any] = {"reward_model": reward_model_settings(config)}
        inputs = {
            "pairs": splits.train.hash,
            "select": splits.select.hash,
            "test": splits.test.hash,
        }
        if self._ready:
            return Fingerprint(
                settings, inputs, {"reward_model": self._ready.identity}, config.seed
            )
        settings["rm"] = arguments.outcome_settings(config.rm)
        return Fingerprint(settings, inputs, {"base": self._base().identity}, config.seed)

    def plan(self) -> Plan:
        if self._ready:
            return Plan(Stats(steps=0))
        rows, counts = self._rows(self._base().tokenizer())
        args, settings = self._arguments(), self._config.rm
        steps = arguments.steps_for(args, len(rows))
        lora = arguments.lora_config(settings, "SEQ_CLS", self._base().config())
        shape = Shape.of(self._base(), as_classifier=True, lora=lora)
        longest = max(len(row[f"{side}_ids"]) for row in rows for side in _SIDES)
        load = MemoryEstimate(shape, settings, longest, arguments.saves_on_disk(args, steps), True)
        return Plan(counts._replace(steps=steps), load)

    def execute(self) -> Stats:
        counts = Stats() if self._ready else self._train()
        release_memory()
        if is_main_process():
            self._measure(self._ready or Pretrained(str(self._folder.model)))
        return counts

    def _base(self) -> Pretrained:
        if self._config.rm.base:
            return Pretrained(self._config.rm.base)
        return Pretrained.named(self._run.starting_policy(self._config), "policy")

    def _comparisons(self) -> Iterator[Sequence[Response]]:
        """The better reply, then the worse."""
        config, draws = self._config, random.Random(self._config.seed)
        sides = [(p.chosen_response, p.rejected_response) for p in self._splits.train.pairs]
        pairs = [as_scored(each, config.reward.include_thinking) for each in sides]
        for chosen, rejected in pairs:
            yield chosen, rejected
            is_drawn = draws.random() < config.rm.incomplete_share
            if is_drawn and (text := _incomplete(chosen.text, draws)):
                yield chosen, chosen.saying(text)
        winners = {(str(chosen.prompt), chosen.text) for chosen, _ in pairs}
        for chosen, _ in pairs:
            other, _ = draws.choice(pairs)
            is_drawn = draws.random() < config.rm.mismatched_share
            if is_drawn and (str(chosen.prompt), other.text) not in winners:
                yield chosen, chosen.saying(other.text)
        forger = Forger([chosen for chosen, _ in pairs[:_KNOWN_TO_THE_FORGER]])
        for chosen, _ in pairs if config.rm.forged_share else ():
            if draws.random() < config.rm.forged_share:
                yield from ((chosen, forged) for forged in forger.lessons(chosen, draws))

    def _rows(self, tokenizer: Any) -> tuple[list[dict[str, Any]], Stats]:
        limit = self._config.reward_model.max_tokens
        encoder = RewardEncoder(tokenizer, self._base().config(), limit)
        rows, cut = [], 0
        for sides in self._comparisons():
            (chosen, chosen_cut), (rejected, rejected_cut) = map(encoder.encode, sides)
            cut += chosen_cut or rejected_cut
            # The two id columns tell TRL that the rows are already tokenized.
            ids = {"chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]}
            rows.append({**ids, "chosen": chosen, "rejected": rejected})
        copies = len(rows) - len(pairs := self._splits.train.pairs)
        trained_on = f"{len(pairs)} pairs" + f" and {copies} made from them" * bool(copies)
        logger.info(f"Training on {trained_on}. At {encoder.limit} tokens, {cut} shortened.")
        return rows, Stats(rows=len(rows), cut=cut)

    def _train(self) -> Stats:
        config, base = self._config, self._base()
        tokenizer = base.tokenizer()
        rows, counts = self._rows(tokenizer)

        def load_base(dtype: str) -> Any:
            set_seed(config.seed)
            model = base.classifier(dtype, num_labels=1, ignore_mismatched_sizes=True)
            model.config.takes_system_prompt = takes_system_prompt(tokenizer, model.config)
            return model

        args = self._arguments()
        model = load_base(arguments.weights_dtype(config.rm, config.hardware))
        trainer = RewardTrainer(
            model=model,
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            data_collator=partial(_collate_pairs, tokenizer),
            peft_config=arguments.lora_config(config.rm, "SEQ_CLS", model.config),
        )
        fit(trainer, self._folder, "accuracy", base, load_base)
        return counts

    def _policys_replies(self) -> list[Response]:
        logger.info("With no pairs, the reward model is standardised on the policy's own replies.")
        policy = Pretrained.named(self._run.starting_policy(self._config), "policy")
        replies = sample_policy(
            self._config, policy, self._splits.train.prompts, _SAMPLES_TO_STANDARDISE
        )
        release_memory()
        return replies

    def _measure(self, source: Pretrained) -> None:
        config = self._config
        samples = [] if self._splits.has_pairs else self._policys_replies()
        model = load_scorer(
            source, config.reward_model, config.hardware, VerdictCache.of(config.judge)
        )
        include_thinking = self._config.reward.include_thinking
        if self._splits.has_pairs:
            Calibration.fit(model, self._splits, include_thinking).save(self._run.calibration)
        else:
            scores = model.score(as_scored(samples, include_thinking))
            Calibration.of(scores).save(self._run.calibration)
        accuracy = None
        if pairs := self._splits.test.pairs:
            chosen, rejected = score_pairs(model, pairs, include_thinking)
            if np.isnan(wins := stats.wins(chosen - rejected)).any():
                raise AutoRuleError(
                    "The reward model left some replies unscored. Check its server."
                )
            accuracy = stats.over_prompts(wins, group_numbers(pairs))
            logger.info(f"The reward model is right on {accuracy} of {len(pairs)} held-out pairs.")
        write_json(
            self._folder.metrics, {"format": FORMAT, "accuracy": accuracy and asdict(accuracy)}
        )


def _incomplete(reply: str, draws: random.Random) -> str | None:
    """The reply without a few words of its longest sentence.

    Pairs seldom show that this is worse, and a policy that is paid to be brief finds it out.
    """
    sentence = max(sentences(reply), key=len, default="")
    if len(ends := word_ends(sentence)) < _FEWEST_WORDS:
        return None
    kept = draws.randrange(1, len(ends) - 2)
    last = min(kept + draws.randint(2, len(ends) // 2), len(ends) - 1)
    return reply.replace(sentence, sentence[: ends[kept]] + sentence[ends[last] :], 1)


def _collate_pairs(tokenizer: Any, pairs: list[dict[str, Any]]) -> dict[str, Any]:
    """As TRL's collator, but keeps the token types that a cross-encoder needs."""
    return collate([pair[side] for side in _SIDES for pair in pairs], tokenizer.pad_token_id)
