"""Start vLLM, as the judge or as the policy's rollout server, and wait for servers to be up."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import httpx

from autorule.core.config import JudgeConfig, ModelConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.hardware import Detect, Hardware
from autorule.core.logs import logger
from autorule.core.models import Pretrained, context_length
from autorule.judge.loading import GPU_JUDGE

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_PROBE = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"


@dataclass(frozen=True)
class Placement:
    host: str
    port: int
    python: str | None
    extra: Sequence[str]
    gpus: str | None = None
    tensor_parallel: int = 1
    replicas: int | None = None

    def gpu_groups(self) -> list[str | None]:
        """Each replica's CUDA_VISIBLE_DEVICES. None leaves the variable as it is."""
        size = self.tensor_parallel
        named = [gpu.strip() for gpu in (self.gpus or "").split(",") if gpu.strip()]
        replicas = self.replicas or max(1, len(named) // size)
        if not named and replicas == 1:
            return [None]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = named or (visible.split(",") if visible else [*map(str, range(replicas * size))])
        if len(set(gpus)) < replicas * size or (named and len(named) != replicas * size):
            raise UsageError(
                f"{replicas} replicas of {size} GPUs need {replicas * size}, not {','.join(gpus)}. "
                "Change --gpus, --replicas or --tensor-parallel."
            )
        return [",".join(gpus[at * size : (at + 1) * size]) for at in range(replicas)]


def serve_judge(judge: JudgeConfig, detect: Detect, placement: Placement) -> NoReturn:
    """Replicas are separate servers, since vLLM's own balancer would scatter a reply's rules."""
    groups, python = placement.gpu_groups(), _python_with_vllm(placement.python)
    on_gpu = detect().device == "cuda"
    model = Pretrained(judge.model or (GPU_JUDGE if on_gpu else CPU_MODEL), judge.revision)
    context = context_length(model.config(), model.chat_tokenizer("judge on vLLM"))
    options = {"--max-model-len": min(judge.max_tokens + 1, context)}
    environment = _environment(on_gpu)
    if judge.api_key_env:  # In the environment, since anyone can read a command line.
        environment["VLLM_API_KEY"] = judge.api_key("judge")
    ports = range(placement.port, placement.port + len(groups))
    commands = [_command(python, detect(), model, placement, port, options) for port in ports]
    urls = ",".join(f"http://{placement.host}:{port}/v1" for port in ports)
    logger.info(f"Once it is up, pass --judge-url {urls}")
    _start(commands, [_on_gpus(environment, gpus) for gpus in groups])


def serve_rollouts(named: ModelConfig, detect: Detect, placement: Placement) -> NoReturn:
    """With the routes through which TRL pushes new weights into the server."""
    (gpus,), python = placement.gpu_groups(), _python_with_vllm(placement.python)
    policy = Pretrained.named(named, "policy")
    options = {
        "--weight-transfer-config": '{"backend": "nccl"}',
        "--logprobs-mode": "processed_logprobs",
    }
    command = _command(python, detect(), policy, placement, placement.port, options)
    environment = _environment(detect().device == "cuda") | {"VLLM_SERVER_DEV_MODE": "1"}
    logger.info(
        f"Once it is up, pass --set grpo.rollout_url=http://{placement.host}:{placement.port}/v1"
    )
    _start([command], [_on_gpus(environment, gpus)])


def _command(
    python: str, hardware: Hardware, model: Pretrained, placement: Placement, port: int, more: Any
) -> list[str]:
    options = {
        "--model": model.location,
        "--revision": model.revision,
        "--host": placement.host,
        "--port": port,
        "--dtype": hardware.dtype,
        "--tensor-parallel-size": placement.tensor_parallel,
        "--generation-config": "vllm",
        **more,
    }
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--enable-prompt-tokens-details"]
    command += [f"{flag}={value}" for flag, value in options.items() if value is not None]
    return [*command, *([] if hardware.device == "cuda" else ["--enforce-eager"]), *placement.extra]


def _environment(on_gpu: bool) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if not on_gpu:
        defaults |= {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_KVCACHE_SPACE": "3",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(os.cpu_count()),
        }
        # Apart from its worker, the engine polls on a core that the worker needs. Only binding
        # threads to cores calls for that.
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return defaults | dict(os.environ)


def _on_gpus(environment: dict[str, str], gpus: str | None) -> dict[str, str]:
    return environment if gpus is None else {**environment, "CUDA_VISIBLE_DEVICES": gpus}


def _start(commands: list[list[str]], environments: list[dict[str, str]]) -> NoReturn:
    for command in commands:
        logger.info(f"Starting {shlex.join(command)}")
    if len(commands) == 1:  # In place of this process, so that signals reach it directly.
        os.execvpe(commands[0][0], commands[0], environments[0])
    servers = [subprocess.Popen(c, env=e) for c, e in zip(commands, environments, strict=True)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        for _ in servers:  # Clients fail over, so one replica's end does not stop the rest.
            logger.warning(
                f"a replica has stopped, with status {os.waitstatus_to_exitcode(os.wait()[1])}."
            )
    finally:
        for server in servers:
            server.terminate()
    sys.exit(1)


def _python_with_vllm(python: str | None) -> str:
    python = python or sys.executable
    try:
        missing = subprocess.run([python, "-c", _PROBE], check=False).returncode
    except OSError as error:
        raise UsageError(f"Cannot run {python} ({error.strerror}). Correct --python.") from None
    if missing:
        raise UsageError(
            f"vLLM is not installed for {python}. Install AutoRule's `vllm` extra, "
            "or point --python at an environment that has it."
        )
    return python


def wait_until_healthy(urls: Sequence[str], seconds: float) -> None:
    end = time.monotonic() + seconds
    for url in urls:
        while not _is_healthy(url):
            if time.monotonic() >= end:
                raise AutoRuleError(
                    f"{url} did not come up in {seconds:g} seconds. "
                    "Read that server's log, or raise --timeout."
                )
            time.sleep(1)


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url.rstrip('/').removesuffix('/v1')}/health", timeout=5).is_success
    except (httpx.UnsupportedProtocol, httpx.InvalidURL):
        raise UsageError(f"{url} is not a URL like http://127.0.0.1:8011/v1. Correct it.") from None
    except httpx.HTTPError:
        return False
