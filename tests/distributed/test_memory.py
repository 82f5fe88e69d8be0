"""The dry run's estimate of memory, against what CPU ranks really hold."""

import re
from pathlib import Path

import pytest
import tiny
from conftest import sets, write_rows
from launches import LAUNCHERS, accelerate, launch
from servers import likes_e

pytestmark = pytest.mark.distributed

SHAPE = {
    "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8,
    "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64,
}  # fmt: skip
LORA = sets(sft__lora={"rank": 8}, grpo__lora={"rank": 8})
# So that what torch frees leaves the process.
MEASURED = {"STAND_INS": "shard_on_cpu record_peaks", "MALLOC_MMAP_THRESHOLD_": 65536}
GIB = 2**30


@pytest.fixture(scope="module")
def policy(zoo):
    return tiny.save(zoo / "50m", tiny.chat_tokenizer(), "llama", initializer_range=0.02, **SHAPE)


@pytest.mark.parametrize(
    ("config", "lora"),
    [("ddp.yaml", []), ("ddp.yaml", LORA), ("fsdp.yaml", []), ("zero3.yaml", [])],
    ids=["ddp", "ddp-lora", "fsdp", "zero3"],
)
def test_the_estimate_is_near_the_peak(
    autorule, tiny_config, rules_file, serve, policy, chat_model, config, lora, monkeypatch
):
    rows = [
        {"prompt": f"{n} " + "help " * 100, "chosen": "Yes.", "rejected": "No."} for n in range(40)
    ]
    command = ["train", "--config", tiny_config, "--rules", rules_file, *lora]
    command += ["--dataset", write_rows("pairs.jsonl", rows), "--judge-url", serve(likes_e).url]
    command += sets(
        rm__enabled=False, **{f"{s}__trainer__save_strategy": "no" for s in ("sft", "grpo")}
    )

    def peaks(model, out):
        code, log = launch(
            [*accelerate(config), *command, "--policy", model, "--out", out], **MEASURED
        )
        assert code == 0, log[-6000:]
        return [int(line) / GIB for line in Path("peaks-0.txt").read_text().split()[-2:]]

    planned = ["--dry-run", "--launcher", LAUNCHERS / config, "--processes=2", "--policy", policy]
    monkeypatch.setattr("autorule.cli.display.gibibytes", lambda size: f"{size / GIB:.2f}")
    table = autorule(*command, *planned, "--out=run").out
    estimates = [*map(float, re.search(r"^All (.*)", table, re.MULTILINE)[1].split())]
    # A tiny model's peak is that of Python and the libraries.
    measured = [
        ours - rest
        for ours, rest in zip(peaks(policy, "run"), peaks(chat_model, "tiny"), strict=True)
    ]
    print(f"\n{config} {lora}: estimated {estimates}, measured {[round(m, 2) for m in measured]}")
    assert estimates == pytest.approx(measured, rel=0.3)
