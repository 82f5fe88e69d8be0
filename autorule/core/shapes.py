"""A model's sizes, from its config alone: what it will need, before any weights load."""

from dataclasses import dataclass
from typing import Any, Self

from autorule.core.errors import UsageError
from autorule.core.models import Pretrained, is_classifier, outside_sharding

GIB = 2**30
BYTES = {"bfloat16": 2, "float32": 4}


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
        from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

        config = source.config()
        kind = AutoModelForCausalLM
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
