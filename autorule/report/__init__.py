"""One self-contained HTML page for one run or several. It reads files, and loads no model."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from autorule.core.files import write_atomic
from autorule.core.run import Run
from autorule.report import page
from autorule.report.verdict import verdict_on, write_model_card
from autorule.report.view import RunView

__all__ = ["write_model_card", "write_page"]

_HERE = Path(__file__).parent


def write_page(runs: Sequence[Run], output: Path | None = None, *, with_text: bool = True) -> Path:
    views = [RunView(run, with_text) for run in runs]
    for view in views:
        if sum(other.run.path.resolve().name == view.name for other in views) > 1:
            view.name = str(view.run.path)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    collections = page.collections(views) if with_text else []
    files = ["page.js", *(["marks.js", "explorer.js"] if collections else [])]
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in files)
    html = environment.get_template("page.html.jinja").render(
        views=views,
        with_text=with_text,
        verdict_on=verdict_on,
        collections=collections,
        charts=page.training_charts(views),
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        # The page's policy lets this one script run, and nothing else load.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path = output or runs[0].report
    write_atomic(path, html)
    return path
