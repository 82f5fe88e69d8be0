import gc
import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.constants
import pytest
import servers
import tiny
import torch
import yaml
from hypothesis import settings
from safetensors.torch import load_file

from autorule.cli import main, show_logs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
show_logs()

REPOSITORY = Path(__file__).parent.parent
SHARED_DATA = REPOSITORY.parent / "shared" / "data"

# For tests that count a judge's requests, or script its failures.
BARE_JUDGE = {"judge.startup_check": False, "judge.cache": False}
BARE_JUDGE_FLAGS = [f"--set={key}=false" for key in BARE_JUDGE]
RULES_ALONE = ["--set=sft.enabled=false", "--set=rm.enabled=false"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_json(path):
    return json.loads(Path(path).read_text())


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def conversations(row):
    """Of an exported row, without the user's own columns."""
    return {name: row[name] for name in ("prompt", "chosen", "rejected") if name in row}


def weights(folder):
    """A sharded model saves a tied head too, which must still be the embedding."""
    found = load_file(Path(folder) / "model.safetensors")
    if "lm_head.weight" in found and read_json(Path(folder) / "config.json")["tie_word_embeddings"]:
        assert torch.equal(found.pop("lm_head.weight"), found["model.embed_tokens.weight"])
    old_names = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
    return {
        re.sub(r"LayerNorm\.\w+", lambda m: old_names.get(m[0], m[0]), k): v
        for k, v in found.items()
    }


def same_weights(first, second):
    ours, theirs = weights(first), weights(second)
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def sets(**settings):
    """`sets(a__b=1)` is `--set a.b=1`."""
    return [
        f"--set={key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()
    ]


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Every stage ends with a collection, which would otherwise walk all of torch each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each test has a verdict cache of its own.
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def autorule(capsys):
    """Run a command, and insist on its exit code."""

    def run(*arguments, expect=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.code == expect, result.err
        return result

    return run


@pytest.fixture
def serve():
    started = []

    def start(script, metrics=None, **card):
        started.append(servers.Server(script, {"id": "scripted", **card}, metrics))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def serve_vllm(serve, chat_model):
    def start(metrics=None, **options):
        script = servers.vllm_judge(tiny.chat_tokenizer(), **options)
        return serve(script, metrics, owned_by="vllm", root=chat_model, max_model_len=1024)

    return start


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def chat_model(zoo):
    return tiny.save(zoo / "chat", tiny.chat_tokenizer(), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="session")
def cross_encoder(zoo):
    return tiny.save(zoo / "cross", tiny.pair_tokenizer(), "bert", classifier=True, num_labels=1)


@pytest.fixture(scope="session")
def entailment_model(zoo):
    labels = {0: "contradiction", 1: "neutral", 2: "entailment"}
    return tiny.save(zoo / "nli", tiny.pair_tokenizer(), "bert", classifier=True, id2label=labels)


@pytest.fixture
def rules_file():
    Path("rules.txt").write_text("The reply says alpha.\nThe reply says beta.\n")
    return "rules.txt"


@pytest.fixture
def tiny_config(chat_model, cross_encoder, entailment_model):
    """A whole run in seconds, on the real trainers."""
    steps = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    rollouts = {"num_generations": 2, "max_completion_length": 8, "beta": 0.01}
    values = {
        "device": "cpu",
        "dtype": "float32",
        "data": {"source": "helpdesk", "max_select": 8, "max_test": 8},
        "policy": {"model": chat_model},
        "judge": {"model": entailment_model, "startup_check": False},  # Its weights are random.
        "evaluator": {"model": cross_encoder},
        "extract": {"pairs": 12},
        "sft": {"trainer": dict(steps)},
        "rm": {"base": cross_encoder, "trainer": dict(steps)},
        "select": {"strict": False},
        "audit": {"probe_prompts": 0},
        "grpo": {"trainer": steps | rollouts},
        "eval": {"prompts": 4, "max_tokens": 8},
    }
    Path("tiny.yaml").write_text(yaml.safe_dump(values))
    return "tiny.yaml"


@pytest.fixture
def train(autorule, tiny_config, rules_file):
    def run(*arguments, out="run", expect=0):
        command = ["train", "--config", tiny_config, "--rules", rules_file, "--out", out]
        return autorule(*command, *arguments, expect=expect)

    return run


@pytest.fixture
def reward_config(serve, rules_file, cross_encoder):
    values = {
        "dtype": "float32",
        "rules": rules_file,
        "data": {"source": "helpdesk"},
        "judge": {"url": serve(servers.chat_judge).url},
        "reward_model": {"model": cross_encoder},
    }
    Path("reward.yaml").write_text(yaml.safe_dump(values))
    return str(Path("reward.yaml").absolute())


@pytest.fixture
def reward_server(autorule):
    """Starts `autorule serve reward`, and gives its URL once it is up."""
    servers = []

    def start(*arguments, **variables):
        port = free_port()
        command = [sys.executable, "-m", "autorule", "serve", "reward", f"--port={port}"]
        servers.append(subprocess.Popen([*command, *arguments], env=os.environ | variables))
        autorule("serve", "wait", f"http://127.0.0.1:{port}", "--timeout=180")
        return f"http://127.0.0.1:{port}"

    yield start
    for server in servers:
        server.kill()
        server.wait()
