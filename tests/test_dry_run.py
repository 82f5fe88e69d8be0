"""What is refused before any weights load, and so before a GPU is paid for."""

import json
import re
import socket
from collections import namedtuple
from pathlib import Path

import pytest
import tiny
import yaml
from conftest import RULES_ALONE, free_port, read_json, read_rows, sets
from launches import LAUNCHERS
from servers import Http, likes_e
from transformers import LlamaConfig

COLOCATED = {"rollouts": "colocate"}


@pytest.fixture
def dry_run(train, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    return lambda *flags, expect=2: train("--dry-run", *flags, expect=expect)


@pytest.fixture
def install(monkeypatch):
    """A package with a version and requirements, and nothing in it."""

    def make(name, version, *requires):
        Path(f"site/{name}").mkdir(parents=True)
        Path(f"site/{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        Path(f"site/{name}-{version}.dist-info/METADATA").write_text("\n".join(lines))
        monkeypatch.syspath_prepend("site")

    return make


@pytest.fixture
def llama_8b():
    """Llama 3 8B's sizes, with no weights."""
    LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192,
    ).save_pretrained("llama")  # fmt: skip
    tiny.chat_tokenizer().save_pretrained("llama")
    return "./llama"


def launcher(name, **changes):
    values = yaml.safe_load((LAUNCHERS / f"{name}.yaml").read_text())
    section = values.get("fsdp_config") or values.get("deepspeed_config") or values
    section |= changes
    Path("launcher.yaml").write_text(yaml.safe_dump({"main_process_port": free_port(), **values}))
    return "--launcher=launcher.yaml"


def test_a_dry_run_loads_no_weights_and_predicts_the_real_run(train, serve, monkeypatch):
    epochs = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 12}
    flags = sets(
        data__test_share=0.45, data__select_share=0.45, data__max_test=500, data__max_select=500,
        sft={"trainer": epochs, "batch_size": 16}, rm__trainer=epochs,
        grpo={"trainer": epochs | {"steps_per_generation": 2}, "max_prompt_tokens": 27},
    )  # fmt: skip
    flags += ["--judge-url", serve(likes_e).url]
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", None)
        plan = train(*flags, "--dry-run").out
    assert not Path("run").exists()

    train(*flags)
    rows = {name: numbers for name, *numbers in map(str.split, plan.splitlines()[2:5])}
    for stage, (steps, *_) in rows.items():
        assert int(steps) == len(read_rows(f"run/{stage}/metrics.jsonl"))
    counts = read_json("run/grpo/stage.json")["counts"]
    assert rows["grpo"][1:3] == [str(counts["prompts"]), str(counts["dropped"])]
    assert f"GRPO judges {counts['responses']} replies" in plan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*sets(sft__batch_size=16), "--processes=3"], "not divisible among 3 processes. Try 18"),
        ([*sets(grpo__trainer__num_generations=8), "--processes=3"], "divisible"),
        (sets(sft={"batch_size": 8, "trainer": {"gradient_accumulation_steps": 2}}), "only one"),
        (["--rules=nope.yaml"], "No rule file"),
    ],
)
def test_a_dry_run_finds_mistakes(train, arguments, message):
    assert message in train("--dry-run", *arguments, expect=2).err


def test_a_dry_run_checks_the_judge(train, serve, cross_encoder):
    checked = "--set=judge.startup_check=true"
    assert "no entailment label" in train("--dry-run", "--judge", cross_encoder, expect=2).err
    assert (
        "gave no verdict"
        in train("--dry-run", "--judge-url", serve(lambda _: Http(400)).url, checked, expect=1).err
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grpo__rollouts": "server"}, "needs vLLM in the trainer's own environment"),
        ({"sft__trainer__report_to": "swanlab"}, "names swanlab, which is not installed"),
        ({"rm__trainer__report_to": ["tensorbored"]}, "tensorbored is not supported"),
        ({"grpo": COLOCATED, "grpo__trainer__vllm_tensor_parallel_size": 4}, "that fit are 1, 2"),
        ({"grpo": COLOCATED, "grpo__trainer__vllm_tensor_parallel_size": 2}, "the 3 processes"),
    ],
)
def test_missing_packages_and_odd_splits(dry_run, settings, message):
    assert message in dry_run("--processes=3", *sets(**settings)).err


def test_versions(dry_run, install):
    install("vllm", "0.37.0", "fastapi<0.1", "absent>1")
    said = dry_run(*sets(grpo=COLOCATED)).err
    assert "autorule needs vllm<0.36,>=0.32, and 0.37.0 is installed" in said
    assert "vllm needs fastapi<0.1" in said
    assert "absent" not in said


def test_the_launchers_config(dry_run):
    assert "fit 4 processes under FSDP" in dry_run(launcher("fsdp"), expect=0).out
    assert "needs deepspeed" in dry_run(launcher("zero3")).err
    assert "would not be saved" in dry_run(launcher("zero3", zero3_save_16bit_model=False)).err
    wrapping = launcher("fsdp", fsdp_transformer_layer_cls_to_wrap="LlamaDecoderLayer")
    assert re.search(r"rm trains .*, which has no LlamaDecoderLayer", dry_run(wrapping).err)
    assert "not a config for accelerate" in dry_run("--launcher=tiny.yaml").err


def test_ports_and_lengths(dry_run, install, serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--main-process-port={taken.getsockname()[1]}"
        assert "Address already in use" in dry_run(launcher("ddp"), port).err

    install("vllm", "0.32.0")
    url = serve(likes_e).url
    server = sets(grpo={"rollouts": "server", "rollout_url": url})
    assert "and the rollout server are both at" in dry_run(*server, "--judge-url", url).err
    short = sets(grpo={"rollouts": "server", "rollout_url": serve(None, max_model_len=20).url})
    assert "but the rollout server reads 20" in dry_run(*short).err
    long = sets(grpo=COLOCATED, grpo__trainer__max_completion_length=1020)
    assert "reads 1,024. Lower" in dry_run(*long).err


def test_memory_and_disk(dry_run, llama_8b, install, monkeypatch):
    usage = namedtuple("usage", "free")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(100 * 2**30))
    flags = [f"--policy={llama_8b}", "--gpu-memory=80", "--set=dtype=auto", *RULES_ALONE]
    result = dry_run(*flags, launcher("ddp"))
    # 8.03 billion parameters, at 4 bytes each.
    assert re.search(r"Reference +29.9 GiB", result.out)
    remedies = dict(map(reversed, re.findall(r"  ([\d.]+) GiB (with .*)", result.err)))
    assert float(remedies["with pipelines/accelerate/zero3.yaml"]) < 80
    assert float(remedies["with grpo.lora={rank: 16}"]) < 30
    assert "119.7 GiB, and run has 100.0 GiB free" in result.err

    lora = sets(grpo__lora={"rank": 16})
    dry_run(*flags, *lora, expect=0)
    install("vllm", "0.32.0")
    colocated = sets(grpo=COLOCATED, grpo__trainer__vllm_gpu_memory_utilization=0.1)
    said = dry_run(*flags, *lora, *colocated).err
    assert "vLLM needs 15.0 GiB of each GPU, and is given 8.0 GiB" in said


def test_the_papers_recipe_fits_the_node_that_it_is_for(
    autorule, llama_8b, rules_file, serve, install, monkeypatch
):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("usage", "free")(2**41))
    rows = (
        {"prompt": f"{n} " + "help " * 900, "chosen": "yes " * 2000, "rejected": "No."}
        for n in range(4)
    )
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["train", "--config=paper.yaml", "--dataset=pairs.jsonl", "--rules", rules_file]
    command += [f"--policy={llama_8b}", "--judge-url", serve(likes_e).url, "--judge=scripted"]
    command += ["--dry-run", "--gpu-memory=80", launcher("fsdp")]
    command += sets(
        grpo={"rollouts": "server", "rollout_url": serve(None).url, "monitor": {"every": None}},
        data={"select_share": 0, "test_share": 0},
    )
    monkeypatch.setattr(
        "autorule.training.grpo.Grpo._fitting", lambda _, prompts, __: [prompts[0]] * 1024
    )
    install("vllm", "0.32.0")
    assert "The settings fit" in autorule(*command).out
    said = autorule(*command, *sets(reward_model__offload=False), expect=2).err
    assert "GiB with reward_model.offload=true" in said


def test_a_servers_own_dry_run(autorule, llama_8b):
    Path("vllm").mkdir()  # Like vLLM 0.37, it has no api_server.
    command = ["serve", "rollouts", f"--policy={llama_8b}", "--dry-run", f"--port={free_port()}"]
    planned = autorule(*command, "--gpus=0,1", "--gpu-memory=80").out
    assert re.search(r"-m vllm.entrypoints.cli.main serve \S+llama .*--max-model-len=2048", planned)
    assert "Each GPU needs 7.6 GiB or more" in planned
    assert "32 attention heads" in autorule(*command, "--gpus=0,1,2", expect=2).err
    assert "which has 12.0 GiB" in autorule(*command, "--gpu-memory=12", expect=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in autorule(*command, f"--port={taken.getsockname()[1]}", expect=2).err


def test_the_stages_of_a_launch_share_its_longest_timeout(train, monkeypatch):
    timeouts = []

    def stop(args, **_):
        timeouts.append(args.ddp_timeout)
        raise SystemExit(3)

    monkeypatch.setattr("autorule.training.sft.SFTTrainer", stop)
    train(*sets(grpo__trainer__ddp_timeout=9000, rm__trainer__ddp_timeout=60), expect=3)
    train(*sets(judge__deadline=1000), expect=3)
    assert timeouts == [9000, 5800]
