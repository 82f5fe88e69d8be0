"""Every setting: defaults, then one YAML file, then `--set` overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from autorule.core import hardware, migrations, resources, secrets
from autorule.core.errors import UsageError
from autorule.core.files import known_encoding, read_text
from autorule.core.schema import Schema, nested, overlay, parse_yaml, suggestion

SATURATED = 0.98  # A rule with one verdict this often tells replies apart too seldom to matter.


def _base_url(url: str) -> str:
    """Providers also show the whole address of a call, so that is taken too."""
    parts = urlsplit(url)
    if parts.username or parts.password or parse_qs(parts.query, True).keys() - {"api-version"}:
        raise ValueError("keep secrets out of the URL; name their variable in api_key_env.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not path:
        raise ValueError(
            "give the API's base URL with its path, usually ending in /v1, "
            "such as http://127.0.0.1:8011/v1."
        )
    return parts._replace(path=path, fragment="").geturl()


def _extra_body(body: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for key in body.keys() & {"model", "messages", "prompt", "input", "stream"}:
        raise ValueError(f"{key!r} is set by AutoRule. Remove it.")
    return body


BaseUrl = Annotated[str, AfterValidator(_base_url)]
ExtraBody = Annotated[dict[str, JsonValue], AfterValidator(_extra_body)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0)]


_MAP_FIELDS = [
    "prompt", "system", "chosen", "rejected",
    "response_a", "response_b", "winner", "a_wins", "b_wins", "tie", "score_a", "score_b", "rules",
    "responses", "ranks", "scores", "group",
]  # fmt: skip


class DataConfig(Schema):
    source: str | None = None
    map: dict[str, str] = Field(default_factory=dict)
    skip_bad_rows: bool = False
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    grouping: Literal["opening", "prompt"] = "opening"
    select_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    test_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    max_select: PositiveInt = 1000
    max_test: PositiveInt = 2000
    filter_tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @field_validator("map", mode="before")
    @classmethod
    def _names_known_fields(cls, value: Any) -> Any:
        return _columns(value, _MAP_FIELDS)


def parse_columns(flags: Sequence[str] | Mapping[str, str], fields: list[str]) -> dict[str, str]:
    """`--map` for a command whose rows are not pairs."""
    try:
        return _columns(dict(flags) if isinstance(flags, Mapping) else list(flags), fields)
    except ValueError as error:
        raise UsageError(f"--map: {error}") from None


def _columns(value: Any, fields: list[str]) -> Any:
    if isinstance(value, list):  # From --map, given several times or joined by commas.
        items = [item for text in value for item in re.split(r",\s*(?=\w+=)", str(text))]
        if not all("=" in item for item in items):
            raise ValueError("--map takes FIELD=COLUMN, as in prompt=question.")
        value = dict(item.split("=", 1) for item in items)
    if not isinstance(value, dict):
        return value
    for name in value.keys() - set(fields):
        raise ValueError(f"unknown field {name!r}. {suggestion(str(name), fields)}")
    if len(set(map(str, value.values()))) < len(value):
        raise ValueError("two fields are given the same column or value. Give each its own.")
    return {name: str(column) for name, column in value.items()}


class Price(Schema):
    """For a million tokens, in any one currency."""

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]

    def of(self, read: int, written: int) -> float:
        return (read * self.input + written * self.output) / 1e6


class ModelConfig(Schema):
    model: str | None = None
    revision: str | None = None


class ServedModelConfig(ModelConfig):
    """A model that runs in this process, or behind `url`."""

    url: BaseUrl | None = None
    replicas: tuple[BaseUrl, ...] = ()
    api_key_env: str | None = None
    concurrency: PositiveInt = 16
    timeout: PositiveFloat = 600
    deadline: PositiveFloat | None = None
    retries: NonNegativeInt = 4
    batch_size: PositiveInt = 32
    extra_body: ExtraBody = Field(default_factory=dict)
    price: Price | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", self.api_key_env or "_"):
            raise ValueError("api_key_env takes the name of an environment variable, not a key.")
        if self.replicas and not self.url:
            raise ValueError("replicas are servers beside the one in `url`. Set that too.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _split_urls(cls, values: Any) -> Any:
        if isinstance(values, dict) and "," in str(values.get("url")):
            url, *replicas = map(str.strip, str(values["url"]).split(","))
            return {**values, "url": url, "replicas": replicas}
        return values

    @property
    def total_seconds(self) -> float:
        """For one call, with all its tries and waits."""
        return self.deadline or max(3 * self.timeout, 60)

    def api_key(self, role: str) -> str:
        key = os.environ.get(self.api_key_env or "", "").strip()
        if self.api_key_env and not key:
            raise UsageError(
                f"{role}.api_key_env names an environment variable that is not set. "
                "Export the key, and give that setting the variable's name."
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"The key in {self.api_key_env} has odd characters. Copy it again.")
        return key

    def outcome_settings(self, *free: str) -> dict[str, Any]:
        """What can change the model's answers, besides its identity. Transport cannot."""
        transport = ServedModelConfig.model_fields.keys() - {"extra_body"}
        return secrets.omitted(self.changed(*transport, *free))


class TeacherConfig(ServedModelConfig):
    prompts: Literal["auto", "reasoning", "paper", "small"] = "auto"
    temperature: Temperature | None = None
    max_tokens: PositiveInt | None = None
    thinking_tokens: PositiveInt | None = None
    int8: bool | None = None

    @model_validator(mode="after")
    def _leaves_room_to_answer(self) -> Self:
        if self.max_tokens and self.max_tokens <= (self.thinking_tokens or 0):
            raise ValueError("max_tokens counts the thinking too. Set it above thinking_tokens.")
        return self


class JudgeConfig(ServedModelConfig):
    timeout: PositiveFloat = 300
    tokenizer: str | None = None
    concise: bool = False
    max_tokens: Annotated[int, Field(ge=32)] = 4096
    min_label_mass: Share = 0.5
    layout: Literal["conversation_first", "rule_first"] = "conversation_first"
    block_size: Annotated[int, Field(ge=1, le=128)] | None = None
    cache: bool = True
    cache_dir: str | None = None
    startup_check: bool = True
    thinking_tokens: PositiveInt | None = None
    int8: bool = False
    fallback: "JudgeConfig | None" = None  # For the rules that a distilled judge does not know.

    def outcome_settings(self, *free: str) -> dict[str, Any]:
        return super().outcome_settings("cache", "cache_dir", "startup_check", "fallback", *free)


class RewardModelConfig(ServedModelConfig):
    timeout: PositiveFloat = 120
    max_tokens: Annotated[int, Field(ge=16)] = 2048
    batch_size: PositiveInt = 16
    offload: bool = False  # Between rollouts, it waits in the host's memory.

    def outcome_settings(self, *free: str) -> dict[str, Any]:
        return super().outcome_settings("offload", *free)

    @model_validator(mode="after")
    def _served_one_is_named(self) -> Self:
        if self.url and not self.model:
            raise ValueError("a served reward model needs `model` too, for its tokenizer.")
        return self


class ExtractConfig(Schema):
    pairs: PositiveInt = 256
    max_pair_chars: PositiveInt | None = None
    source: Literal["chain", "explanation"] = "chain"
    max_rules: PositiveInt = 50
    min_support: PositiveInt | None = None
    merge_batch: Annotated[int, Field(ge=2)] = 100
    max_failed: Share = 0.5
    embedder: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    min_similarity: Share | None = None
    kinds: bool = False


class SelectConfig(Schema):
    enabled: bool = True
    strict: bool = True
    significance: Annotated[float, Field(ge=0.001, le=0.5)] = 0.05
    max_saturation: Annotated[float, Field(gt=0.5, le=1)] = SATURATED
    max_correlation: Annotated[float, Field(gt=0, le=1)] = 0.9
    max_rules: PositiveInt | None = None
    weights: bool = False
    refine: NonNegativeInt = 0
    keep: str | None = None
    discover: bool = False
    judged_words: NonNegativeInt = 150_000


class AuditConfig(Schema):
    enabled: bool = True
    split: Literal["auto", "test", "all"] = "auto"
    probe_prompts: NonNegativeInt = 24


FORM_TERMS = ("credit_truncated", "credit_repeats", "relative_length", "free_length")


class RewardConfig(Schema):
    alpha: float = 10.0
    beta: float = -7.5
    floor: Share | None = None
    max_missing: Share = 0.25
    include_thinking: bool = False
    probabilities: bool = False
    credit_truncated: bool = True
    credit_repeats: bool = True
    relative_length: Annotated[float, Field(ge=0)] = 0
    free_length: Annotated[float, Field(ge=0)] = 0

    def without_form_terms(self) -> dict[str, Any]:
        """The settings that selection and the audit use: all but the terms for a reply's form."""
        return self.changed(*FORM_TERMS)


class LoraConfig(Schema):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    target_modules: str | tuple[str, ...] = "all-linear"
    last_layers: PositiveInt | None = None


class TrainingConfig(Schema):
    batch_size: PositiveInt | None = None
    lora: LoraConfig | None = None
    trainer: dict[str, Any] = Field(default_factory=dict)


class SftConfig(TrainingConfig):
    enabled: bool = True
    max_tokens: PositiveInt = 2048
    chat_template: str | None = None


class RmConfig(TrainingConfig):
    enabled: bool = True
    base: str | None = None
    incomplete_share: Share = 0
    mismatched_share: Share = 0
    forged_share: Share = 0


class DistillConfig(Schema):
    """What is None follows the encoder; see `judge.distillation`."""

    enabled: bool = False
    base: str | None = None
    layers: PositiveInt | None = None
    prompt_tokens: NonNegativeInt | None = None
    reply_tokens: PositiveInt | None = None
    epochs: NonNegativeInt = 3
    learning_rate: PositiveFloat = 5e-5
    labels: str | None = None
    samples: PositiveInt = 2048
    recheck: NonNegativeInt = 4
    min_agreement: Share = 0.85


class MonitorConfig(Schema):
    every: PositiveInt | None = None
    prompts: PositiveInt = 64
    keep_best: bool = False
    patience: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_samples(self) -> Self:
        if (self.keep_best or self.patience) and not self.every:
            raise ValueError("keep_best and patience need samples. Set `every` too.")
        return self


class GrpoConfig(TrainingConfig):
    max_prompt_tokens: PositiveInt = 1024
    rollouts: Literal["auto", "transformers", "colocate", "server"] = "auto"
    rollout_url: BaseUrl = "http://127.0.0.1:8000/v1"
    length_penalty: PositiveInt | None = None
    outage_seconds: Annotated[float, Field(ge=0)] = 600
    monitor: MonitorConfig = MonitorConfig()

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return self.trainer.get("chat_template_kwargs") or {}


class EvaluatorConfig(ServedModelConfig):
    max_tokens: PositiveInt = 4096


class EvalConfig(Schema):
    policies: tuple[str, ...] = ()
    baseline: str | None = None
    source: str | None = None
    prompts: PositiveInt = 1000
    mt_bench: Literal["test", "all"] = "test"
    temperature: Temperature = 0.7
    max_tokens: PositiveInt = 1024
    batch_size: PositiveInt = 32
    api_key_env: str | None = None
    extra_body: ExtraBody = Field(default_factory=dict)
    price: Price | None = None
    difficulty: str | None = None


class Config(Schema):
    """All settings of a run. `docs/configuration.md` describes each key."""

    format: Literal[2] = 2
    intro: str | None = None
    out: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    data: DataConfig = DataConfig()
    rules: str | None = None
    teacher: TeacherConfig = TeacherConfig()
    judge: JudgeConfig = JudgeConfig()
    second_judge: JudgeConfig | None = None
    policy: ModelConfig = ModelConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    evaluator: EvaluatorConfig = EvaluatorConfig()
    extract: ExtractConfig = ExtractConfig()
    sft: SftConfig = SftConfig()
    rm: RmConfig = RmConfig()
    select: SelectConfig = SelectConfig()
    audit: AuditConfig = AuditConfig()
    reward: RewardConfig = RewardConfig()
    distill: DistillConfig = DistillConfig()
    grpo: GrpoConfig = GrpoConfig()
    eval: EvalConfig = EvalConfig()
    retired: dict[str, JsonValue] = Field(default_factory=dict)  # See `core.migrations`.

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, values: Any) -> Any:
        return migrations.settings(values) if isinstance(values, dict) else values

    @classmethod
    def load(
        cls,
        file: str | Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        for_gpu: bool = False,
    ) -> "Config":
        """Read a config by path or bundled name. `overrides` maps dotted keys to values."""
        values = read_settings(file, overrides or {}, for_gpu)
        return cls.parse(overlay(values, nested(overrides or {})), str(file or "settings"))

    def with_values(self, overrides: Mapping[str, Any]) -> "Config":
        own = self.model_dump(exclude_unset=True)  # Some commands have defaults of their own.
        return self.parse(overlay(own, nested(overrides)), "settings")

    def hardware(self) -> hardware.Hardware:
        return hardware.detect(self.device, self.dtype)


def read_settings(
    file: str | Path | None, overrides: Mapping[str, Any], for_gpu: bool = False
) -> dict[str, Any]:
    """What a file sets on this hardware. `overrides` are read only for the device."""
    values = {} if file is None else _read(resources.resolve(file, "pipelines"))
    by_hardware = {key: values.pop(key) for key in list(values) if key in ("on_cpu", "on_gpu")}
    if not by_hardware:
        return values
    device = overrides.get("device", values.get("device", "auto"))
    on_gpu = for_gpu or Config.parse({"device": device}, str(file)).hardware().device == "cuda"
    section = "on_gpu" if on_gpu else "on_cpu"
    if not isinstance(chosen := by_hardware.get(section) or {}, dict):
        raise UsageError(f"{file}: {section} must be a mapping of settings.")
    return overlay(values, chosen)


def _read(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_text(path), str(path)) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{path} must be a YAML mapping of settings; `autorule init` writes some.")
    return migrations.config_file(values, str(path))
