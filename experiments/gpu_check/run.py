"""Check AutoRule's CUDA paths on randomly initialised models of real shapes. Downloads nothing.

    python experiments/gpu_check/run.py

It needs about 30 GB of GPU memory. `--tiny` runs the same steps in a minute on any machine.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from autorule import RuleSet
from autorule.core import resources
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Response
from autorule.core.hardware import Hardware
from autorule.judge.backends.causal import CausalJudge
from autorule.judge.backends.question import Question

FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "vocab_size",
)  # fmt: skip
SHAPES = {
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3 8B, the paper's judge.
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
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    for repeat in range(4):
        for name, arm in arms.items():
            responses, start = conversations(tokenizer, count, rng), time.perf_counter()
            arm(responses)
            if repeat:  # The first is a warm-up.
                seconds[name].append(round((time.perf_counter() - start) / count, 4))
    speed_up = statistics.mean(seconds["one_prompt_per_rule"]) / statistics.mean(seconds["packed"])
    return {"shape": shape, "seconds_a_response": seconds, "speed_up": round(speed_up, 1)}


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
    tiny = parser.parse_args().tiny
    hardware, tokenizer = Config().hardware(), make_tokenizer()
    if hardware.device != "cuda" and not tiny:
        raise SystemExit("No CUDA GPU was found. Pass --tiny to try the steps here.")
    small, large = ("tiny", "tiny") if tiny else ("360M", "8B")

    report: dict[str, Any] = {"hardware": str(hardware), "torch": torch.__version__}
    report["fp32_gap"] = check_agreement(small, tokenizer, hardware)
    report["judge"] = time_judge(large, tokenizer, hardware, count=1 if tiny else 32)
    if hardware.device == "cuda":
        report["gpu"] = torch.cuda.get_device_name()
        report["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 1)
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        report["training_seconds"] = train(small, tokenizer, hardware, Path(folder))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
