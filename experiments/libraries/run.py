"""Time AutoRule's own CPU generation and int8 layers against the libraries'. See docs/results.md.

pip install torchao
python experiments/libraries/run.py
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from autorule.core import hardware, int8
from autorule.core.chat import ChatEncoder
from autorule.core.config import DataConfig
from autorule.core.models import Pretrained
from autorule.core.resources import Template
from autorule.data import load_splits
from autorule.llm import continuous

TEACHER = Pretrained("HuggingFaceTB/SmolLM2-360M-Instruct")
JUDGE = Pretrained("cross-encoder/nli-deberta-v3-xsmall")
PROMPTS, NEW_TOKENS, REPEATS = 32, 96, 3
PAIRS = load_splits(DataConfig(source="helpdesk"), 0).train.pairs


def compare(job: str, arms: dict[str, Callable[[], object]]) -> None:
    """The arms take turns, since a shared machine's speed drifts. Ours comes first."""
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(REPEATS):
        for name, run in arms.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    ours = statistics.median(seconds["ours"])
    for name, found in seconds.items():
        usual = statistics.median(found)
        spread = f"{usual:.2f} ({min(found):.2f} to {max(found):.2f})"
        print(f"| {job} | {name} | {spread} | {usual / ours:.1f} |", flush=True)


def teacher_prompts() -> list[list[int]]:
    encoder, template = ChatEncoder(TEACHER.tokenizer()), Template("reasoning/reason")
    asked = [
        template.messages(
            prompt=pair.prompt, a=pair.columns["chosen"], b=pair.columns["rejected"], winner="A"
        )
        for pair in PAIRS[:PROMPTS]
    ]
    return [encoder.encode(messages, for_reply=True) for messages in asked]


def continuously(model: Any, prompts: list[list[int]], tokens: int) -> Callable[[], object]:
    def choose(_: int, output: list[int], logits: torch.Tensor) -> tuple[int, bool]:
        return int(logits.argmax()), len(output) + 1 >= tokens

    model.set_attn_implementation(continuous.ATTENTION)
    return lambda: [*continuous.generate(model, dict(enumerate(prompts)), tokens, PROMPTS, choose)]


def generation() -> None:
    model, prompts = TEACHER.causal_model(hardware.detect().dtype).eval(), teacher_prompts()
    theirs = copy.deepcopy(model)
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    # Small pages, so that it shares the prompts' common start too.
    pages = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=256)

    def generate_batch() -> None:
        outputs = theirs.generate_batch(prompts, greedy, copy.deepcopy(pages))
        assert [len(each.generated_tokens) for each in outputs.values()] == [NEW_TOKENS] * PROMPTS

    arms = {"ours": continuously(model, prompts, NEW_TOKENS), "generate_batch": generate_batch}
    compare("Generation", arms)


def quantised(load: Callable[[str], Any]) -> dict[str, Any]:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(theirs := load("float32").eval(), Int8DynamicActivationInt8WeightConfig())
    ours = int8.quantize(load("float32"), "float32").eval()
    return {"ours": ours, "torchao": theirs, "fp32": load("float32").eval()}


@torch.no_grad()
def eight_bits() -> None:
    prompts, teachers = teacher_prompts(), quantised(TEACHER.causal_model)
    compare("int8 teacher", {k: continuously(m, prompts, 32) for k, m in teachers.items()})

    replies = [pair.chosen_response.text for pair in PAIRS[:16]]
    rules = ["The reply thanks the user."] * len(replies)
    batch = JUDGE.tokenizer()(replies, rules, padding=True, return_tensors="pt")

    def judging(model: Any) -> Callable[[], object]:
        return lambda: [model(**batch) for _ in range(20)]

    compare("int8 judge", {k: judging(m) for k, m in quantised(JUDGE.classifier).items()})


if __name__ == "__main__":
    jobs = {"generation": generation, "int8": eight_bits}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=jobs)
    only = parser.parse_args().only
    print("| Job | Arm | Seconds | Times ours |\n|---|---|---|---|")
    for name, job in jobs.items():
        if only in (None, name):
            job()
