"""`autorule serve`."""

from typing import Annotated

import typer

from autorule.cli import options

app = typer.Typer(no_args_is_help=True, help="Start servers.")


@app.command()
def judge(
    vllm_arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- VLLM_ARGUMENTS]", help="Passed on to vLLM.")
    ] = None,
    judge: options.Judge = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="TRL's own server takes 8000.")
    ] = 8011,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python that has vLLM, if not this one.")
    ] = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Serve the judge with vLLM."""
    settings = options.settings(config, assignments, judge=judge)

    from autorule.serving.judge import serve

    serve(settings, host, port, python, vllm_arguments or [])
