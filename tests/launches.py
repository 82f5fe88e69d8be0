"""Start real ranks on loopback, through the shipped configs and scripts."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from conftest import REPOSITORY, free_port, read_json, read_rows, same_weights

TESTS = REPOSITORY / "tests"
LAUNCHERS = REPOSITORY / "pipelines/accelerate"


@contextmanager
def launched(command, **variables):
    """Leaves no process behind."""
    environment = os.environ | {
        "PATH": f"{TESTS / 'stand_ins'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{TESTS / 'stand_ins'}:{TESTS}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "VLLM_PYTHON": "python-with-vllm",
        "STAND_INS": "record_weights",
        "LAUNCHED_IN": os.getcwd(),
        **{name: str(value) for name, value in variables.items()},
    }
    with Path("launch.log").open("w") as log:
        try:
            yield subprocess.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)
        finally:
            kill_launched(os.getcwd())


def kill_launched(folder):
    """Ranks have sessions of their own, so they are known by a variable that they inherit."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("LAUNCHED_IN") == folder:
                process.kill()


def launch(command, **variables):
    with launched(command, **variables) as process:
        return process.wait(900), Path("launch.log").read_text()


def accelerate(config, *flags, precision="no"):
    return [
        *("accelerate", "launch", "--config_file", LAUNCHERS / config, "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"),
        *(f"--mixed_precision={precision}", *flags, "-m", "autorule"),
    ]


def free_ports(count):
    """The first of some free ports in a row."""
    while True:
        port, used = free_port(), {each.laddr.port for each in psutil.net_connections()}
        if not used & set(range(port, port + count)):
            return port


def served(config):
    """The tiny config, with a chat model for `serve judge` to name."""
    values = yaml.safe_load(Path(config).read_text())
    values["judge"] = values["policy"] | {"startup_check": False}
    Path(config).write_text(yaml.safe_dump(values))
    return config


def assert_trained(run, policy, base):
    """On two ranks: KL starts at 0, and every stage changes its weights."""
    assert read_json(f"{run}/grpo/stage.json")["processes"] == 2
    first, *_, last = (row["kl"] for row in read_rows(f"{run}/grpo/metrics.jsonl"))
    assert abs(first) < 1e-7 < last
    for stage, start in {"sft": policy, "rm": base, "grpo": f"{run}/sft/model"}.items():
        assert not same_weights(f"{run}/{stage}/model", start)
