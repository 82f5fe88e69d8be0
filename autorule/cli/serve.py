"""`autorule serve`."""

import shlex
from typing import Annotated, Any

import typer

from autorule.cli import options
from autorule.core import hardware
from autorule.core.config import Config
from autorule.core.logs import logger
from autorule.core.models import gibibytes

app = typer.Typer(name="serve", no_args_is_help=True, help="Start servers.")

VllmArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- VLLM_ARGUMENTS]", help="Passed on to vLLM.")
]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
Gpus = Annotated[str | None, options.flag("LIST", "The GPUs to use, as in 6,7.")]
Python = Annotated[str | None, options.flag("PATH", "A Python that has vLLM, if not this one.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, print the command, and stop.")]


def _start(servers: Any, flag: str, dry_run: bool) -> None:
    from autorule.integrations.vllm import start

    if not dry_run:
        logger.info(f"Once it is up, pass {flag}{','.join(servers.urls)}")
        start(servers)
    for command in servers.commands:
        print(shlex.join(command))
    if servers.least_bytes:
        print(
            f"Each GPU needs {gibibytes(servers.least_bytes)} or more. vLLM's cache takes the rest."
        )


@app.command()
@options.with_settings("judge api_key_env")
def judge(
    settings: Config,
    vllm_arguments: VllmArguments = None,
    gpus: Gpus = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Servers, on ports in a row. Default: fill --gpus.")
    ] = None,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="GPUs for each replica.")] = 1,
    host: Host = "127.0.0.1",
    port: Port = 8011,
    api_key_env: Annotated[
        str | None, options.flag("NAME", "The environment variable that holds the key to require.")
    ] = None,
    python: Python = None,
    dry_run: DryRun = False,
    gpu_memory: options.GpuMemory = None,
) -> None:
    """Serve the judge with vLLM."""

    from autorule.integrations.vllm import Placement, judge_servers

    extra = vllm_arguments or []
    on, size = hardware.planned(settings.device, settings.dtype, gpu_memory)
    placement = Placement(host, port, python, extra, gpus, tensor_parallel, replicas, size)
    _start(judge_servers(settings.judge, on, placement), "--judge-url ", dry_run)


@app.command()
@options.with_settings("policy out", default="grpo.yaml")
def rollouts(
    settings: Config,
    vllm_arguments: VllmArguments = None,
    gpus: Gpus = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    python: Python = None,
    dry_run: DryRun = False,
    gpu_memory: options.GpuMemory = None,
) -> None:
    """Serve a run's starting policy with vLLM, for grpo.rollouts=server. It spans all --gpus."""

    from autorule.integrations.vllm import Placement, rollout_server

    on, size = hardware.planned(settings.device, settings.dtype, gpu_memory)
    split = len((gpus or "").split(","))
    placement = Placement(host, port, python, vllm_arguments or [], gpus, split, gpu_bytes=size)
    _start(rollout_server(settings, on, placement), "--set grpo.rollout_url=", dry_run)


@app.command()
@options.with_settings("rules judge judge_url reward_model policy")
def reward(
    settings: Config,
    policy: Annotated[
        str | None, options.flag("MODEL", "The policy, to recognise its template's system message.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8010,
) -> None:
    """Serve the reward over HTTP. If AUTORULE_API_KEY is set, callers must send it."""

    from autorule.integrations.server import serve

    serve(settings, host, port)


@app.command()
def wait(
    urls: Annotated[list[str], typer.Argument(metavar="URL...")],
    timeout: Annotated[float, typer.Option(min=0, help="Seconds.")] = 1800,
) -> None:
    """Wait until servers are healthy."""
    from autorule.integrations.vllm import wait_until_healthy

    wait_until_healthy([url for each in urls for url in each.split(",")], timeout)
