"""From the `data` settings to train, select and test splits."""

from collections import Counter

from autorule.config import DataConfig
from autorule.data import papers
from autorule.data.layouts import RowReader
from autorule.data.locating import Read, dataset_name, locate
from autorule.data.scan import Scan
from autorule.data.splits import Splits, split_by_prompt
from autorule.errors import UsageError
from autorule.files import digest


def load_splits(config: DataConfig, seed: int, *, for_training: bool = True) -> Splits:
    if (source := config.source) is None:
        raise UsageError("No data set is named. Pass --dataset, or set data.source.")
    reader = RowReader(config.map)
    dropped: Counter[str] = Counter()
    train_rows, test_rows = _train_and_test(locate(source, config, reader.rank_header), config)
    main, own_test = Scan(train_rows, reader), Scan(test_rows, reader) if test_rows else None
    if source == "ultrafeedback":
        main.convert = papers.ultrafeedback_filter(reader, config.filter_tokenizer)
    for scan in filter(None, (main, own_test)):
        scan.run(seed, config.skip_bad_rows, dropped)
        if source == "mt-bench":
            papers.cap_mt_bench(scan, seed, dropped)
    reader.finish()

    parts = split_by_prompt(main, own_test, config, dropped)
    revision = config.revision or digest([part.hash for part in parts])
    splits = Splits(dataset_name(source), revision, *parts, +dropped, +reader.layouts)
    if not (splits.train if for_training else any(parts)):
        left = "Nothing is left to train on" if for_training else "No row is usable"
        raise UsageError(f"{splits} {left}. Give more rows, under a header if it is a sheet.")
    return splits


def _train_and_test(splits: dict[str, Read], config: DataConfig) -> tuple[Read, Read | None]:
    if config.source == "mt-bench":
        votes = splits["human"]

        def half(is_test: bool) -> Read:
            return lambda: (each for each in votes() if papers.is_mt_bench_test(each[1]) == is_test)

        return half(False), half(True)
    if len(splits) == 1 and not config.split:
        return next(iter(splits.values())), None
    wanted = [config.split] if config.split else ["train_prefs", "train", "filtered"]
    train = next((name for name in wanted if name in splits), None)
    if train is None:
        raise UsageError(
            f"{config.source} has the splits {', '.join(splits)}. "
            "Choose one with --set data.split=NAME."
        )
    tests = (name for name in ("test_prefs", "test", "validation") if name in splits)
    test = next(tests, train)
    return splits[train], None if test == train else splits[test]
