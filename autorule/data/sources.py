"""From a `--dataset` value to train, select and test splits."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from autorule import resources
from autorule.config import DataConfig
from autorule.data import papers
from autorule.data.layouts import Dropped, to_example
from autorule.data.pairs import Example, PreferencePair, Splits, split_by_prompt
from autorule.data.readers import Rows, read_file, read_hub
from autorule.errors import UsageError
from autorule.files import digest

E = TypeVar("E", bound=Example)

_BUNDLED = {"helpdesk": "helpdesk.jsonl"}
_FILE_NAME = re.compile(r"\.(jsonl?|parquet|csv|tsv|txt|xlsx?|gz|zip)$", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GENERIC_STEMS = ("train", "data", "pairs")


def dataset_name(source: str) -> str:
    """A short name for the data, which names its folder under `./rules`."""
    path = Path(source)
    name = path.stem if _FILE_NAME.search(source) else path.resolve().name
    if name in _GENERIC_STEMS:
        name = path.resolve().parent.name
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "pairs"


def load_splits(config: DataConfig, seed: int) -> Splits:
    if config.source is None:
        raise UsageError("No data set is named. Pass --dataset, or set data.source.")
    dropped: Counter[str] = Counter()
    examples, own_test = _load(config.source, config, seed, dropped)
    train, select, test = split_by_prompt(examples, own_test, config, seed, dropped)
    revision = config.revision or digest([train.hash, select.hash, test.hash])
    splits = Splits(dataset_name(config.source), revision, train, select, test, dropped)
    if not train.prompts:
        raise UsageError(f"{splits} Nothing is left to train on. Give --dataset more rows.")
    return splits


def _load(
    source: str, config: DataConfig, seed: int, dropped: Counter[str]
) -> tuple[list[Any], list[Any] | None]:
    """The examples, and the data set's own test split if it has one."""
    if source == "mt-bench":
        return _load_mt_bench(config, seed, dropped)
    path = Path(source).expanduser()
    if source in _BUNDLED:
        path = resources.bundled("samples") / _BUNDLED[source]
    if path.is_file():
        return _parse(read_file(path), to_example, dropped), None
    is_hub_id = _HUB_ID.fullmatch(source) and not _FILE_NAME.search(source)
    if not (source in papers.HUB_IDS or is_hub_id or path.is_dir()):
        raise UsageError(
            f"No data file at {source}. Check the path, or give a Hub id or one of: "
            f"{', '.join([*papers.HUB_IDS, *_BUNDLED])}."
        )
    splits = read_hub(papers.HUB_IDS.get(source, source), config.subset, config.revision)
    train_rows, test_rows = _train_and_test(splits, source)
    train: list[Any] = _parse(train_rows, to_example, dropped)
    if source == "ultrafeedback":
        pairs = cast(list[PreferencePair], train)
        train = papers.filter_ultrafeedback(pairs, config.filter_tokenizer, dropped)
    return train, None if test_rows is None else _parse(test_rows, to_example, dropped)


def _load_mt_bench(
    config: DataConfig, seed: int, dropped: Counter[str]
) -> tuple[list[PreferencePair], list[PreferencePair]]:
    votes = list(read_hub(papers.HUB_IDS["mt-bench"], None, config.revision)["human"])

    def half(test: bool) -> list[PreferencePair]:
        rows = [(where, row) for where, row in votes if papers.is_mt_bench_test(row) == test]
        return papers.cap_mt_bench(_parse(rows, papers.mt_bench_pair, dropped), seed, dropped)

    return half(test=False), half(test=True)


def _train_and_test(splits: dict[str, Rows], source: str) -> tuple[Rows, Rows | None]:
    if len(splits) == 1:
        return next(iter(splits.values())), None
    train = next((name for name in ("train_prefs", "train") if name in splits), None)
    test = next((name for name in ("test_prefs", "test", "validation") if name in splits), None)
    if train is None:
        raise UsageError(
            f"{source} has no train split, only {', '.join(splits)}. "
            "Save the one that you want as JSONL or Parquet, and give --dataset that file."
        )
    return splits[train], splits[test] if test else None


def _parse(rows: Rows, convert: Callable[[Any, str], E], dropped: Counter[str]) -> list[E]:
    examples: dict[str, E] = {}
    for where, row in rows:
        try:
            example = convert(row, where)
        except Dropped as reason:
            dropped[str(reason)] += 1
            continue
        if type(example) is not type(next(iter(examples.values()), example)):
            raise UsageError(f"{where}: pairs and bare prompts are mixed. Give each its own file.")
        key = example.id if isinstance(example, PreferencePair) else digest(example)
        dropped["repeated"] += key in examples
        examples[key] = example
    return list(examples.values())
