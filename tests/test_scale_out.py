"""Real ranks on loopback, the cluster scripts, and what is checked before a job is queued."""

import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from conftest import (
    BARE_JUDGE_FLAGS,
    REPOSITORY,
    RULES_ALONE,
    free_port,
    read_json,
    read_rows,
    sets,
)
from launches import LAUNCHERS, accelerate, assert_trained, free_ports, launch, served
from servers import Http, drop, likes_e, trickle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

DDP = str(LAUNCHERS / "ddp.yaml")


def assert_two_ranks_agree():
    first, second = (torch.load(f"rank-{rank}.pt") for rank in (0, 1))
    assert first["world"] == second["world"] == 2
    assert torch.equal(first["weights"], second["weights"])
    return first["weights"]


def test_the_node_script_trains_two_processes(tiny_config, rules_file, cross_encoder):
    judge, rollouts = free_ports(2), free_port()
    script = ["bash", REPOSITORY / "pipelines/cluster/node.sh", "--rules", rules_file]
    settings = sets(
        grpo__rollouts="transformers",
        grpo__max_prompt_tokens=100,
        sft__lora={"rank": 2},
        grpo__lora={"rank": 2},
        reward={"relative_length": 1, "credit_truncated": False},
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
    assert "has no effect" not in log
    record = read_json("run/grpo/stage.json")
    assert (record["processes"], record["counts"]["responses"]) == (2, 16)
    assert len(read_rows("run/grpo/samples/step-2.jsonl")) == 3
    assert 0 <= read_rows("run/grpo/metrics.jsonl")[0]["judge/agreement"] <= 1
    started = [read_json(f"vllm-{port}.json") for port in (judge, judge + 1, rollouts)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in started] == ["6", "7", "4,5"]
    model = f"--model={Path('run/sft/model').absolute()}"
    assert {model, "--tensor-parallel-size=2", "--max-model-len=108"} <= set(
        started[2]["arguments"]
    )


@pytest.mark.distributed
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


@pytest.mark.parametrize("sick_ranks", ["1", pytest.param("0 1", marks=pytest.mark.distributed)])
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


def test_fsdp_trains_every_stage_with_accelerates_own_defaults(
    tiny_config, rules_file, serve, chat_model, cross_encoder
):
    """Only the first rank reads weights, checkpoints are sharded, and the stages differ in kind."""
    defaults = [
        "--fsdp_cpu_ram_efficient_loading=true",
        "--fsdp_state_dict_type=SHARDED_STATE_DICT",
    ]
    command = ["train", "--config", tiny_config, "--rules", rules_file, "--out=run"]
    command += ["--judge-url", serve(likes_e).url]
    code, log = launch([*accelerate("fsdp.yaml", *defaults), *command], STAND_INS="shard_on_cpu")
    assert code == 0, log
    assert_trained("run", chat_model, cross_encoder)


def test_a_script_ends_when_a_replica_dies_while_starting(tiny_config):
    judge = free_ports(2)
    script = ["bash", REPOSITORY / "pipelines/cluster/node.sh"]
    code, log = launch(script, CONFIG=served(tiny_config), JUDGE_PORT=judge, DYING_PORT=judge + 1)
    assert code == 1
    assert f"The replica at http://127.0.0.1:{judge + 1}/v1 stopped with status 3" in log


def test_rollouts_through_vllm_are_a_config_choice(train, serve, monkeypatch):
    built, url = [], serve(likes_e).url

    def stop(args, **_):
        built.append(args)
        raise SystemExit(3)

    monkeypatch.setattr("autorule.training.rollouts.find_spec", bool)
    monkeypatch.setattr("autorule.training.grpo.GRPOTrainer", stop)
    for mode in ("transformers", "colocate", "server"):
        flags = sets(grpo={"rollouts": mode, "rollout_url": url, "max_prompt_tokens": 100})
        train(*RULES_ALONE, *flags, out=mode, expect=3)
    assert [args.use_vllm for args in built] == [False, True, True]
    assert [args.vllm_mode for args in built[1:]] == ["colocate", "server"]
    assert [args.vllm_server_base_url for args in built] == [None, None, url.removesuffix("/v1")]
    assert built[1].vllm_max_model_length == 108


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
