"""FSDP2, ZeRO-3, two nodes and colocated vLLM, on CPU ranks. Run by `make test-distributed`."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import tiny
from conftest import BARE_JUDGE_FLAGS, REPOSITORY, free_port, read_rows, same_weights, sets, weights
from launches import LAUNCHERS, accelerate, assert_trained, kill_launched, launch, launched, served
from servers import Http, likes_e

pytestmark = pytest.mark.distributed

STAGES = ("sft", "rm", "grpo")
TOLERANCE = 0.01  # Of the distance that training moved the weights.
FOUR_STEPS = sets(**{f"{name}__trainer": {"max_steps": 4, "save_steps": 2} for name in STAGES})
LORA = sets(**{f"{name}__lora": {"rank": 2} for name in STAGES})
ON_CPU_VLLM = {
    "STAND_INS": "shard_on_cpu colocate_on_cpu",
    "TORCH_COMPILE_DISABLE": 1,
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": 1,
}


@pytest.fixture
def job(tiny_config, rules_file, serve):
    def run(launcher, out, *flags, judge=likes_e, succeeds=True, **variables):
        command = ["train", "--config", tiny_config, "--rules", rules_file, "--out", out]
        command += ["--judge-url", serve(judge).url, *BARE_JUDGE_FLAGS, *FOUR_STEPS, *flags]
        code, log = launch([*launcher, *command], **{"STAND_INS": "shard_on_cpu"} | variables)
        assert (code == 0) == succeeds, log[-6000:]
        return log

    return run


@pytest.fixture(scope="session")
def unsharded():
    """Finished DDP runs, by their flags."""
    return {}


def in_step(step, out, act):
    """A judge that does something else once GRPO has come that far."""
    log = Path(out, "grpo/metrics.jsonl").absolute()
    return lambda body: act() if log.read_text().count("\n") >= step - 1 else likes_e(body)


def killer(out):
    folder = os.getcwd()
    return in_step(3, out, lambda: kill_launched(folder))


def as_if_killed_in_sft_and_rm(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("grpo", "checkpoint-4", "model"))
    for stage in STAGES[:2]:
        Path(copy, stage, "stage.json").rename(Path(copy, stage, "started.json"))


def distance(first, second):
    ours, theirs = weights(first), weights(second)
    return sum(float((ours[name] - theirs[name]).square().sum()) for name in ours) ** 0.5


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("config", ["fsdp.yaml", "zero3.yaml"])
def test_sharded_training(job, config, lora, unsharded, chat_model, cross_encoder):
    job(accelerate(config), "whole", *lora)
    assert_trained("whole", chat_model, cross_encoder)

    if (key := bool(lora)) not in unsharded:
        job(accelerate("ddp.yaml"), "ddp", *lora)
        unsharded[key] = Path("ddp").absolute()
    starts = {"sft": chat_model, "rm": cross_encoder, "grpo": "whole/sft/model"}
    gaps = {
        name: distance(f"whole/{name}/model", unsharded[key] / name / "model")
        / distance(f"whole/{name}/model", start)
        for name, start in starts.items()
    }
    print(f"\n{config}, from DDP: { {name: f'{gap:.2g}' for name, gap in gaps.items()} }")

    as_if_killed_in_sft_and_rm("whole", "broken")
    log = job(accelerate(config), "broken", *lora, judge=killer("broken"), succeeds=False)
    assert log.count("Resuming from") == 2
    if not lora:  # The step that an outage spoils must leave nothing in Adam's state.
        down = in_step(4, "broken", lambda: Http(503))
        impatient = sets(grpo__outage_seconds=0, judge__retries=0)
        log = job(accelerate(config), "broken", *impatient, judge=down, succeeds=False)
        assert "Step 3 is saved" in log
    assert "Resuming from" in job(accelerate(config), "broken", *lora)
    assert [same_weights(f"broken/{n}/model", f"whole/{n}/model") for n in STAGES] == [True] * 3
    assert max(gaps.values()) < TOLERANCE


def test_colocated_rollouts(job, cross_encoder):
    # vLLM's CPU build takes no narrower heads.
    policy = tiny.save(Path("policy").absolute(), tiny.chat_tokenizer(), "llama", hidden_size=128)
    flags = sets(grpo={"rollouts": "colocate", "max_prompt_tokens": 120}, policy__model=policy)
    log = job(accelerate("fsdp.yaml"), "whole", *flags, **ON_CPU_VLLM)
    assert "vLLM reads 128 tokens" in log
    assert_trained("whole", policy, cross_encoder)
    # Had vLLM kept its first weights, its probabilities would drift from the policy's.
    drift = [
        r["sampling/sampling_logp_difference/max"] for r in read_rows("whole/grpo/metrics.jsonl")
    ]
    assert max(drift) < 1e-3

    shutil.copytree("whole", "broken", ignore=shutil.ignore_patterns("grpo"))
    launcher = accelerate("fsdp.yaml")
    job(launcher, "broken", *flags, judge=killer("broken"), succeeds=False, **ON_CPU_VLLM)
    assert "Resuming from" in job(accelerate("fsdp.yaml"), "broken", *flags, **ON_CPU_VLLM)
    assert same_weights("broken/grpo/model", "whole/grpo/model")


def test_auto_takes_vllm_where_it_fits(job, cross_encoder):
    policy = tiny.save(Path("policy").absolute(), tiny.chat_tokenizer(), "llama", hidden_size=128)
    flags = sets(grpo={"max_prompt_tokens": 120, "lora": {"rank": 2}}, policy__model=policy)
    variables = ON_CPU_VLLM | {"STAND_INS": "colocate_on_cpu with_gpu_memory"}
    log = job(accelerate("ddp.yaml"), "whole", *flags, **variables)
    assert "Rollouts: vLLM, with" in log
    assert "vLLM reads 128 tokens" in log
    assert_trained("whole", policy, cross_encoder)


def test_two_nodes_in_bf16_save_before_slurms_time_limit(
    job, tiny_config, rules_file, chat_model, cross_encoder
):
    flags = [*sets(dtype="bfloat16", grpo__rollouts="transformers"), "--judge=scripted"]
    script = ["bash", REPOSITORY / "pipelines/cluster/slurm.sbatch", "--rules", rules_file]
    script += [*FOUR_STEPS, *flags, *sets(grpo__trainer__max_steps=12)]

    def cluster():
        return {
            "CONFIG": served(tiny_config), "OUT": "run", "LAUNCHER": LAUNCHERS / "multi_node.yaml",
            "GPUS_PER_NODE": 1, "SLURM_JOB_NODELIST": ",".join(["127.0.0.1"] * 4),
            "SLURM_JOB_ID": 7, "STAND_INS": "shard_on_cpu",
            **{f"{role}_PORT": free_port() for role in ("JUDGE", "ROLLOUT", "TRAINER")},
        }  # fmt: skip

    with launched(script, **cluster()) as batch:
        while batch.poll() is None and not Path("run/grpo/checkpoints/checkpoint-2").exists():
            time.sleep(0.02)
        batch.send_signal(signal.SIGUSR1)
        assert batch.wait(300) == 143, Path("launch.log").read_text()
    assert "Stopped by run/STOP" in Path("launch.log").read_text()
    assert Path("requeued").read_text() == "7\n"

    with launched(script, **cluster()) as batch:  # Leaving it kills every process.
        while batch.poll() is None and not Path("run/grpo/checkpoints/checkpoint-8").exists():
            time.sleep(0.02)
        assert batch.poll() is None, Path("launch.log").read_text()
    assert not Path("run/grpo/stage.json").exists()

    code, log = launch(script, **cluster())
    assert code == 0, log
    assert_trained("run", chat_model, cross_encoder)
    one_node = accelerate("fsdp.yaml", precision="bf16")
    job(one_node, "one-node", *flags, *sets(grpo__trainer__max_steps=12))
    assert same_weights("run/grpo/model", "one-node/grpo/model")


def test_zero_3_in_bf16_with_a_distilled_judge_and_tensorboard(job, chat_model, cross_encoder):
    flags = sets(
        dtype="bfloat16",
        distill={"enabled": True, "base": cross_encoder, "samples": 24, "epochs": 1},
        grpo={"monitor": {"every": 2, "prompts": 3}, "trainer": {"report_to": "tensorboard"}},
    )
    job(accelerate("zero3.yaml", precision="bf16"), "run", *flags)
    assert len(read_rows("run/grpo/samples/step-4.jsonl")) == 3
    assert abs(read_rows("run/grpo/metrics.jsonl")[0]["kl"]) < 1e-7
    assert not same_weights("run/grpo/model", "run/sft/model")
    assert [file.parent for file in Path("run").rglob("events.*")] == [Path("run/grpo/tensorboard")]
