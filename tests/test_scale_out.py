"""Real ranks on loopback, the cluster scripts, and what is checked before a job is queued."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from conftest import (
    BARE_JUDGE_FLAGS,
    REPOSITORY,
    RULES_ALONE,
    free_port,
    read_json,
    read_rows,
    sets,
)
from servers import Http, drop, likes_e, trickle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

TESTS = REPOSITORY / "tests"
DDP = str(REPOSITORY / "pipelines/accelerate/ddp.yaml")


def launch(command, **variables):
    """Runs to the end, and leaves no process behind."""
    environment = os.environ | {
        "PATH": f"{TESTS / 'stand_ins'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{TESTS / 'stand_ins'}:{TESTS}",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_PYTHON": "python-with-vllm",
        **{name: str(value) for name, value in variables.items()},
    }
    with Path("launch.log").open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return process.wait(600), Path("launch.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


def assert_two_ranks_agree():
    first, second = (torch.load(f"rank-{rank}.pt") for rank in (0, 1))
    assert first["world"] == second["world"] == 2
    assert torch.equal(first["weights"], second["weights"])
    return first["weights"]


def free_ports(count):
    """The first of some free ports in a row."""
    while True:
        port, used = free_port(), {each.laddr.port for each in psutil.net_connections()}
        if not used & set(range(port, port + count)):
            return port


def test_the_node_script_trains_two_processes(tiny_config, rules_file, cross_encoder):
    judge, rollouts = free_ports(2), free_port()
    script = ["bash", REPOSITORY / "pipelines/cluster/node.sh", "--rules", rules_file]
    settings = sets(
        grpo__rollouts="transformers",
        sft__lora={"rank": 2},
        grpo__monitor={"every": 2, "prompts": 3},
        distill={"enabled": True, "base": cross_encoder, "samples": 24, "epochs": 0},
    )
    code, log = launch(
        [*script, "--judge=scripted", *settings], CONFIG=served(tiny_config), OUT="run",
        LAUNCHER=DDP, TRAINER_GPUS="0,1",
        JUDGE_PORT=judge, ROLLOUT_PORT=rollouts, TRAINER_PORT=free_port(),
    )  # fmt: skip

    assert code == 0, log
    assert_two_ranks_agree()
    assert log.count("run/grpo/model") == 1
    record = read_json("run/grpo/stage.json")
    assert (record["processes"], record["counts"]["responses"]) == (2, 16)
    assert len(read_rows("run/grpo/samples/step-2.jsonl")) == 3
    assert 0 <= read_rows("run/grpo/metrics.jsonl")[0]["judge/agreement"] <= 1
    started = [read_json(f"vllm-{port}.json") for port in (judge, judge + 1, rollouts)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in started] == ["6", "7", "4,5"]
    model = f"--model={Path('run/sft/model').absolute()}"
    assert {model, "--tensor-parallel-size=2"} <= set(started[2]["arguments"])


def served(config):
    """The tiny config, with a chat model for `serve judge` to name."""
    values = yaml.safe_load(Path(config).read_text())
    values["judge"] = values["policy"]
    Path(config).write_text(yaml.safe_dump(values))
    return config


def test_the_slurm_script_trains_on_two_nodes(tiny_config, rules_file):
    judge = free_port()
    script = ["bash", REPOSITORY / "pipelines/cluster/slurm.sbatch", "--rules", rules_file]
    settings = [
        *sets(grpo__rollouts="transformers", rm__enabled=False, grpo__batch_size=8),
        "--judge=scripted",
    ]
    code, log = launch(
        [*script, *settings], CONFIG=served(tiny_config), OUT="run", LAUNCHER=DDP, GPUS_PER_NODE=1,
        SLURM_JOB_NODELIST=",".join(["127.0.0.1"] * 4),
        JUDGE_PORT=judge, ROLLOUT_PORT=free_port(), TRAINER_PORT=free_port(),
    )  # fmt: skip

    assert code == 0, log
    assert_two_ranks_agree()
    steps = Path("srun.log").read_text()
    assert steps.count("--num_machines 2 --num_processes 2 --machine_rank 1") == 2
    key = read_json(f"vllm-{judge}.json")["VLLM_API_KEY"]
    assert len(key) == 32
    assert key not in steps + log + Path("run/config.yaml").read_text()


@pytest.mark.parametrize("sick_ranks", ["1", "0 1"])
def test_faults_on_some_ranks_stop_all_together(tiny_config, rules_file, serve, sick_ranks):
    """Each rank has its own judge. A sick one has every passing fault, and then goes down."""
    log = Path("run/grpo/metrics.jsonl").absolute()

    def sick():
        faults, calls = [trickle, Http(429), Http(500), drop, Http(200, b"garbage")], count()

        def script(body):
            if log.read_text().count("\n") >= 3:
                return Http(503) if not faults else Http(401)
            return faults.pop() if next(calls) % 3 == 0 and faults else likes_e(body)

        return script

    urls = {f"URL{rank}": serve(sick() if rank in sick_ranks else likes_e).url for rank in "01"}
    start = "import os, sys; from autorule.cli import main; "
    start += "main([*sys.argv[1:], '--judge-url', os.environ['URL' + os.environ['RANK']]])"
    Path("start.py").write_text(start)
    launcher = [
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
    ]
    command = ["train", "--config", tiny_config, "--rules", rules_file, "--out=run", *RULES_ALONE]
    settings = sets(
        grpo__trainer__max_steps=9, grpo__outage_seconds=1, judge__timeout=2, judge__retries=2
    )
    code, output = launch(
        [
            *launcher,
            f"--main_process_port={free_port()}",
            "start.py",
            *command,
            *settings,
            *BARE_JUDGE_FLAGS,
        ],
        **urls,
    )

    assert code == 1
    assert f"Scoring is down on {len(sick_ranks.split())} of 2 ranks" in output
    assert "Step 3 is saved" in output
    assert [row["reward/unscored"] for row in read_rows(log)] == [0, 0, 0]
    assert Path("run/grpo/checkpoints/checkpoint-3/rng_state_1.pth").exists()
    assert_two_ranks_agree()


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
    assert "no entailment label" in train("--dry-run", "--judge", cross_encoder, expect=2).err
    assert (
        "gave no verdict"
        in train("--dry-run", "--judge-url", serve(lambda _: Http(400)).url, expect=1).err
    )


def test_rollouts_through_vllm_are_a_config_choice(train, monkeypatch):
    assert "needs vLLM" in train(*sets(grpo__rollouts="colocate"), expect=2).err

    built = []

    def stop(args, **_):
        built.append(args)
        raise SystemExit(3)

    monkeypatch.setattr("autorule.training.grpo.find_spec", bool)
    monkeypatch.setattr("autorule.training.grpo.GRPOTrainer", stop)
    for mode in ("transformers", "colocate", "server"):
        flags = sets(grpo__rollouts=mode, grpo__rollout_url="http://127.0.0.1:1/v1")
        train(*RULES_ALONE, *flags, out=mode, expect=3)
    assert [args.use_vllm for args in built] == [False, True, True]
    assert [args.vllm_mode for args in built[1:]] == ["colocate", "server"]
    assert [args.vllm_server_base_url for args in built] == [None, None, "http://127.0.0.1:1"]


def test_prefetch_downloads_what_a_gpu_node_will_need(autorule, monkeypatch):
    asked = []

    def download(name, **options):
        asked.append(name)
        Path("cache").mkdir(exist_ok=True)
        Path("cache/model.safetensors").touch()
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("autorule.core.models._hub_commit", lambda *_: "commit")
    autorule("prefetch", "--dataset=helpdesk", "--for-gpu")
    assert asked == [
        "Qwen/Qwen3-4B-Instruct-2507",
        "Qwen/Qwen3-8B",
        "Skywork/Skywork-Reward-V2-Qwen3-1.7B",
    ]


def test_waiting_for_a_server(autorule, serve):
    autorule("serve", "wait", serve(likes_e).url)
    result = autorule(
        "serve", "wait", f"http://127.0.0.1:{free_port()}/v1", "--timeout=0", expect=1
    )
    assert "did not come up" in result.err
