"""Start vLLM with the settings that the judge relies on."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from autorule.config import Config
from autorule.console import say
from autorule.errors import UsageError
from autorule.judge import GPU_JUDGE
from autorule.models import Pretrained, context_length

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_PROBE = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"


def serve(
    config: Config, host: str, port: int, python: str | None, extra: Sequence[str]
) -> NoReturn:
    """Replace this process with the server, so that signals reach it directly."""
    python = python or sys.executable
    _require_vllm(python)
    judge, hardware = config.judge, config.hardware()
    on_gpu = hardware.device == "cuda"
    model = Pretrained(judge.model or (GPU_JUDGE if on_gpu else CPU_MODEL), judge.revision)
    context = context_length(model.config(), model.chat_tokenizer("judge on vLLM"))
    options = {
        "--model": model.location,
        "--revision": judge.revision,
        "--host": host,
        "--port": port,
        "--dtype": hardware.dtype,
        "--max-model-len": min(judge.max_tokens + 1, context),
        "--generation-config": "vllm",
    }
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--enable-prompt-tokens-details"]
    command += [f"{flag}={value}" for flag, value in options.items() if value is not None]
    environment = {"VLLM_NO_USAGE_STATS": "1"}
    if not on_gpu:
        command.append("--enforce-eager")
        environment |= {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_KVCACHE_SPACE": "3",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(os.cpu_count()),
        }
        if sys.platform == "linux":
            environment["GLOO_SOCKET_IFNAME"] = "lo"
    environment |= os.environ
    if judge.api_key_env:  # In the environment, since anyone can read a command line.
        environment["VLLM_API_KEY"] = judge.api_key("judge")
    say(f"Starting {shlex.join(command)}")
    say(f"Once it is up, pass --judge-url http://{host}:{port}/v1")
    os.execvpe(python, [*command, *extra], environment)


def _require_vllm(python: str) -> None:
    try:
        missing = subprocess.run([python, "-c", _PROBE], check=False).returncode
    except OSError as error:
        raise UsageError(f"Cannot run {python} ({error.strerror}). Correct --python.") from None
    if missing:
        raise UsageError(
            f"vLLM is not installed for {python}. Install AutoRule's `vllm` extra, "
            "or point --python at an environment that has it."
        )
