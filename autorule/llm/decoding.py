"""Speed-ups for language models in process: compiled kernels, and a merged adapter."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from autorule.llm.tree_attention import has_plain_attention

# On an H100, compiling takes about as long as it saves on 2,400 steps of decoding.
_STEPS_THAT_REPAY = 8000
# There, fused kernels save a 4B judge about 7 seconds in a million tokens.
_TOKENS_THAT_REPAY = 3_000_000


def compile_settings(model: Any, steps: int, longest: int) -> dict[str, Any]:
    """For a job of so many steps of decoding. One size of cache serves every length of prompt."""
    if not (steps >= _STEPS_THAT_REPAY and can_compile(model)):
        return {}
    return {"cache_implementation": "static", "max_cache_len": longest, "disable_compile": False}


def can_compile(model: Any) -> bool:
    """Routing among experts breaks the graph, and Triton builds its launcher with a C compiler."""
    is_dense = has_plain_attention(model.config) and "moe" not in model.config.model_type
    has_tools = find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
    return bool(model.device.type == "cuda" and is_dense and has_tools)


def fuse_when_busy(model: Any, **options: Any) -> None:
    """Compile its norms and MLPs, once it has read enough to suggest that this will repay.

    All layers share those few small graphs, and no mask or cache passes through them.
    """
    if not can_compile(model):
        return
    read = 0

    def count(_: Any, inputs: tuple[torch.Tensor]) -> None:
        nonlocal read
        if (read := read + inputs[0].numel()) >= _TOKENS_THAT_REPAY:
            hook.remove()
            for module in model.modules():
                if type(module).__name__.endswith(("RMSNorm", "MLP")):
                    module.compile(dynamic=True, **options)

    hook = model.get_input_embeddings().register_forward_pre_hook(count)


class FastGenerate:
    """Takes the place of the `generate` of an unsharded model that is being trained."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        self._model, self._generate, self._settings = model, model.generate, settings
        # On a CPU, merging gains too little to be worth rounding the adapter to bf16.
        is_worth_it = model.device.type != "cpu" or model.dtype == torch.float32
        bases = [each.get_base_layer() for each in model.modules() if hasattr(each, "lora_A")]
        # They are frozen, so one copy serves for good. On the host, it costs the GPU nothing.
        self._frozen = [
            (b.weight, b.weight.detach().to("cpu", copy=True)) for b in bases if is_worth_it
        ]
        if any(each.weight is model.get_input_embeddings().weight for each in bases):
            self._frozen = []  # Merging into a tied weight would change its twin too.

    def __call__(self, *, generation_config: Any, **inputs: Any) -> Any:
        config = copy.copy(generation_config)
        vars(config).update(self._settings)
        with self._merged():
            return self._generate(**inputs, generation_config=config)

    @contextmanager
    def _merged(self) -> Iterator[None]:
        if not self._frozen:
            yield
            return
        self._model.merge_adapter()
        try:
            yield
        finally:
            self._model.unmerge_adapter()
            for weight, saved in self._frozen:  # Taking the adapter off again leaves rounding.
                weight.data.copy_(saved)
