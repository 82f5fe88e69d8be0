"""Download what a config names, for nodes that cannot."""

from collections.abc import Iterator
from pathlib import Path

from autorule.core.config import Config
from autorule.core.errors import AutoRuleError, first_line
from autorule.core.hardware import Hardware
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.data import load_splits
from autorule.extraction.teacher import local_teacher
from autorule.judge.loading import local_source

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def prefetch(config: Config, *, for_gpu: bool, with_teacher: bool) -> Iterator[str]:
    """Yields each model's identity once it is in the Hugging Face cache."""
    if config.data.source:
        logger.info(str(load_splits(config.data, config.seed)))
    for model in dict.fromkeys(_models(config, for_gpu, with_teacher)):
        identity = model.identity
        if not Path(model.location).is_dir():
            _download(model)
        yield identity


def _models(config: Config, for_gpu: bool, with_teacher: bool) -> Iterator[Pretrained]:
    """A served judge's too, since `serve judge` needs its weights and the trainer its tokenizer."""
    hardware = (lambda: Hardware("cuda", "bfloat16")) if for_gpu else config.hardware
    evaluator = None if config.evaluator.url else config.evaluator
    for named in (config.policy, config.reward_model, config.second_judge, evaluator):
        if named and named.model:
            yield Pretrained(named.model, named.revision)
    if config.rm.enabled and config.rm.base and not config.reward_model.model:
        yield Pretrained(config.rm.base)
    if config.judge.model or not config.judge.url:
        yield local_source(config.judge, hardware)
    if (fallback := config.judge.fallback) and (fallback.model or not fallback.url):
        yield local_source(fallback, hardware)
    if config.distill.enabled:
        from autorule.judge.distillation import Encoder

        yield Pretrained(Encoder.chosen(config.distill, hardware()).name)
    if with_teacher:
        yield local_teacher(config.teacher, hardware)
        if config.extract.embedder:
            yield Pretrained(config.extract.embedder)


def _download(model: Pretrained) -> None:
    from huggingface_hub import snapshot_download

    try:
        for weights in ("*.safetensors", "*.bin"):
            folder = snapshot_download(
                model.name,
                revision=model.revision,
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=["*/*"],  # Folders hold the same weights for other libraries.
            )
            if any(Path(folder).glob(weights)):
                return
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise AutoRuleError(
            f"Could not download {model.name}: {first_line(error)}\n"
            "Check your connection and disk, and run the command again."
        ) from None
