"""Start vLLM, as the judge or as the policy's rollout server, and wait for servers to be up."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import httpx

from autorule.core.config import Config, JudgeConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.hardware import Hardware, require_free
from autorule.core.logs import logger
from autorule.core.models import Pretrained, Shape, context_length, gibibytes
from autorule.core.run import Run
from autorule.judge.loading import GPU_JUDGE
from autorule.llm.endpoint import is_local

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_VLLM_SHARE = 0.92  # Of a GPU, by vLLM's default.
_ROLLOUT_SHARE = 0.85  # New weights need room to arrive in.

# Prints vLLM's folder, without the time that importing it takes.
_PROBE = "import importlib.util as u; s = u.find_spec('vllm'); print(*s.submodule_search_locations)"


@dataclass(frozen=True)
class Placement:
    host: str
    port: int
    python: str | None
    extra: Sequence[str]
    gpus: str | None = None
    tensor_parallel: int = 1
    replicas: int | None = None
    gpu_bytes: float | None = None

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


class Servers(NamedTuple):
    """Checked, and ready to start."""

    commands: list[list[str]]
    environments: list[dict[str, str]]
    urls: list[str]
    least_bytes: float | None  # For each GPU, where that was asked.


def judge_servers(judge: JudgeConfig, hardware: Hardware, placement: Placement) -> Servers:
    """Replicas are separate servers, since vLLM's own balancer would scatter a reply's rules."""
    default = GPU_JUDGE if hardware.device == "cuda" else CPU_MODEL
    model = Pretrained(judge.model or default, judge.revision)
    context = context_length(model.config(), model.chat_tokenizer("judge on vLLM"))
    # In the environment, since anyone can read a command line.
    key = {"VLLM_API_KEY": judge.api_key("judge")} if judge.api_key_env else {}
    return _servers(model, min(judge.max_tokens + 1, context), hardware, placement, {}, key)


def rollout_server(config: Config, hardware: Hardware, placement: Placement) -> Servers:
    """With the routes through which TRL pushes new weights into the server."""
    from autorule.training.rollouts import rollout_length

    policy = Pretrained.named(Run(str(config.out)).starting_policy(config), "policy")
    options = {
        "--weight-transfer-config": '{"backend": "nccl"}',
        "--logprobs-mode": "processed_logprobs",
        "--gpu-memory-utilization": _ROLLOUT_SHARE,
    }
    tokens, routes = rollout_length(config.grpo, policy), {"VLLM_SERVER_DEV_MODE": "1"}
    return _servers(policy, tokens, hardware, placement, options, routes)


def _servers(
    model: Pretrained, tokens: int, hardware: Hardware, placement: Placement,
    options: dict[str, Any], variables: dict[str, str],
) -> Servers:  # fmt: skip
    groups, size, least = placement.gpu_groups(), placement.tensor_parallel, None
    if size > 1 or placement.gpu_bytes:
        shape = Shape.of(model)
        shape.require_divisible(size, "--gpus or --tensor-parallel")
        least = shape.bytes_in_vllm(tokens, hardware.dtype, size)
        # Further arguments may quantise the model, or split it another way.
        if (
            placement.gpu_bytes
            and least > _VLLM_SHARE * placement.gpu_bytes
            and not placement.extra
        ):
            raise UsageError(
                f"{model.name} needs {gibibytes(least)} of each GPU, which has "
                f"{gibibytes(placement.gpu_bytes)}. Spread it over more, or name a smaller one."
            )
    numbers = range(placement.port, placement.port + len(groups))
    for port in numbers:
        require_free(placement.host, port, "--port")
    options = {
        "--revision": model.revision,
        "--host": placement.host,
        "--dtype": hardware.dtype,
        "--tensor-parallel-size": size,
        "--generation-config": "vllm",
        "--max-model-len": tokens,
        **options,
    }
    command = [*_entry_point(placement.python, model), "--enable-prompt-tokens-details"]
    command += [f"{flag}={value}" for flag, value in options.items() if value is not None]
    command += [] if hardware.device == "cuda" else ["--enforce-eager"]
    environment = _environment(hardware.device == "cuda") | variables
    return Servers(
        [[*command, f"--port={port}", *placement.extra] for port in numbers],
        [_on_gpus(environment, gpus) for gpus in groups],
        [f"http://{placement.host}:{port}/v1" for port in numbers],
        least,
    )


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


def start(plan: Servers) -> NoReturn:
    commands, environments = plan.commands, plan.environments
    for command in commands:
        logger.info(f"Starting {shlex.join(command)}")
    if len(commands) == 1:  # In place of this process, so that signals reach it directly.
        os.execvpe(commands[0][0], commands[0], environments[0])
    servers = [subprocess.Popen(c, env=e) for c, e in zip(commands, environments, strict=True)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        _see_all_come_up(dict(zip(plan.urls, servers, strict=True)))
        for _ in servers:  # Clients fail over, so from here one replica's end spares the rest.
            logger.warning(
                f"a replica has stopped, with status {os.waitstatus_to_exitcode(os.wait()[1])}."
            )
    finally:
        for server in servers:
            server.terminate()
    sys.exit(1)


def _see_all_come_up(servers: dict[str, subprocess.Popen[bytes]]) -> None:
    """Whoever waits for a replica that has died would wait in vain."""
    starting = list(servers)
    while starting := [url for url in starting if not _is_healthy(url)]:
        for url, server in servers.items():
            if server.poll() is not None:
                raise AutoRuleError(
                    f"The replica at {url} stopped with status {server.returncode} before all "
                    "were up, so the others are stopped too. Its own log, above, says why."
                )
        time.sleep(0.5)


def _entry_point(python: str | None, model: Pretrained) -> list[str]:
    python = python or sys.executable
    try:
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True, check=False)
    except OSError as error:
        raise UsageError(f"Cannot run {python} ({error.strerror}). Correct --python.") from None
    if probe.returncode:
        raise UsageError(
            f"vLLM is not installed for {python}. Install AutoRule's `vllm` extra, "
            "or point --python at an environment that has it."
        )
    # vLLM 0.37 has only `vllm serve`, which fails in builds that go by another package name.
    if Path(probe.stdout.strip(), "entrypoints/openai/api_server.py").exists():
        return [python, "-m", "vllm.entrypoints.openai.api_server", f"--model={model.location}"]
    return [python, "-m", "vllm.entrypoints.cli.main", "serve", model.location]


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
        address = f"{url.rstrip('/').removesuffix('/v1')}/health"
        return httpx.get(address, timeout=5, trust_env=not is_local(url)).is_success
    except (httpx.UnsupportedProtocol, httpx.InvalidURL, ValueError):
        raise UsageError(f"{url} is not a URL like http://127.0.0.1:8011/v1. Correct it.") from None
    except httpx.HTTPError:
        return False
