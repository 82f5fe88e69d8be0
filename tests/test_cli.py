import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from conftest import REPOSITORY, sets, write_rows
from servers import Http, between, chat_reply, last_message, reasoning_teacher
from trl import GRPOConfig, RewardConfig, SFTConfig

from autorule import RuleSet
from autorule.core import hardware
from autorule.core.config import Config
from autorule.core.run import Run
from autorule.training.arguments import trainer_arguments

PIPELINES = sorted(path.name for path in (REPOSITORY / "pipelines").glob("*.yaml"))


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    "command", [["--help"], ["train", "--help"], ["rules", "list"], ["report", "."]]
)
def test_light_commands_never_import_torch(command):
    Path("extract").mkdir()
    done = python("-X", "importtime", "-m", "autorule", *command)
    assert done.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["run", "--config", "nope.yaml"], "No file named nope.yaml"),
        (["extract", "--dataset", "data/nope.jsonl"], "No data file at data/nope.jsonl"),
        (["extract"], "Pass --dataset"),
        (["rules", "show", "nope"], "autorule rules list"),
        (["score", "--rules", "helpdesk", "--input", "nope.jsonl"], "No file named nope.jsonl"),
        (["score", "--input", "replies.jsonl"], "Pass --rules"),
        (["run", "--set", "reward.alhpa=1"], "reward: unknown key 'alhpa'. Did you mean 'alpha'?"),
        (["run", "--set", "extract.pairs=-1"], "extract.pairs"),
        (["run", "--set", "seed"], "key=value"),
        (["extract", "--teacher-url", "localhost:1"], "ending in /v1"),
        (["extract", "--teacher-url", "http://me:pw@localhost/v1"], "keep secrets out"),
    ],
)
def test_mistakes_get_a_short_message_with_the_fix(autorule, command, message):
    result = autorule(*command, expect=2)
    assert message in result.err
    assert result.out == ""


def test_a_model_that_cannot_be_downloaded_gets_a_short_message(rules_file):
    command = [
        "score",
        "--rules",
        rules_file,
        "--input",
        "replies.jsonl",
        "--judge",
        "no/such-model",
    ]
    done = python("-m", "autorule", *command, HF_HUB_OFFLINE="1")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Could not download the model no/such-model")
    assert len(done.stderr.splitlines()) == 2


def test_settings_layer_as_defaults_then_file_then_hardware_then_overrides():
    Path("c.yaml").write_text(
        "reward: {alpha: 1, beta: 1}\ngrpo: {trainer: {learning_rate: 1e-6}}\n"
        "on_cpu: {reward: {beta: 2, floor: 0.2}}\non_gpu: {seed: 9}\n"
    )
    config = Config.load("c.yaml", {"device": "cpu", "reward.floor": 0.3})
    assert (config.reward.alpha, config.reward.beta, config.reward.floor, config.seed) == (
        1,
        2,
        0.3,
        0,
    )
    assert config.grpo.trainer == {"learning_rate": 1e-6}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PIPELINES)
def test_shipped_configs_pass_trls_own_checks(name, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "detect", lambda *_: hardware.Hardware(device, "float32"))
        config = Config.load(name, {"device": "cpu"})
    assert ("Qwen" in str(config.policy.model)) == (name == "grpo.yaml" and device == "cuda")
    for stage, kind in {"sft": SFTConfig, "rm": RewardConfig, "grpo": GRPOConfig}.items():
        built = trainer_arguments(kind, config, Run("run").stage(stage))
        if config.policy.model and getattr(getattr(config, stage), "enabled", True):
            assert built.learning_rate == getattr(config, stage).trainer["learning_rate"]


@pytest.mark.parametrize("path", sorted((REPOSITORY / "pipelines/accelerate").glob("*.yaml")))
def test_launcher_configs_pass_accelerates_parser(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert (
        load_config_from_file(str(path)).num_processes
        == yaml.safe_load(path.read_text())["num_processes"]
    )


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_gets_bf16_only_with_the_instructions(monkeypatch, native, dtype):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: native)
    config = Config(device="cpu")
    assert config.hardware().dtype == dtype
    assert trainer_arguments(SFTConfig, config, Run("run").stage("sft")).bf16 is native


@pytest.mark.parametrize(("launcher", "visible"), [({}, "2"), ({"WORLD_SIZE": "2"}, "2,3")])
def test_training_without_a_launcher_keeps_to_one_gpu(autorule, monkeypatch, launcher, visible):
    for name, value in {"CUDA_VISIBLE_DEVICES": "2,3", **launcher}.items():
        monkeypatch.setenv(name, value)
    autorule("train", "--config", "nope.yaml", expect=2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_two_commands_cannot_write_one_run(autorule, serve):
    url = serve(lambda _: Http(500)).url
    with Run("run").locked():
        result = autorule(
            "extract", "--dataset=helpdesk", "--teacher-url", url, "--out=run", expect=2
        )
    assert "Another command is writing to run" in result.err


def stand_in_for_vllm(variable):
    stand_in = Path("vllm/entrypoints/openai/api_server.py")
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text(
        f"import json, os, sys; print(json.dumps([sys.argv, os.getenv({variable!r})]))"
    )


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, "0"), ({"VLLM_CPU_OMP_THREADS_BIND": "0-1"}, None)]
)
def test_vllm_on_a_cpu_gets_a_separate_worker_only_to_bind_it(chat_model, environment, expected):
    stand_in_for_vllm("VLLM_ENABLE_V1_MULTIPROCESSING")
    command = ["serve", "judge", "--judge", chat_model, *sets(device="cpu")]
    _, value = json.loads(python("-m", "autorule", *command, **environment).stdout)
    assert value == expected


def test_serve_judge_starts_vllm_on_loopback(chat_model):
    stand_in_for_vllm("VLLM_API_KEY")
    command = [
        "serve",
        "judge",
        "--judge",
        chat_model,
        *sets(judge__api_key_env="KEY"),
        "--",
        "-tp",
        "2",
    ]

    done = python("-m", "autorule", *command, KEY="secret")

    arguments, key = json.loads(done.stdout)
    assert {f"--model={chat_model}", "--host=127.0.0.1", "--port=8011"} <= set(arguments)
    assert (arguments[-2:], key) == (["-tp", "2"], "secret")
    assert "secret" not in done.stderr + "".join(arguments)


@pytest.fixture
def site(tmp_path):
    """The environment of a process that has the wheel, and not the checkout."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("site")
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_the_example_runs_on_the_wheel(site, serve, chat_model):
    def judge(body):
        reply, question = between(last_message(body), "reply").lower(), last_message(body)
        word = "thank" if "The reply thanks" in question else "sorry"
        return chat_reply("Yes" if word in reply else "No")

    rows = [
        {"prompt": f"Q{n}", "chosen": ["Thank you.", "Sorry."][n % 2], "rejected": "No."}
        for n in range(300)
    ]
    example = shutil.copy(REPOSITORY / "examples/grpo.py", ".")
    flags = ["--teacher-url", serve(reasoning_teacher).url, "--judge-url", serve(judge).url]
    flags += ["--policy", chat_model, "--steps=1"]
    done = python(example, write_rows("pairs.jsonl", rows), *flags, **site)
    assert done.returncode == 0, done.stderr
    assert "held-out pairs: 100%" in done.stdout
    assert "rewards/autorule/mean" in done.stdout
    assert len(RuleSet.load("rules.yaml").rules) == 2
    assert Path("policy/model.safetensors").exists()


def test_the_wheel_runs_outside_the_checkout(site, serve, tiny_config):
    shown = python("-m", "autorule", "rules", "show", "helpdesk", **site)
    assert "site/autorule/_bundled/rules/helpdesk" in shown.stdout
    assert "grpo.yaml" in python("-m", "autorule", "init", "copy", **site).stdout
    teacher = sets(teacher__url=serve(reasoning_teacher).url)
    done = python("-m", "autorule", "run", "--config", tiny_config, *teacher, **site)
    assert done.returncode == 0, done.stderr
    assert "The trained policy is in" in done.stdout
    done = python("-m", "autorule", "explain", "helpdesk", "--set=select.judged_words=0", **site)
    assert "AUC on" in done.stdout, done.stderr


def test_the_gpu_check_runs_at_tiny_size():
    done = python(REPOSITORY / "experiments/gpu_check/run.py", "--tiny", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["stages"].keys() == {"sft", "rm", "grpo"}
    assert [len(report[name]["sampling"]) for name in ("step", "stock_step")] == [3, 2]
