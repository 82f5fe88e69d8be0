"""Supervised fine-tuning on the chosen replies. A base model first gets a chat template."""

from functools import partial
from typing import Any

from datasets import Dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from autorule.core import resources
from autorule.core.chat import ChatEncoder, thinking_switch
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_text
from autorule.core.logs import logger
from autorule.core.models import Pretrained, Shape, context_length
from autorule.core.run import Fingerprint, Run
from autorule.data import Splits
from autorule.llm.tree_attention import shared_prefix_length
from autorule.training import arguments
from autorule.training.loop import Plan, Stats, fit
from autorule.training.memory import MemoryEstimate, Target

_START_OF_TURN, _END_OF_TURN, _PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"


class Sft:
    def __init__(
        self, config: Config, splits: Splits, run: Run, planned: Target | None = None
    ) -> None:
        if not splits.has_pairs:
            raise UsageError(
                f"{splits.name} has prompts only, and SFT needs chosen replies. "
                "Use --stage grpo, or --set sft.enabled=false."
            )
        self._config, self._splits, self._run = config, splits, run
        self._source = Pretrained.named(config.policy, "policy")
        self._identity = self._source.identity
        self._arguments = partial(
            arguments.trainer_arguments, SFTConfig, config, run.stage("sft"),
            planned and planned.launcher,
            completion_only_loss=True,
            max_length=config.sft.max_tokens,
        )  # fmt: skip
        self._arguments()

    def fingerprint(self) -> Fingerprint:
        settings = arguments.outcome_settings(self._config.sft)
        if template := self._config.sft.chat_template:
            settings["chat_template"] = digest(_read_template(template))
        return Fingerprint(
            settings={"sft": settings},
            inputs={"pairs": self._splits.train.hash},
            models={"policy": self._identity},
            seed=self._config.seed,
        )

    def plan(self) -> Plan:
        tokenizer = self._source.tokenizer()
        install_template(tokenizer, self._config.sft.chat_template)
        rows, counts = self._rows(tokenizer)
        args, settings = self._arguments(), self._config.sft
        steps = arguments.steps_for(args, len(rows))
        lora = arguments.lora_config(settings, "CAUSAL_LM", self._source.config())
        longest = max(len(row["input_ids"]) for row in rows)
        shape, saves = Shape.of(self._source, lora=lora), arguments.saves_on_disk(args, steps)
        return Plan(counts._replace(steps=steps), MemoryEstimate(shape, settings, longest, saves))

    def execute(self) -> Stats:
        config, tokenizer = self._config, self._source.tokenizer()
        if is_base_model := not tokenizer.chat_template:
            logger.info(
                "The policy has no chat template. Installing one, with end-of-turn and pad tokens."
            )
        install_template(tokenizer, config.sft.chat_template)
        rows, counts = self._rows(tokenizer)

        def load_base(dtype: str) -> Any:
            set_seed(config.seed)
            model = self._source.causal_model(dtype)
            if is_base_model:
                _adopt_tokens(model, tokenizer)
            return model

        args = self._arguments()
        model = load_base(arguments.weights_dtype(config.sft, config.hardware))
        also_trained = _trainable_embeddings(model) if is_base_model else {}
        trainer = SFTTrainer(
            model=model,
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=arguments.lora_config(
                config.sft, "CAUSAL_LM", model.config, **also_trained
            ),
        )
        fit(trainer, self._run.stage("sft"), "loss", self._source, load_base)
        return counts

    def _rows(self, tokenizer: Any) -> tuple[list[dict[str, list[int]]], Stats]:
        encoder = ChatEncoder(tokenizer)
        limit = min(self._config.sft.max_tokens, context_length(self._source.config(), tokenizer))
        rows, dropped, cut = [], 0, 0
        for pair in self._splits.train.pairs:
            chosen = pair.prompt + pair.columns["chosen"]
            while chosen[-1]["role"] != "assistant":  # The environment had the last word.
                chosen = chosen[:-1]
            tokens = encoder.encode(chosen, for_reply=False)
            # Some templates end a prompt differently once a reply follows it.
            prompt = encoder.encode(chosen[:-1], for_reply=True)
            start = shared_prefix_length([[*prompt, -1], tokens])
            # Qwen3's writes an empty thought before a plain reply, as it does when told not to
            # think. That belongs to the prompt: learnt, it would end the model's thinking.
            unthinking = encoder.tokens(
                encoder.render(chosen[:-1], for_reply=True, **thinking_switch(False))
            )
            if tokens[: len(unthinking)] == unthinking:
                start = max(start, min(len(unthinking), len(tokens) - 1))
            if start >= limit:
                dropped += 1
                continue
            cut += len(tokens) > limit
            mask = [0] * start + [1] * (len(tokens) - start)
            rows.append({"input_ids": tokens[:limit], "completion_mask": mask[:limit]})
        if not rows:
            raise UsageError(
                f"Every prompt fills the limit of {limit} tokens. Raise sft.max_tokens."
            )
        logger.info(
            f"Training on {len(rows)} replies. At {limit} tokens, {cut} cut and {dropped} dropped."
        )
        return rows, Stats(rows=len(rows), cut=cut, dropped=dropped)


def install_template(tokenizer: Any, named: str | None) -> None:
    """The named one, if any. A base model gets the bundled one, and the tokens that it uses."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = _read_template("prompts/chat_template.jinja")
        tokenizer.add_tokens([_START_OF_TURN], special_tokens=True)
        tokenizer.add_special_tokens({"eos_token": _END_OF_TURN, "pad_token": _PAD})
    if named:
        tokenizer.chat_template = _read_template(named)


def _read_template(name: str) -> str:
    return read_text(resources.resolve(name, "prompts"))


def _adopt_tokens(model: Any, tokenizer: Any) -> None:
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    for config in (model.config.get_text_config(), model.generation_config):
        config.eos_token_id, config.pad_token_id = tokenizer.eos_token_id, tokenizer.pad_token_id


def _trainable_embeddings(model: Any) -> dict[str, Any]:
    """LoRA freezes the embeddings and the head, where the new tokens have to be learnt."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (embeddings, head)]
    return {
        "modules_to_save": [name.rpartition(".")[2] for name in names],
        "ensure_weight_tying": head.weight is embeddings.weight,
    }
