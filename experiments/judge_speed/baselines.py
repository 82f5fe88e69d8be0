"""How the same verdicts would be had without AutoRule's judges."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from autorule import Rule
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.judge.backends.question import Question

Arm = Callable[[Sequence[Response], Sequence[Rule]], object]


def one_prompt_per_rule(model: Any, tokenizer: Any) -> Arm:
    """The same prompts as the in-process judge, each whole, in one batch for each response."""
    question, encoder = Question(Config().judge), ChatEncoder(tokenizer)
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    @torch.inference_mode()
    def arm(responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        for response in responses:
            messages = [
                question.messages(*Question.material(response), rule.text) for rule in rules
            ]
            rows = [{"input_ids": encoder.encode(each, for_reply=True)} for each in messages]
            inputs = tokenizer.pad(rows, return_tensors="pt").to(model.device)
            model(**inputs, use_cache=False, logits_to_keep=1).logits.cpu()

    return arm


def zero_shot_pipeline(model: str, batch_size: int | None = None) -> Arm:
    hardware = Config().hardware()
    classify = transformers.pipeline(
        "zero-shot-classification", model, dtype=hardware.dtype, device=hardware.torch_device
    )

    def arm(responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        premises = [f'The reply says: "{response.text}"' for response in responses]
        labels = [rule.text for rule in rules]
        classify(
            premises, labels, hypothesis_template="{}", multi_label=True, batch_size=batch_size
        )

    classify("A warm-up.", ["warm"])
    return arm


def autochecklist(url: str, model: str, work_dir: Path) -> Arm:
    """Runs in its own environment, and reports its own time so that start-up is not counted."""
    venv = work_dir / "autochecklist"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", "autochecklist==0.2.3"], check=True)
        (venv / "installed").touch()
    client = [venv / "bin/python", Path(__file__).with_name("autochecklist_client.py")]

    def arm(responses: Sequence[Response], rules: Sequence[Rule]) -> float:
        job = {
            "url": url,
            "model": model,
            "rules": [rule.text for rule in rules],
            "responses": [[each.prompt[-1]["content"], each.text] for each in responses],
        }
        done = subprocess.run(
            client, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
        )
        return float(done.stdout)

    return arm
