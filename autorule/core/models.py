"""Find, size, load and batch for pretrained models, with a clear error where that fails."""

import gc
import hashlib
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from autorule.core.config import ModelConfig
from autorule.core.errors import AutoRuleError, UsageError, first_line
from autorule.core.files import read_json
from autorule.core.hardware import Hardware
from autorule.core.run import Run, StageFolder

_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 65536

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)

_bar_options: dict[str, Any] = {}

GIB = 2**30
BYTES = {"bfloat16": 2, "float32": 4}


class UnfitAdapterError(AutoRuleError):
    """Its weights belong to another model."""


@dataclass(frozen=True)
class Pretrained:
    """A model on the Hub or in a folder."""

    name: str
    revision: str | None = None

    @classmethod
    def named(cls, config: ModelConfig, role: str) -> "Pretrained":
        if config.model is None:
            raise UsageError(f"No {role} is named. Pass --{role}, or set {role}.model.")
        return cls(config.model, config.revision)

    @property
    def identity(self) -> str:
        """`name@revision`: a Hub commit, or a hash of a folder's files. Never a local path."""
        if (folder := Path(self.location)).is_dir():
            return f"{folder.resolve().name}@{_folder_hash(folder)}"
        return f"{self.name}@{_hub_commit(self.name, self.revision)}"

    @property
    def location(self) -> str:
        """What `from_pretrained` takes."""
        folder = Path(self.name).expanduser()
        return os.path.abspath(folder) if folder.is_dir() else self.name

    @property
    def adapter(self) -> dict[str, Any] | None:
        """peft's config, where this is a folder that holds an adapter alone."""
        folder = Path(self.location)
        is_whole, file = (folder / "config.json").exists(), folder / "adapter_config.json"
        return read_json(file) if file.is_file() and not is_whole else None

    @property
    def base(self) -> "Pretrained":
        """What an adapter was trained on. A whole model is its own base."""
        if not (adapter := self.adapter):
            return self
        # In a run that has moved, the stored path is stale, but the stage's record knows the base.
        for stage in Path(self.location).parents[:2]:
            beside = Pretrained(str(Run(stage.parent).stage("sft").model))
            trained_on = StageFolder(stage).recorded().get("models", {}).values()
            if trained_on and Path(beside.name).is_dir() and beside.identity in trained_on:
                return beside
        return Pretrained(adapter["base_model_name_or_path"])

    def config(self) -> Any:
        from transformers import AutoConfig

        return self.base._from_pretrained(AutoConfig)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        has_own = (Path(self.location) / "tokenizer_config.json").exists()
        return (self if has_own else self.base)._from_pretrained(AutoTokenizer)

    def chat_tokenizer(self, role: str) -> Any:
        tokenizer = self.tokenizer()
        if not tokenizer.chat_template:
            raise UsageError(
                f"{self.name} has no chat template, so it cannot be the {role}. "
                "Name an instruction-tuned model."
            )
        return tokenizer

    def causal_model(self, dtype: str) -> Any:
        """In the class that TRL and vLLM load, unless an adapter was trained on its text part."""
        from transformers import AutoModelForCausalLM

        loader = language_model_class(self.config())
        if self.adapter and loader is not AutoModelForCausalLM:
            with suppress(UnfitAdapterError):
                return self._merged(self.base._from_pretrained(loader, dtype=dtype))
            loader = AutoModelForCausalLM
        return self._merged(self.base._from_pretrained(loader, dtype=dtype))

    def classifier(self, dtype: str, **options: Any) -> Any:
        from transformers import AutoModelForSequenceClassification

        loader = AutoModelForSequenceClassification
        return self._merged(self.base._from_pretrained(loader, dtype=dtype, **options))

    def token_classifier(self, dtype: str, **options: Any) -> Any:
        from transformers import AutoModelForTokenClassification

        return self._from_pretrained(AutoModelForTokenClassification, dtype=dtype, **options)

    def encoder(self) -> Any:
        from transformers import AutoModel

        return self._from_pretrained(AutoModel, dtype="float32")

    def copy_processor(self, folder: Path) -> None:
        """vLLM will not load a multimodal class without these, even for text."""
        from transformers.utils import cached_file

        for name in _PROCESSOR_FILES:
            with suppress(OSError):
                if found := cached_file(self.base.location, name, revision=self.base.revision):
                    shutil.copyfile(found, folder / name)

    def _merged(self, base: Any) -> Any:
        return merge_adapter(base, self.location) if self.adapter else base

    def _from_pretrained(self, loader: Any, **options: Any) -> Any:
        if not Path(self.location).is_dir():
            _hub_commit(self.name, self.revision)
        _apply_bar_options()
        try:
            return loader.from_pretrained(self.location, revision=self.revision, **options)
        except (OSError, ValueError) as error:
            raise AutoRuleError(
                f"Could not load the model {self.name}: {first_line(error)}\n"
                "It must be a transformers model, with its config, weights and tokenizer."
            ) from None


def language_model_class(config: Any) -> Any:
    """A multimodal checkpoint's text part has other names for its weights than the whole has."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def is_multimodal(config: Any) -> bool:
    is_whole = any(name.endswith("ForConditionalGeneration") for name in config.architectures or ())
    return is_whole and config.get_text_config() is not config


def merge_adapter(base: Any, adapter: str | Path) -> Any:
    """peft only warns of weights that fit nothing, and would give back the untrained model."""
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        saved = peft.load_peft_weights(str(adapter), device="cpu")
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        unfit = sorted(name for name in saved.keys() ^ wanted.keys() if "lora_" in name)
    except (ValueError, RuntimeError, KeyError) as error:
        unfit = [first_line(error)]
    if unfit:
        raise UnfitAdapterError(
            f"The adapter in {adapter} does not fit {type(base).__name__} ({unfit[0]}). "
            "Use it with the model that it was trained on."
        )
    return model.merge_and_unload()


def is_same_model(first: str | None, second: str) -> bool:
    """By their identities. A served model has no revision, so its name must do."""
    if not first:
        return False
    if "@" in first and "@" in second:
        return first == second
    return first.partition("@")[0] == second.partition("@")[0]


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load_for_inference(load: Callable[[str], Any], hardware: Hardware) -> Any:
    """`load` gives the model in a dtype."""
    with outside_sharding():
        if not hardware.int8:
            return load(hardware.dtype).to(hardware.torch_device).eval()

        from autorule.core.int8 import quantize

        return quantize(load("auto"), hardware.dtype).eval()


def feed_head_contiguously(model: Any) -> None:
    """Given a slice of the hidden states, torch on a CPU copies the head's weights for each row.

    `generate` does that once a batch, which took a sixth of a GRPO step of the quickstart.
    """
    if model.device.type == "cpu":
        model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: (inputs[0].flatten().view(inputs[0].shape), *inputs[1:])
        )


@contextmanager
def outside_sharding() -> Iterator[None]:
    """Load whole models. Under ZeRO-3 or FSDP, transformers would shard or skip their weights."""
    from transformers.integrations import deepspeed

    zero = deepspeed._hf_deepspeed_config_weak_ref() if deepspeed.deepspeed_config() else None
    deepspeed.unset_hf_deepspeed_config()
    try:
        with loading_on_every_rank():
            yield
    finally:
        if zero:
            deepspeed.set_hf_deepspeed_config(zero)


@contextmanager
def loading_on_every_rank() -> Iterator[None]:
    """FSDP may have only the first rank read weights, and send on those of the trained model."""
    lazy = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        yield
    finally:
        if lazy is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = lazy


def context_length(config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(positions or tokenizer.model_max_length, tokenizer.model_max_length)


def hide_brief_progress_bars() -> None:
    """transformers draws a bar for every load and save. Keep those that take a while."""
    _bar_options.update(delay=3, leave=False, disable=None)
    if "transformers" in sys.modules:
        _apply_bar_options()


def _apply_bar_options() -> None:
    """At the first load, since importing transformers takes a second."""
    from transformers.utils.logging import set_tqdm_hook

    if _bar_options:
        set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, **_bar_options}))


def release_memory() -> None:
    """Hand back what a finished stage's models held, before the next stage loads its own."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@cache
def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"No model folder at {name}. Check the path, or give a Hub id.")
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise AutoRuleError(
            f"Could not download the model {name}: {first_line(error)}\n"
            "Check the name and your connection, run `hf auth login` if the model is gated, "
            "or give a local folder."
        ) from None


def _folder_hash(folder: Path) -> str:
    """Reads blocks spread through each file, since weights can run to hundreds of GB."""
    sha = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".json", ".jinja", ".safetensors", ".bin"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                    file.seek(offset)
                    sha.update(file.read(_BLOCK_BYTES))
    return sha.hexdigest()[:16]


def by_length(lengths: Mapping[int, int], max_rows: int, max_tokens: int) -> Iterator[list[int]]:
    """Batches of keys, longest first so that running out of memory shows at once.

    `max_tokens` bounds a batch's size once padded. A longer sequence goes alone.
    """
    order = sorted(lengths, key=lambda key: -lengths[key])
    start = 0
    while start < len(order):
        rows = max(1, min(max_rows, max_tokens // max(1, lengths[order[start]])))
        yield order[start : start + rows]
        start += rows


@dataclass(frozen=True)
class Shape:
    name: str
    parameters: int
    trainable: int
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    heads: int
    cache_heads: int
    head_size: int
    module_classes: frozenset[str]

    @classmethod
    def of(cls, source: Pretrained, as_classifier: bool = False, lora: Any = None) -> Self:
        """Built on torch's meta device, where a tensor has a size and no memory."""
        import torch
        from transformers import AutoModelForSequenceClassification

        config = source.config()
        kind = language_model_class(config)
        if as_classifier or is_classifier(config):
            kind = AutoModelForSequenceClassification
        with outside_sharding(), torch.device("meta"):
            model = kind.from_config(config)
            if lora:
                from peft import get_peft_model

                model = get_peft_model(model, lora)
        text = config.get_text_config()
        hidden, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        return cls(
            source.name,
            parameters=sum(each.numel() for each in model.parameters()),
            trainable=sum(each.numel() for each in model.parameters() if each.requires_grad),
            layers=text.num_hidden_layers,
            hidden=hidden,
            intermediate=getattr(text, "intermediate_size", None) or 4 * hidden,
            vocabulary=text.vocab_size,
            heads=heads,
            cache_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=getattr(text, "head_dim", None) or hidden // heads,
            module_classes=frozenset(type(module).__name__ for module in model.modules()),
        )

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def cached_a_token(self) -> int:
        """Keys and values, over all layers."""
        return 2 * self.layers * self.cache_heads * self.head_size

    def bytes_in_vllm(self, tokens: int, dtype: str, tensor_parallel: int) -> float:
        """The least for each GPU: its part of the weights, and the cache of one whole sequence."""
        return BYTES[dtype] * (self.parameters + tokens * self.cached_a_token) / tensor_parallel

    def require_divisible(self, tensor_parallel: int, setting: str) -> None:
        """vLLM deals out whole heads. It copies those of the cache, if there are too few."""
        fitting = [
            size
            for size in range(1, self.heads + 1)
            if self.heads % size == 0
            and max(size, self.cache_heads) % min(size, self.cache_heads) == 0
        ]
        if tensor_parallel not in fitting:
            raise UsageError(
                f"vLLM cannot split the {self.heads} attention heads of {self.name} over "
                f"{tensor_parallel} GPUs. Change {setting}: the sizes that fit are "
                f"{', '.join(map(str, fitting))}."
            )


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"
