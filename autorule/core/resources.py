"""Find the configs, prompts, rules and samples that ship with AutoRule."""

import shutil
from pathlib import Path

from autorule.core.errors import UsageError

_PACKAGE = Path(__file__).parents[1]


def bundled(folder: str) -> Path:
    """A shipped folder: inside the wheel, or in the checkout of an editable install."""
    packaged = _PACKAGE / "_bundled" / folder
    return packaged if packaged.is_dir() else _PACKAGE.parent / folder


def resolve(name: str | Path, folder: str) -> Path:
    """The user's path, then the copy under `./folder` that `init` makes, then the bundled one."""
    path = Path(name).expanduser()
    places = [path, Path(folder) / path, bundled(folder) / path]
    if path.parts[:1] == (folder,):
        places.append(bundled(folder).parent / path)
    for place in places:
        if place.is_file():
            return place
    shipped = ", ".join(sorted(file.name for file in bundled(folder).glob("*.*")))
    hint = f", or use a bundled one: {shipped}" if shipped else ""
    raise UsageError(f"No file named {name}. Check the path{hint}.")


def copy_editable(target: Path) -> tuple[list[Path], list[Path]]:
    """Copy the configs and prompts. Returns the files written, and those already there."""
    written: list[Path] = []
    kept: list[Path] = []
    for folder in ("pipelines", "prompts"):
        for source in sorted(bundled(folder).rglob("*.*")):
            copy = target / folder / source.relative_to(bundled(folder))
            if copy.exists():
                kept.append(copy)
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            written.append(copy)
    return written, kept
