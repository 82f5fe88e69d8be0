"""Check AutoRule's CUDA paths on randomly initialised models of real shapes. Downloads nothing.

    python experiments/gpu_check/run.py [agreement] [judge] [distilled] [stages] [step] [stock_step]

The last two need an 80 GB GPU, and the rest 30 GB.
`--tiny` runs the same steps in a minute on any machine.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    BertConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)
from trl import GRPOConfig, GRPOTrainer

from autorule import RuleSet, train_policy
from autorule.core import resources
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Response
from autorule.core.hardware import Hardware
from autorule.core.models import Pretrained, release_memory
from autorule.core.run import Run
from autorule.judge.backends.causal import CausalJudge
from autorule.judge.backends.distilled import DistilledJudge
from autorule.judge.backends.question import Question, QuestionTokenizer
from autorule.judge.student import Head, Student
from autorule.training.arguments import lora_config, trainer_arguments

FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "vocab_size",
)  # fmt: skip
SHAPES = {
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3 8B, the paper's judge.
    "4B": (2560, 9728, 36, 32, 8, 151936),  # Near Qwen3-4B, the default policy and judge.
    "360M": (960, 2560, 32, 15, 5, 49152),  # SmolLM2-360M.
    "tiny": (32, 64, 2, 2, 1, 2048),
}
RULES = RuleSet.load("general").rules
# Random weights put no mass on Yes or No, and know no answers.
JUDGE = JudgeConfig(min_label_mass=0, startup_check=False, cache=False)
PAIRS = resources.bundled("samples") / "helpdesk.jsonl"


def make_tokenizer() -> Any:
    """Learnt from the bundled text, so that it cuts these prompts about as a real one would."""
    prompts = resources.bundled("prompts")
    corpus = [PAIRS.read_text(), *(path.read_text() for path in prompts.glob("judge/*"))]
    corpus += [rule.text for rule in RULES] + ["Yes", "No", "user", "assistant"]
    learnt = ByteLevelBPETokenizer()
    markers = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    learnt.train_from_iterator(
        corpus, 2048, min_frequency=1, special_tokens=markers, show_progress=False
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=learnt._tokenizer,
        pad_token=markers[0],
        eos_token=markers[2],
        chat_template=(prompts / "chat_template.jinja").read_text(),
    )


def make_model(shape: str, tokenizer: Any, hardware: Hardware) -> Any:
    config = LlamaConfig(
        **dict(zip(FIELDS, SHAPES[shape], strict=True)),
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    with torch.device(hardware.torch_device):
        return AutoModelForCausalLM.from_config(config, dtype=hardware.dtype).eval()


def conversations(tokenizer: Any, count: int, rng: random.Random) -> list[Response]:
    """About 400 tokens each, of shuffled help-desk replies."""
    replies = [json.loads(line)["chosen"] for line in PAIRS.read_text().splitlines()]

    def text(tokens: int) -> str:
        return tokenizer.decode(tokenizer(" ".join(rng.sample(replies, 40))).input_ids[:tokens])

    return [
        Response(({"role": "user", "content": text(80)},), text(rng.randint(290, 350)))
        for _ in range(count)
    ]


@torch.inference_mode()
def one_prompt_per_rule(model: Any, tokenizer: Any, responses: list[Response]) -> np.ndarray:
    question, encoder = Question(JUDGE), ChatEncoder(tokenizer)
    words = {token: tokenizer.decode([token]).strip() for token in range(len(tokenizer))}
    yes, no = (
        [t for t, w in words.items() if w in (label, label.lower())] for label in ("Yes", "No")
    )
    found = []
    for response in responses:
        asked = [question.messages(*Question.material(response), rule.text) for rule in RULES]
        rows = [{"input_ids": encoder.encode(each, for_reply=True)} for each in asked]
        inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        logits = model(**inputs, use_cache=False, logits_to_keep=1).logits[:, -1].float()
        found.append(logits[:, yes + no].softmax(-1)[:, : len(yes)].sum(-1).tolist())
    return np.array(found)


def check_agreement(shape: str, tokenizer: Any, hardware: Hardware) -> float:
    model = make_model(shape, tokenizer, Hardware(hardware.device, "float32"))
    responses = conversations(tokenizer, 4, random.Random(0))
    packed = CausalJudge(model, tokenizer, JUDGE).judge(responses, RULES).probabilities
    gap = float(np.abs(packed - one_prompt_per_rule(model, tokenizer, responses)).max())
    if not gap < 1e-3:
        raise SystemExit(f"In fp32, packed and plain probabilities differ by {gap}.")
    return gap


def time_judge(shape: str, tokenizer: Any, hardware: Hardware, count: int) -> dict[str, Any]:
    model, rng = make_model(shape, tokenizer, hardware), random.Random(1)
    judge = CausalJudge(model, tokenizer, JUDGE)
    # Both end by copying results to the CPU, so the clock waits for the GPU.
    arms = {
        "packed": lambda responses: judge.judge(responses, RULES),
        "one_prompt_per_rule": lambda responses: one_prompt_per_rule(model, tokenizer, responses),
    }

    def timed(arm: Any) -> float:
        responses, start = conversations(tokenizer, count, rng), time.perf_counter()
        arm(responses)
        return round((time.perf_counter() - start) / count, 4)

    # Each one's first is a warm-up.
    seconds = {name: [timed(arm) for _ in range(4)][1:] for name, arm in arms.items()}
    with patch("autorule.llm.decoding._TOKENS_THAT_REPAY", 0):
        seconds["fused"] = [timed(arms["packed"]) for _ in range(4)][1:]
    speed_up = statistics.mean(seconds["one_prompt_per_rule"]) / statistics.mean(seconds["packed"])
    asked = QuestionTokenizer(JUDGE, tokenizer, 8192, 1)(conversations(tokenizer, 1, rng)[0], RULES)
    least = limit(model, len(asked.prefix) + sum(map(len, asked.branches)))
    return {
        "shape": shape,
        "seconds_a_response": seconds,
        "limit": least,
        "speed_up": round(speed_up, 1),
    }


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def limit(model: Any, tokens: float) -> float:
    """Seconds for the weights' arithmetic alone, at the speed of one large matrix product."""
    size = 8192 if model.device.type == "cuda" else 256
    square = torch.ones(size, size, dtype=model.dtype, device=model.device)
    square @ square
    start = now()
    for _ in range(10):
        square @ square
    rate = 10 * size**3 / (now() - start)
    head = model.get_output_embeddings()
    weights = model.num_parameters(exclude_embeddings=True) - (head.weight.numel() if head else 0)
    return float(f"{weights * tokens / rate:.3g}")


def time_distilled(
    shape: str, tokenizer: Any, hardware: Hardware, count: int, folder: Path
) -> dict[str, Any]:
    """At ModernBERT-base's size."""
    sizes = SHAPES[shape][:4] if shape == "tiny" else (768, 1728, 22, 12)
    config = BertConfig(
        **dict(zip(FIELDS, sizes, strict=False)),
        vocab_size=2048,
        num_labels=len(RULES),
        max_position_embeddings=2048,
    )
    (model := AutoModelForTokenClassification.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    heads = [Head(id=rule.id, text=rule.text, threshold=0.5) for rule in RULES]
    student = Student.model_construct(heads=heads, prompt_tokens=1024, reply_tokens=1000)
    judge = DistilledJudge(Pretrained(str(folder)), student, JUDGE, hardware)
    responses = conversations(tokenizer, count, random.Random(2))
    judge.judge(responses[:64], RULES)
    start = now()
    judge.judge(responses, RULES)
    seconds = round((now() - start) / count, 5)
    return {
        "seconds_a_response": seconds,
        "limit": limit(model.to(hardware.torch_device, getattr(torch, hardware.dtype)), 400),
    }


def time_step(
    shape: str, tokenizer: Any, hardware: Hardware, folder: Path, is_stock: bool
) -> dict[str, list[float]]:
    """Seconds of `grpo.yaml`'s first steps by phase, with no reward model. The first is a warm-up.

    The stock arm is TRL's trainer with the same settings, and one judge prompt a rule.
    """
    (model := make_model(shape, tokenizer, hardware)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(name := str(folder / "model"))
    values = {
        "data.source": "helpdesk", "policy.model": name, "sft.enabled": False, "rm.enabled": False,
        "judge": {**JUDGE.model_dump(exclude_defaults=True), "model": name},
        "audit.probe_prompts": 0, "grpo.monitor.every": None,
        "grpo.trainer.max_steps": 2 if is_stock else 3,
    }  # fmt: skip
    if shape == "tiny":
        values |= {"grpo.trainer.max_completion_length": 8, "grpo.trainer.num_generations": 2}
        values |= {"grpo.trainer.per_device_train_batch_size": 2, "grpo.batch_size": 2}
    config = Config.load("grpo.yaml", values)
    seconds: dict[str, list[float]] = {"sampling": [], "reward": [], "step": []}

    def timed(method: str, phase: str) -> Any:
        plain = getattr(GRPOTrainer, method)

        def run(*arguments: Any, **more: Any) -> Any:
            start, found = now(), plain(*arguments, **more)
            seconds[phase].append(round(now() - start, 2))
            return found

        return patch.object(GRPOTrainer, method, run)

    def stock_reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        rollouts = zip(prompts, completions, strict=True)
        responses = [Response(tuple(prompt), reply[0]["content"]) for prompt, reply in rollouts]
        return one_prompt_per_rule(model, tokenizer, responses).mean(axis=1).tolist()

    # A short run would not compile, and the recipe's 500 steps do.
    compiling = patch("autorule.llm.decoding._STEPS_THAT_REPAY", 0)
    with (
        timed("_generate", "sampling"),
        timed("_calculate_rewards", "reward"),
        timed("training_step", "step"),
        compiling,
    ):
        if is_stock:
            rows = [
                {"prompt": [{"role": "user", "content": json.loads(line)["prompt"]}]}
                for line in PAIRS.read_text().splitlines()
            ]
            loading = {"model_init_kwargs": {"dtype": hardware.dtype}}
            args = trainer_arguments(GRPOConfig, config, Run(folder).stage("grpo"), **loading)
            lora = lora_config(config.grpo, "CAUSAL_LM", model.config)
            trainer = GRPOTrainer(
                name, stock_reward, args, Dataset.from_list(rows), peft_config=lora
            )
            with redirect_stdout(sys.stderr):
                trainer.train()
        else:
            model.cpu()
            train_policy("general", config=config, out=folder / "run")
    # The trainer's own steps are micro-batches.
    seconds["step"] = (
        np.reshape(seconds["step"], (len(seconds["sampling"]), -1)).sum(axis=1).round(2).tolist()
    )
    return seconds


def train(shape: str, tokenizer: Any, hardware: Hardware, folder: Path) -> dict[str, float]:
    """Through the command line: full weights for SFT, LoRA for the other two."""
    model = folder / "model"
    make_model(shape, tokenizer, hardware).save_pretrained(model)
    tokenizer.save_pretrained(model)
    steps = {"max_steps": 3, "per_device_train_batch_size": 8}
    rollouts = {"num_generations": 4, "max_completion_length": 32, "beta": 0.001}
    config = {
        "data": {"source": "helpdesk"},
        "rules": "general",
        "policy": {"model": str(model)},
        "judge": {**JUDGE.model_dump(exclude_defaults=True), "model": str(model)},
        "sft": {"trainer": steps},
        "rm": {"lora": {}, "trainer": steps},
        "grpo": {"lora": {}, "trainer": steps | rollouts},
    }
    (folder / "check.yaml").write_text(json.dumps(config))
    command = ["train", "--config", folder / "check.yaml", "--out", folder / "run"]
    subprocess.run([sys.executable, "-m", "autorule", *command], check=True, stdout=sys.stderr)
    stages = {
        path.parent.name: json.loads(path.read_text()) for path in folder.glob("run/*/stage.json")
    }
    if stages["grpo"]["counts"]["unscored"]:
        raise SystemExit(f"GRPO left replies unscored: {stages['grpo']['counts']}")
    return {name: stage["seconds"] for name, stage in stages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("parts", nargs="*")
    tiny, named = (arguments := parser.parse_args()).tiny, arguments.parts
    hardware, tokenizer = Config().hardware(), make_tokenizer()
    if hardware.device != "cuda" and not tiny:
        raise SystemExit("No CUDA GPU was found. Pass --tiny to try the steps here.")
    small, policy, large = ("tiny",) * 3 if tiny else ("360M", "4B", "8B")
    parts = {
        "agreement": lambda _: check_agreement(small, tokenizer, hardware),
        "judge": lambda _: time_judge(large, tokenizer, hardware, 1 if tiny else 32),
        "distilled": lambda at: time_distilled(small, tokenizer, hardware, 8 if tiny else 2000, at),
        "stages": lambda at: train(small, tokenizer, hardware, at),
        "step": lambda at: time_step(policy, tokenizer, hardware, at, is_stock=False),
        "stock_step": lambda at: time_step(policy, tokenizer, hardware, at, is_stock=True),
    }
    if unknown := set(named) - parts.keys():
        raise SystemExit(f"There is no part {min(unknown)}. Choose from {', '.join(parts)}.")

    report: dict[str, Any] = {"hardware": str(hardware), "torch": torch.__version__}
    for name in named or parts:
        with tempfile.TemporaryDirectory() as folder:
            report[name] = parts[name](Path(folder))
        if hardware.device == "cuda":
            report["gpu"] = torch.cuda.get_device_name()
            report[f"{name}_peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 1)
            release_memory()
            torch.cuda.reset_peak_memory_stats()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
