"""The same pairs come out however they were saved, and a broken file names its fault."""

import contextlib
import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from conftest import REPOSITORY, read_rows, write_rows
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from autorule import RuleSet, UsageError
from autorule.core.config import Config, DataConfig
from autorule.data import load_splits

COLUMNS = ["prompt", "chosen", "rejected"]
AWKWARD = [
    ["NA", "null", "007"],
    ['Café, “quoted”; a | b\tc "d"', "Two\nlines for 5 €", "=1+1"],
    ["1.50", " padded ", "TRUE"],
]
TABLE = AWKWARD + [
    [row[c] for c in COLUMNS] for row in read_rows(REPOSITORY / "samples/helpdesk.jsonl")[:20]
]
ROWS = [dict(zip(COLUMNS, cells, strict=True)) for cells in TABLE]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def sheet(rows=(COLUMNS, *TABLE), separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
    book.save(file)
    return file.getvalue()


def as_parquet():
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


UNTIDY = [
    ["Export, December"],
    [],
    [" Prompt ", "CHOSEN", "Rejected"],
    *TABLE[:2],
    ["", "", ""],
    [],
    *TABLE[2:],
]
SAVED = {
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "lines.json": JSONL.encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "gaps.jsonl": JSONL.replace("\n", "\n\n").encode(),
    "pairs.jsonl.gz": gzip.compress(JSONL.encode()),
    "pairs.csv.gz": gzip.compress(sheet().encode("utf-16")),
    "no-suffix": sheet().encode(),
    "pairs.tsv": sheet(separator="\t").encode(),
    "semicolons.csv": f"sep=;\n{sheet(separator=';')}".encode(),
    "bars.csv": sheet(separator="|").encode(),
    "untidy.csv": sheet(UNTIDY).encode(),
    "pairs.xlsx": workbook([["Notes"]], UNTIDY),
    "pairs.parquet": as_parquet(),
}
for kind, text in {"jsonl": JSONL, "csv": sheet()}.items():
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"):
        SAVED[f"{encoding}.{kind}"] = text.encode(encoding)
    for name, ending in {"crlf": "\r\n", "cr": "\r"}.items():
        SAVED[f"{name}.{kind}"] = text.replace("\n", ending).encode()


@pytest.fixture
def exported(autorule):
    def run(source, *arguments):
        rows = autorule("data", "export", source, *arguments).rows
        return [[row[column][0]["content"] for column in COLUMNS] for row in rows]

    return run


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(exported, name):
    Path(name).write_bytes(SAVED[name])
    assert exported(name) == TABLE


@pytest.mark.parametrize("name", ["lines.json", "pairs.csv.gz", "pairs.parquet"])
def test_standard_input(exported, monkeypatch, name):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED[name])))
    assert exported("-") == TABLE


def test_folders_globs_and_saved_data_sets(exported):
    write_rows("parts/a.jsonl", ROWS[:5])
    Path("parts/b.csv").write_text(sheet([COLUMNS, *TABLE[5:]]))
    Path("parts/README.md").write_text("Not data.")
    Dataset.from_list(ROWS).save_to_disk("one")
    DatasetDict(train=Dataset.from_list(ROWS[:-2]), test=Dataset.from_list(ROWS[-2:])).save_to_disk(
        "two"
    )
    for source in ("parts", "parts/[ab].*", "one", "two"):
        assert exported(source) == TABLE
    assert exported("two", "--split", "test") == TABLE[-2:]


def test_messages_survive_a_trip_through_a_sheet(autorule, exported):
    rows = autorule("data", "export", write_rows("pairs.jsonl", ROWS)).rows
    for name, write in {"json.csv": json.dumps, "python.csv": repr}.items():
        Path(name).write_text(sheet([COLUMNS, *([write(row[c]) for c in COLUMNS] for row in rows)]))
        assert exported(name) == TABLE


def test_a_source_too_large_to_hold_is_read_again_for_just_the_sample(monkeypatch):
    Path("pairs.json").write_bytes(SAVED["list.json"])
    held = load_splits(DataConfig(source="pairs.json"), 0).train
    monkeypatch.setattr("autorule.data.splits._HELD_CHARACTERS", 100)
    monkeypatch.setattr("autorule.core.readers.json_rows._CHUNK", 50)
    streamed = load_splits(DataConfig(source="pairs.json"), 0).train
    assert streamed.sample(3, seed=1).pairs == held.sample(3, seed=1).pairs
    assert streamed.pairs == held.pairs

    Path("pairs.json").write_text(json.dumps(ROWS[::-1]))
    with pytest.raises(Exception, match="changed while it was read"):
        _ = streamed.sample(3, seed=2).pairs


GOOD = json.dumps(ROWS[1], ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"prompt": oops}\n', "a.jsonl, line 2 is not valid JSON"),
        ("a.jsonl", GOOD + b'{"prompt": "caf\xe9"}\n', "line 2 holds bytes that are not text"),
        ("a.jsonl", GOOD + b'{"chosen": "a", "chosen": "b"}\n', "'chosen' appears twice"),
        (
            "a.jsonl",
            GOOD + b'{"prompt": ' + b"[" * 100_000 + b"\n",
            "line 2 is not valid JSON (it is nested",
        ),
        (
            "a.jsonl",
            GOOD + b'"' + b"x" * 17_000_000 + b'"\n',
            "line 2 is over 16,000,000 characters",
        ),
        ("a.jsonl", GOOD + b'{"prompt": [{"from": "human"}]}\n', "line 2, prompt: a message needs"),
        ("a.json", b"[\n" + GOOD + b",\n7]", "a.json, line 4: expected an object"),
        (
            "a.csv",
            b'prompt,chosen,rejected\n"a\nb",c,d\ne,f,g,h\n',
            "a.csv, line 4 has 4 cells under 3",
        ),
        ("a.csv", b'prompt,chosen,rejected\na,b,c\nd,"e,f\n', "a.csv, line 3 is not a valid row"),
        ("a.csv", b"prompt,a,b,winner\np,x,y,a\nq,x,y,maybe\n", "line 3: winner is 'maybe'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_and_can_be_skipped(autorule, name, content, message):
    Path(name).write_bytes(content)
    refused = autorule("data", "export", name, expect=2)
    assert message in refused.err
    assert "--skip-bad-rows" in refused.err
    skipped = autorule("data", "export", name, "--skip-bad-rows")
    assert len(skipped.rows) == 1
    assert "1 broken" in skipped.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "No row is usable"),
        ("a.jsonl", GOOD + b'{"prompt": "a"}', "are mixed"),
        ("a.json", b"[\n" + GOOD + b',{"prompt": ', "line 3 is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "damaged gzip"),
        ("a.parquet", b"PAR1 and no more", "not valid Parquet"),
        ("a.xlsx", b"PK\x03\x04 and no more", "not an XLSX workbook"),
        ("a.csv", b"Title\nfoo;bar\n1;2\n", "found the columns foo, bar"),
        ("a.csv", b"prompt,chosen,chosen,rejected\na,b,c,d\n", "two columns are named chosen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_cause(autorule, name, content, message):
    Path(name).write_bytes(content)
    assert message in autorule("data", "inspect", name, expect=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_configs_and_rule_files_from_windows(encoding):
    Path("r.txt").write_bytes("• Café.\r\n2) Two.\r\n\r\n- Three.\r\n".encode(encoding))
    Path("c.yaml").write_bytes("intro: Café\r\nreward: {alpha: 1e-6}\r\n".encode(encoding))
    assert [rule.text for rule in RuleSet.load("r.txt").rules] == ["Café.", "Two.", "Three."]
    assert (Config.load("c.yaml").intro, Config.load("c.yaml").reward.alpha) == ("Café", 1e-6)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.yaml", LAUGHS, "aliases stand for over 10,000"),
        ("r.yaml", "rules: &a [*a]", "aliases stand for over"),
        ("r.yaml", "[" * 500, "nested over 50 deep"),
        ("r.json", '{"rules": ["a"], "rules": ["b"]}', "appears twice"),
        ("r.txt", "".join(f"Rule {n}\n" for n in range(5001)), "over 5,000 rules"),
        ("r.txt", "x" * (5 << 20), "over 4 MB"),
    ],
    ids=lambda value: value[:24],
)
def test_rule_files_past_a_limit_are_refused(autorule, name, content, message):
    Path(name).write_text(content)
    assert message in autorule("rules", "show", name, expect=2).err


def test_ordinary_yaml_aliases_work():
    Path("c.yaml").write_text("sft: &s {lora: {rank: 4}}\nrm: {<<: *s, base: b}\n")
    assert Config.load("c.yaml").rm.lora.rank == 4


KEYS = "prompt chosen rejected conversations role content from value text type turn history system "
KEYS += "winner input messages tool_calls"
TEXTS = ["", "a", "b", "user", "assistant", "\n\nHuman: a", "\n\nHuman: a\n\nAssistant: b", "1"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -3, 1.5, *TEXTS]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=6,
)
SHAPES = [
    "prompt chosen rejected system", "chosen rejected", "instruction input history chosen rejected",
    "conversation_a conversation_b winner turn", "context response1 response2 overall_preference",
    "prompt response_a response_b winner_model_a winner_model_b", "text_a text_b label", "turns",
]  # fmt: skip
FUZZED_ROWS = st.sampled_from(SHAPES).flatmap(
    lambda keys: st.fixed_dictionaries(dict.fromkeys(keys.split(), VALUES))
)
PIECES = [
    b"prompt,chosen,rejected",
    b"rules:",
    b"\xff\xfe",
    b"- ",
    b"&a",
    b"*a",
    b"!!int ",
    b"? ",
    *(bytes([b]) for b in b'\n\r,;"[]{}:a \0\xe9'),
]


@settings(max_examples=400)
@given(
    FUZZED_ROWS.map(lambda row: json.dumps(row).encode())
    | st.lists(st.sampled_from(PIECES)).map(b"".join)
)
def test_any_file_is_either_read_or_refused(tmp_path_factory, content):
    folder = tmp_path_factory.getbasetemp()
    for name in ("fuzz", "fuzz.yaml"):
        (folder / name).write_bytes(content)
    with contextlib.suppress(UsageError):
        splits = load_splits(DataConfig(source=str(folder / "fuzz")), 0)
        assert all(pair.chosen != pair.rejected for pair in splits.train.pairs)
    with contextlib.suppress(UsageError):
        assert RuleSet.load(folder / "fuzz.yaml").rules
