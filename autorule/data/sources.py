"""From a `--dataset` value to its rows, and on to train, select and test splits."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from autorule.core import resources
from autorule.core.chat import ChatEncoder
from autorule.core.config import DataConfig
from autorule.core.errors import AutoRuleError, UsageError, first_line
from autorule.core.files import digest, safe_name
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.core.readers import STDIN, SUFFIXES, HeaderTest, Rows, numbered, read_file
from autorule.core.run import Run
from autorule.data.layouts import UNPAIRED, UNPAIRED_ADVICE, RowReader
from autorule.data.pairs import Dropped, Example, PreferencePair, id_of, prompt_of
from autorule.data.splits import Scan, Splits, assign_groups, split_by_prompt

Read = Callable[[], Rows]

_BUNDLED = {"helpdesk": "helpdesk.jsonl", "word-problems": "word_problems.jsonl"}
_FILE_SUFFIX = re.compile(r"(\.((nd)?jsonl?|parquet|csv|tsv|txt|xlsx?|gz|zip))+$", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEST_FILE = re.compile(r"(^|[/_.-])(test|validation)([/_.-]|$)")
_IN_MEMORY = "dataset"
_GENERIC_NAMES = ("train", "data", "pairs")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")

HUB_IDS = {
    "ultrafeedback": "HuggingFaceH4/ultrafeedback_binarized",
    "mt-bench": "lmsys/mt_bench_human_judgments",
}

_ULTRAFEEDBACK_TOKENS = 512
_MT_BENCH_PAIRS_PER_QUESTION = 8


def load_splits(
    config: DataConfig, seed: int, *, for_training: bool = True, rows: Any = None
) -> Splits:
    """`rows` in memory stand in for `config.source`. A mapping holds them by split."""
    reader, source = RowReader(config.map), config.source
    if rows is not None:
        source, rows = _IN_MEMORY, list(rows) if isinstance(rows, Iterator) else rows
        found = _splits(rows if isinstance(rows, Mapping) else {"train": rows}, source)
    elif source is None:
        raise UsageError("No data set is named. Pass --dataset, or set data.source.")
    else:
        found = locate(source, config, reader.rank_header)
    reads = _train_and_test(found, source, config.split)
    main, own_test, dropped = _scanned(reads, reader, source, config, seed)
    if reader.settle():
        main, own_test, dropped = _scanned(reads, reader, source, config, seed)
        reader.settle()
    _warn_of_unused(reader)

    assign_groups([main, own_test] if own_test else [main], seed, config)
    parts = split_by_prompt(main, own_test, config, dropped)
    revision = config.revision or digest([part.hash for part in parts])
    splits = Splits(
        dataset_name(source), revision, *parts, +dropped, +reader.layouts, reader.unused, seed
    )
    if not (splits.train if for_training else any(parts)):
        left = "Nothing is left to train on" if for_training else "No row is usable"
        raise UsageError(f"{splits} {left}. Give more rows, under a header if it is a sheet.")
    return splits


def _scanned(
    reads: tuple[Read, Read | None], reader: RowReader, source: str, config: DataConfig, seed: int
) -> tuple[Scan, Scan | None, Counter[str]]:
    reader.layouts.clear()
    dropped: Counter[str] = Counter()
    main = Scan(reads[0], reader, reader.checklists, reader.group)
    own_test = Scan(reads[1], reader, reader.checklists, reader.group) if reads[1] else None
    if source == "ultrafeedback":
        main.convert = ultrafeedback_filter(reader, config.filter_tokenizer)
    for scan in filter(None, (main, own_test)):
        scan.run(seed, config, dropped)
        if source == "mt-bench":
            cap_mt_bench(scan, seed, dropped)
    return main, own_test, dropped


def _warn_of_unused(reader: RowReader) -> None:
    if UNPAIRED in reader.layouts:
        logger.warning(UNPAIRED_ADVICE)
    elif names := reader.unused.with_content:
        logger.warning(
            f"these columns are not used, though they look like content: {', '.join(names)}. "
            "If one is a prompt or a reply, name it with --map. If it is part of the prompt, "
            "head it `input` or `context`."
        )


def _train_and_test(
    splits: dict[str, Read], source: str, split: str | None
) -> tuple[Read, Read | None]:
    if source == "mt-bench":
        votes = splits["human"]

        def half(is_test: bool) -> Read:
            return lambda: (each for each in votes() if is_mt_bench_test(each[1]) == is_test)

        return half(False), half(True)
    if len(splits) == 1 and not split:
        return next(iter(splits.values())), None
    wanted = [split] if split else ["train_prefs", "train", "filtered"]
    train = next((name for name in wanted if name in splits), None)
    if train is None:
        raise UsageError(
            f"{source} has the splits {', '.join(splits)}. Choose one with --set data.split=NAME."
        )
    tests = (name for name in ("test_prefs", "test", "validation") if name in splits)
    test = next(tests, train)
    return splits[train], None if test == train else splits[test]


def dataset_name(source: str) -> str:
    """A short name for the data, which names its folder under `./rules`."""
    if source == STDIN:
        return "stdin"
    path = Path(source).resolve()
    name = _FILE_SUFFIX.sub("", path.name)
    return safe_name(path.parent.name if name in _GENERIC_NAMES or "*" in name else name)


def is_named_source(source: str) -> bool:
    """Such a name is never read as a path."""
    return source in (STDIN, *HUB_IDS, *_BUNDLED)


def own_data(source: str) -> str:
    """A user's own file or folder of data comes before a name that is ours. A run is not data."""
    if source not in (*HUB_IDS, *_BUNDLED) or Run(source).config.exists():
        return source
    return f"./{source}" if Path(source).is_file() or _data_files(Path(source)) else source


def locate(source: str, config: DataConfig, rank_header: HeaderTest) -> dict[str, Read]:
    read = partial(read_file, rank_header=rank_header, encoding=config.encoding)
    if source in HUB_IDS:
        return _hub(HUB_IDS[source], config)
    path = Path(source).expanduser()
    if source in _BUNDLED:
        path = resources.bundled("samples") / _BUNDLED[source]
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _saved(path)
    if path.is_dir():
        if not (files := _data_files(path)):
            raise UsageError(f"{path} holds no data. Its files must end in {', '.join(SUFFIXES)}.")
        return _files(files, path, read)
    if source == STDIN or path.exists():
        return {"train": partial(read, path)}
    matches = [Path(each) for each in sorted(glob.glob(str(path), recursive=True))]
    if files := [each for each in matches if each.is_file()]:
        return _files(files, None, read)
    if _HUB_ID.fullmatch(source) and not _FILE_SUFFIX.search(source):
        return _hub(source, config)
    raise UsageError(
        f"No data file at {source}. Check the path, or give a Hub id or one of: "
        f"{', '.join([*HUB_IDS, *_BUNDLED])}."
    )


def _data_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES and path.is_file() and path.name not in _NOT_DATA
        # Hidden files, and the lock files of an open spreadsheet.
        if not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]


def _files(
    files: Sequence[Path], root: Path | None, read: Callable[[Path], Rows]
) -> dict[str, Read]:
    groups: dict[str, list[Path]] = {}
    for file in files:
        is_test = _TEST_FILE.search(file.relative_to(root or file.parent).as_posix().lower())
        groups.setdefault("test" if is_test else "train", []).append(file)

    def read_all(paths: list[Path]) -> Rows:
        return chain.from_iterable(map(read, paths))

    return {split: partial(read_all, paths) for split, paths in groups.items()}


def _saved(folder: Path) -> dict[str, Read]:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:  # `datasets` passes on errors from every layer below it.
        raise UsageError(f"Could not load {folder}: {first_line(error)}\nSave it again.") from None
    return _splits(loaded if isinstance(loaded, dict) else {"train": loaded}, str(folder))


def _hub(name: str, config: DataConfig) -> dict[str, Read]:
    import datasets

    try:
        return _splits(datasets.load_dataset(name, config.subset, revision=config.revision), name)
    except Exception as error:
        raise AutoRuleError(
            f"Could not load the data set {name}: {first_line(error)}\n"
            "Check the name and your connection, run `hf auth login` if it is gated, "
            "or give --dataset a local file."
        ) from None


def _splits(loaded: Mapping[str, Any], name: str) -> dict[str, Read]:
    return {split: partial(numbered, rows, f"{name}, {split}") for split, rows in loaded.items()}


def ultrafeedback_filter(
    convert: Callable[[Any, str], Example], tokenizer_name: str
) -> Callable[[Any, str], Example]:
    """Short pairs without the "confidence" lines that some of its models append to replies."""
    encoder = ChatEncoder(Pretrained(tokenizer_name).tokenizer())

    def filtered(row: Any, where: str) -> Example:
        if not isinstance(pair := convert(row, where), PreferencePair):
            return pair
        if "confidence" in f"{pair.chosen_response.text} {pair.rejected_response.text}".lower():
            raise Dropped('with "confidence" in a reply')
        if any(len(encoder.tokens(text)) >= _ULTRAFEEDBACK_TOKENS for text in pair.texts):
            raise Dropped(f"with {_ULTRAFEEDBACK_TOKENS} tokens or more in a message")
        return pair

    return filtered


def is_mt_bench_test(row: dict[str, Any]) -> bool:
    """Questions run from 81, ten to a category. The last five of each are for testing."""
    return (row["question_id"] - 81) % 10 >= 5


def cap_mt_bench(scan: Scan, seed: int, dropped: Counter[str]) -> None:
    question = {id_of(each): digest(prompt_of(each)[0]) for each in scan.stream(scan.entries)}
    seen: Counter[str] = Counter()
    kept = []
    for entry in sorted(scan.entries, key=lambda entry: digest([seed, entry.id])):
        seen[question[entry.id]] += 1
        if seen[question[entry.id]] <= _MT_BENCH_PAIRS_PER_QUESTION:
            kept.append(entry)
    dropped[f"past {_MT_BENCH_PAIRS_PER_QUESTION} a question"] += len(scan.entries) - len(kept)
    scan.entries = kept
