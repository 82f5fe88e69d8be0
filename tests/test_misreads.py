"""Ordinary files that are easy to read wrongly. All the text here is model-written."""

import datetime as dt
import json
from pathlib import Path

import openpyxl
import pytest
from conftest import REPOSITORY, assistant, conversations, user, write_rows

from autorule import RuleSet

INPUTS = REPOSITORY / "tests/inputs"
PAIR = ("Sky?", "Blue.", "Brown.")
SIDES = "prompt,response_a,response_b"


@pytest.fixture
def pairs(autorule):
    """Each as its prompt's messages, joined by bars, and its two replies."""

    def read(source, *flags):
        if isinstance(source, list):
            source = write_rows("in.jsonl", source)
        elif isinstance(source, str):
            Path("in.csv").write_text(source, encoding="utf-8")
            source = "in.csv"
        read.result = autorule("data", "export", source, *flags)
        return [
            tuple(
                "|".join(message["content"] for message in part)
                for part in conversations(row).values()
            )
            for row in read.result.rows
        ]

    return read


@pytest.fixture
def refusal(autorule):
    def read(text, *flags, name="in.csv"):
        Path(name).write_text(text, encoding="utf-8")
        return autorule("data", "export", name, *flags, expect=2).err

    return read


@pytest.mark.parametrize(
    ("rows", "winners"),
    [
        ("P,2,3,2\nQ,Paris,Rome,Paris", ["2", "Paris"]),
        ("P,Paris,Rome,Paris \nQ,B,A,A", ["Paris", "A"]),
        ("P,Both are.,No.,Both are.\nQ,x,y,y", ["Both are.", "y"]),
        ("P,3,4,4", ["4"]),
        ("P,2,3,2\nQ,x,y,1\nR,x,y,2", ["3", "x", "y"]),
        ("P,x,y,A\nQ,x,y,N/A\nR,x,y,-\nS,x,y,skipped\nT,None,y,None", ["x", "None"]),
    ],
)
def test_a_winner_is_a_label_or_text_as_its_column_shows(pairs, rows, winners):
    assert [chosen for _, chosen, _ in pairs(f"{SIDES},winner\n{rows}\n")] == winners


def test_a_winner_that_could_be_either_is_refused_until_it_is_stated(pairs, refusal):
    sheet = f"{SIDES},winner\nP,B,A,A\n"
    assert "is the other's text" in refusal(sheet)
    assert pairs(sheet, "--map=a_wins=A,b_wins=B") == [("P", "B", "A")]


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("1,200", "950"), ("12,000", "9,500"), ("1,200,000", "999,999"), ("1 200", "950"),
        ("1,200.5", "1,200"), ("8,5", "7"), ("0,875", "0,5"), ("2", "1.250"), ("8/10", "3/10"),
        ("4/5", "7/10"), ("80%", "7/10"), ("8/10", "3"), ("80%", "0.3"), ("4 out of 5", "3 stars"),
        ("\uff18\uff0e\uff15", "7"),
    ],
)  # fmt: skip
def test_scores_as_people_write_them(pairs, high, low):
    rows = f'P,good,bad,"{high}","{low}"\nQ,bad,good,"{low}","{high}"\n'
    assert [chosen for _, chosen, _ in pairs(f"{SIDES},score_a,score_b\n{rows}")] == ["good"] * 2


@pytest.mark.parametrize("scores", ['"1,200",7', "1.200,950", "20%,0.9"])
def test_scores_with_two_readings_are_refused(refusal, scores):
    assert "either is higher" in refusal(f"{SIDES},score_a,score_b\nP,x,y,{scores}\n")


def test_a_signed_strength_needs_its_direction(pairs, refusal):
    sheet = f"{SIDES},preference_strength\nP,x,y,-2\nQ,x,y,3\nR,x,y,0\n"
    assert "a_wins=negative" in refusal(sheet)
    assert pairs(sheet, "--map=a_wins=positive") == [("P", "y", "x"), ("Q", "x", "y")]


def task(*picks, **result):
    results = [{"type": "pairwise", "value": {"selected": each}, **result} for each in picks]
    data = {"prompt": "Sky?", "answer1": "Brown.", "answer2": "Blue."}
    return {"data": data, "annotations": [{"result": [each]} for each in results]}


BOTH = {"chosen": "Blue.", "rejected": "Brown."}
SAME_PAIR = [
    {"prompt": "Sky?", "chosen": "Sky?\nBlue.", "rejected": "Sky? Brown."},
    {"prompt": "Sky?", "chosen": "Blue.<|eot_id|>", "rejected": "Brown.<|eot_id|>\n"},
    {"prompt": "<s>[INST] Sky? [/INST]", "chosen": " Blue.</s>", "rejected": " Brown."},
    {"prompt": "<bos><start_of_turn>user\nSky?<end_of_turn>\n<start_of_turn>model\n", **BOTH},
    {k: f"<|user|>\nSky?</s>\n<|assistant|>\n{text}</s>" for k, text in BOTH.items()},
    {"prompt": "Sky?"} | {k: f"\n\nHuman: Sky?\n\nAssistant: {text}" for k, text in BOTH.items()},
    {k: json.dumps([user("Sky?"), assistant(text)]) for k, text in BOTH.items()},
    {"prompt": "Sky?", "input": float("nan"), "system": float("nan"), **BOTH},
    {"prompt": "Sky?", "ranked_responses": ["Blue.", "Grey.", "Brown."]},
    {"question": "Sky?", "responses": ["Grey.", "Brown.", "Blue."], "scores": [2, 1, 3]},
    {"prompt": "Sky?", "responses": '["Brown.", "Blue."]', "ranking": "[2, 1]"},
    {
        "instruction": "Sky?",
        "completions": [{"response": t, "overall_score": n} for n, t in enumerate(PAIR[:0:-1])],
    },
    {"prompt": "Sky?", "response_1": "Brown.", "response_2": "Blue.", "preference_strength": 2},
    {"messages": [user("Sky?"), assistant("Blue.")], "rejected_response": "Brown."},
    {"query": "Sky?", "response": "Blue.", "rejected_response": "Brown."},
    task("right", "left", "right"),
    task("left", to_name="answer2,answer1"),
    {"prompt": {"0": "Sky?"}, "chosen": {"0": "Blue."}, "rejected": {"0": "Brown."}},
    {"0": {"prompt": "Sky?", **BOTH}},
    {"columns": ["prompt", *BOTH], "index": [0], "data": [PAIR]},
    {"prompt": ["Sky?"], "chosen": ["Blue."], "rejected": ["Brown."]},
]


@pytest.mark.parametrize("row", SAME_PAIR)
def test_each_of_these_is_the_same_pair(pairs, row):
    assert pairs([row]) == [PAIR]
    assert "Warning" not in pairs.result.err


def test_what_only_looks_like_one_of_those_stays_text(pairs):
    rows = [
        ("Hello", "Hello there.", "Hello."),
        ("What ends a turn?", "It is </s>", "No idea."),
        ("As JSON?", '{"from": "Ann", "value": 3}', '[{"role": "chef", "content": "x"}]'),
    ]
    assert pairs([dict(zip(["prompt", *BOTH], row, strict=True)) for row in rows]) == rows


def test_a_ranking_that_could_be_an_order_is_refused_until_it_is_stated(pairs, refusal):
    row = {"prompt": "Sky?", "answers": ["Brown.", "Blue.", "Grey."], "ranking": [2, 0, 1]}
    assert "--map ranks=ranking" in refusal(json.dumps(row), name="in.jsonl")
    assert pairs([row], "--map=ranks=ranking") == [PAIR]


def test_empty_cells_of_pandas_and_votes_that_settle_nothing_are_counted(pairs):
    nan = float("nan")
    rows = [
        {"prompt": nan, **BOTH},
        {"prompt": "P", **BOTH, "chosen": nan},
        task(),
        task("left", "right"),
    ]
    assert pairs([*rows, task("right")]) == [PAIR]
    assert (
        "1 with an empty prompt, 1 with an empty reply, 1 with no label, 1 tied" in pairs.result.err
    )


def test_map_reaches_nested_fields(pairs):
    row = {"Task": {"ask": "Sky?"}, "out": json.dumps([{"text": "Brown."}, {"text": "Blue."}])}
    flag = "--map=prompt=task.ask,chosen=out[1].text,rejected=out.0.text"
    assert pairs([row], flag) == [PAIR]
    sheet = 'a.b,out\nSky?,"[""Blue."", ""Brown.""]"\n'
    assert pairs(sheet, "--map=prompt=a.b,chosen=out.0,rejected=out.-1") == [PAIR]


def test_a_prompt_keeps_its_input_and_other_columns_are_named(pairs, autorule):
    sheet = "id,prompt,input,Passage,chosen,rejected\n7,Translate,Thanks,Long ago,Merci,Danke\n"
    assert pairs(sheet) == [("Translate\nThanks", "Merci", "Danke")]
    assert "look like content: Passage." in pairs.result.err
    assert "Columns not used: id, Passage\n" in autorule("data", "inspect", "in.csv").out


def test_unpaired_labels_are_told_what_they_are_good_for(pairs, refusal):
    assert pairs([{"prompt": "Sky?", "completion": "Blue.", "label": True}]) == [("Sky?",)]
    row = {"messages": [user("Sky?"), assistant("Blue.")], "label": True}
    for message in (pairs.result.err, refusal(json.dumps(row), name="in.jsonl")):
        assert "GRPO can train on their prompts" in message


def test_a_tsv_needs_no_quoting(pairs):
    rows = [("P", '"Emma" is a novel.', "no"), ("Q", '"Unclosed', "no"), ("R", 'A 5" nail', "no")]
    assert pairs("\n".join(map("\t".join, [("prompt", *BOTH), *rows]))) == rows


def test_a_workbooks_cells_are_read_as_they_are_shown(pairs):
    day = dt.datetime(2026, 3, 4, 15, 5)
    cells = {
        "25%": (0.25, "0%"), "$4.50": (4.5, '"$"0.00'),
        "1,234.57 €": (1234.565, "#,##0.00 [$€-407]"),
        "(3)": (-3, "0_);[Red](0)"), "007": (7, "000"), "1.20E+04": (12000, "0.00E+00"),
        "0.3": (0.1 + 0.2, "General"), "TRUE": (True, "General"), "4-Mar": (day, "d-mmm"),
        "04/03/2026 15:05": (day, "dd/mm/yyyy hh:mm"), "3:05 PM": (day.time(), "h:mm AM/PM"),
    }  # fmt: skip
    book = openpyxl.Workbook()
    book.active.append([*SIDES.split(","), "score_a", "score_b"])
    for number, (value, code) in enumerate(cells.values(), 2):
        book.active.append([f"P{number}", value, "x", 0.254, 0.251])
        for column, shown_as in zip("BDE", (code, "0%", "0%"), strict=True):
            book.active[f"{column}{number}"].number_format = shown_as
    book.save("in.xlsx")
    assert [chosen for _, chosen, _ in pairs(Path("in.xlsx"))] == [*cells]


@pytest.mark.parametrize(
    ("encoding", "text", "is_guessed"),
    [
        ("gbk", "今天天气很好", True), ("cp932", "こんにちは", True),
        ("cp1252", "It is 5 à 3 now", True), ("cp1252", "½ × ¼", True),  # noqa: RUF001
        ("cp1251", "Добрый день", True),
        ("cp1252", "Größe: 5 €", True), ("cp1250", "Żółty łoś", False), ("euc-kr", "안녕", False),
    ],
)  # fmt: skip
def test_an_encoding_is_guessed_or_stated(pairs, autorule, encoding, text, is_guessed):
    Path("in.txt").write_bytes(f"prompt,chosen,rejected\nP,{text},no\n".encode(encoding))
    flags = [] if is_guessed else ["--encoding", encoding]
    assert pairs(Path("in.txt"), *flags) == [("P", text, "no")]
    Path("rules.txt").write_bytes(text.encode(encoding))
    assert text in autorule("rules", "show", "rules.txt", "--encoding", encoding).out
    Path("r.csv").write_bytes(f"prompt,response\nP,{text}\n".encode(encoding))
    Path("c.yaml").write_text(f"rules: [{{text: Has., check: {{contains: '{text}'}}}}]", "utf-8")
    assert autorule("score", "--rules=c.yaml", "--input=r.csv", *flags).rows[0]["score"] == 1


def test_a_late_accent_decides_the_encoding_and_an_unknown_one_is_refused(pairs, refusal):
    rows = "".join(f"P{n},{'a' * 9000},b\n" for n in range(130))
    Path("late.csv").write_bytes(f"prompt,chosen,rejected\n{rows}Q,Café,b\n".encode("cp1252"))
    assert pairs(Path("late.csv"))[-1] == ("Q", "Café", "b")
    assert "unknown encoding 'klingon'" in refusal("", "--encoding=klingon")


@pytest.mark.parametrize(
    ("length", "message"), [(17_000_000, "over 16,000,000 characters"), (60_000, "16,384 columns")]
)
def test_a_sheet_on_one_line_is_refused(refusal, length, message):
    assert message in refusal("prompt,chosen,rejected," + "a," * (length // 2))


POLITE, THANKS = "The reply is polite, and brief.", "The reply thanks the user."
RULE_FILES = {
    "a.csv": f'Our rules\n\nRule;Owner\n"{POLITE}";Ann\n;\n{THANKS};Bo\n',
    "bare.csv": f'"{POLITE}"\n{THANKS}\n',
    "typed.csv": f"{POLITE}\n{THANKS}\n",
    "a.jsonl": f"{json.dumps({'text': POLITE})}\n{json.dumps(THANKS)}\n",
    "list.md": f"# Rules\n\nWe ask:\n\n- Tone\n  - [ ] {POLITE.replace(', ', ',' + chr(10))}\n"
    f"- **Thanks**: The reply *thanks* the [user](x).\n---\n```\n- code\n```\n",
    "table.md": f"| # | Rule |\n|---|---|\n| 1 | {POLITE} |\n| 2 | {THANKS} |\n",
    "prose.md": f"Rules\n=====\n{POLITE}\n{THANKS}\n",
    "a.txt": f"Help\n----\nRules:\n1. The reply is polite,\n   and brief.\n2. {THANKS}\n***\n",
    "yaml.txt": f"format: '1'\nrules:\n- text: {POLITE}\n- {THANKS}\n",
}


@pytest.mark.parametrize("name", RULE_FILES)
def test_no_header_or_markup_becomes_a_rule(name):
    Path(name).write_text(RULE_FILES[name])
    assert [rule.text for rule in RuleSet.load(name).rules] == [POLITE, THANKS]


def test_a_sheet_of_rules_holds_every_key(autorule):
    book = openpyxl.Workbook()
    book.active.append(["ID", "Text", "Weight", "Kind", "Threshold", "Pinned", "Check"])
    book.active.append([1, POLITE, -2, None, "0,7", True])
    book.active.append([2, THANKS, None, "Veto", None, None, "{contains: thank}"])
    book.save("rules.xlsx")
    assert [rule.changed("text") for rule in RuleSet.load("rules.xlsx").rules] == [
        {"id": "1", "kind": "penalty", "pinned": True, "weight": 2, "threshold": 0.7},
        {"id": "2", "kind": "veto", "check": {"contains": "thank"}},
    ]
    Path("bare.csv").write_text(f"{THANKS},2\n")
    assert "no header" in autorule("rules", "show", "bare.csv", expect=2).err


EGG = ("How long do I boil an egg?", "About seven minutes.", "An hour or so.")
BASIL = ("Where do I keep basil?", "On a sunny sill.", "In a dark drawer.")
TWO_PAIRS = (
    "conversations-as-json-strings.jsonl already-templated.jsonl nectar-ranked-answers.jsonl "
    "helpsteer2-preference.jsonl label-studio-export.json"
)
REPORTED_WINNERS = {
    "winner-is-text.csv": ["2", "Paris"],
    "thousands.csv": ["good"],
    "gbk.csv": ["你好世界"],
    "formatted-cells.xlsx": ["25%", "4-Mar", "$4.50", "TRUE"],
    "json-reply.csv": ['{"from": "a@example.com", "to": "b@example.com"}'],
    "pandas-default.json": ["a", "c"],
    "score-8-of-10.csv": ["good"] * 3,
    "quote.tsv": ['"Hamlet" is a play.'],
    "winner-na.csv": ["a", "b"],
}


def test_the_files_that_users_reported(pairs, autorule):
    for name in TWO_PAIRS.split():
        assert pairs(INPUTS / "pairs" / name) == [EGG, BASIL]
    for name, winners in REPORTED_WINNERS.items():
        assert [chosen for _, chosen, _ in pairs(INPUTS / "pairs" / name)] == winners
    briefly = [(f"Be brief.|{prompt}", *replies) for prompt, *replies in (EGG, BASIL)]
    assert pairs(INPUTS / "pairs/ms-swift-dpo.jsonl") == briefly
    assert pairs(INPUTS / "pairs/prompt-input.csv")[1][0] == "Translate to French\nThanks"
    empty = autorule("data", "export", INPUTS / "pairs/nan.jsonl", expect=2).err
    assert "1 with an empty reply, 1 with an empty prompt" in empty

    rules = {path.name: RuleSet.load(path).rules for path in (INPUTS / "rules").iterdir()}
    assert [(rule.text, rule.weight) for rule in rules["rules.csv"]] == [(POLITE, 2), (THANKS, 1)]
    rude = "The reply is polite, even when the user is rude."
    assert [rule.text for rule in rules["rules.md"]] == [rude, "The reply is brief."]
    assert [rule.check.max_words for rule in rules["rules.yaml.txt"]] == [50]
    assert [rule.text for rule in rules["format-quoted.yaml"]] == ["The reply is brief."]
