import io
import json
import shutil
from decimal import Decimal, localcontext
from pathlib import Path

import pytest
from conftest import REPOSITORY, read_json, sets
from hypothesis import given
from hypothesis import strategies as st

from autorule.arithmetic import training
from autorule.arithmetic.gate import OpenGate, Refusal, VeriGate, Window
from autorule.arithmetic.model import new_network
from autorule.arithmetic.settings import Settings
from autorule.arithmetic.solver import Solver, parse

# Made by `arithmetic train` with the settings in its arithmetic.json. Never made again.
STORED = REPOSITORY / "tests/fixtures/arithmetic-1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def solve():
    solver = Solver(VeriGate(training.open_trained(STORED).model.ask))
    return lambda text: solver.solve(parse(text))


@pytest.fixture
def solve_lines(autorule, monkeypatch):
    def run(lines, model=STORED, expect=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        return autorule("arithmetic", "solve", "--model", model, "-", expect=expect)

    return run


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("-5+3", "-2"),
        ("2 + 3 * (4 - 10)", "-16"),
        ("1 - 2 - 3", "-4"),
        ("007.50", "7.5"),
        (".5 * .02", "0.01"),
        ("-3 * 0", "0"),
        ("--4 - -4", "8"),
        ("9" * 1000 + "+1", "1" + "0" * 1000),
        ("1" + "0" * 1000 + "-1", "9" * 1000),
        ("123456789012 - 123456789013", "-1"),
        ("[1, 2, 3] \u00d7 [4, 2+3, -0.5]", "(-16, 12.5, -3)"),
    ],
    ids=lambda text: text[:20],
)
def test_solve_prints_the_answer(autorule, expression, answer):
    assert autorule("arithmetic", "solve", expression, "--model", STORED).out == f"{answer}\n"


NUMBERS = st.builds(lambda n, places: Decimal(f"{n}e-{places}"), st.integers(), st.integers(0, 6))


@given(NUMBERS, NUMBERS, NUMBERS)
def test_any_expression_is_exact(solve, a, b, c):
    with localcontext(prec=500):
        assert Decimal(solve(f"({a:f} - {b:f}) * {c:f} + {a:f}")) == (a - b) * c + a


@given(st.lists(st.integers(-(10**6), 10**6), min_size=6, max_size=6))
def test_any_cross_product_is_exact(solve, components):
    a, b, c, d, e, f = components
    assert solve(f"{a, b, c} x {d, e, f}") == str((b * f - c * e, c * d - a * f, a * e - b * d))


def test_the_trace_shows_each_rule(autorule):
    result = autorule("arithmetic", "solve", "78+263", "--trace", "--model", STORED)
    assert result.out == "341\n"
    assert "add    8 3 -> 11 | 7 6 -> 13 | 0 2 -> 02" in result.err
    assert "carry  3 -> 04 | 2 -> 03" in result.err


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1/2", "Did not expect '/'"),
        ("1,000+1", "Did not expect ','"),
        ("2**3", "Did not expect '*'"),
        ("(1,2) x (3,4)", "Did not expect ')'"),
        ("٣+1", "Did not expect"),
        ("(1+", "ends too soon"),
        ("", "ends too soon"),
        ("1" * 5001, "over 5,000 digits"),
        ("(" * 5000, "over 200"),
    ],
    ids=range(9),
)
def test_anything_else_is_refused_before_any_training(autorule, expression, message):
    assert message in autorule("arithmetic", "solve", expression, expect=2).err
    assert not training.default_folder().exists()


def test_stdin_gets_a_line_for_each_line(solve_lines):
    result = solve_lines(["1+1", "", "1/2", "2*" + "3" * 201, "(" * 99 + "6" + ")" * 99], expect=2)
    assert result.out.splitlines() == ["2", "", "refused", "refused", "6"]
    assert "Line 4: A factor has over 200 digits" in result.err


def test_no_record_is_a_worked_problem():
    rules = training.rulebook()
    assert len(training.records(rules)) <= 25_000
    assert max(sum(map(str.isdigit, window.symbols)) for window in rules) == 2
    assert not any(word.isdigit() and len(word) > 1 for w in rules for word in w.symbols.split())


def test_untrained_weights_get_nothing_right(autorule, solve_lines):
    assert "rule records wrong" in autorule("arithmetic", "train", "--out=raw", "--set=steps=0").err
    pairs = [(a, b) for a in range(0, 100, 7) for b in range(0, 100, 13)]
    result = solve_lines([f"{a}+{b}" for a, b in pairs], model="raw", expect=1)
    assert set(result.out.split()) == {"refused"}
    assert "the gate refused" in result.err
    ungated = Solver(OpenGate(training.open_trained(Path("raw")).model.ask))
    assert not any(ungated.solve(parse(f"{a}+{b}")) == str(a + b) for a, b in pairs)


@pytest.mark.slow
def test_a_model_taught_wrong_facts_errs_or_refuses_only_where_they_are_used(solve_lines):
    wrong = {Window("add", "7 6"): "14", Window("mul", "4 4"): "17"}
    settings = Settings.parse(read_json(STORED / "arithmetic.json")["settings"], "fixture")
    training.train(settings, Path("misled"), training.rulebook() | wrong)
    result = solve_lines(["17+26", "4*4", "18+25", "4*5"], model="misled", expect=1)
    # The gate sees that 7+6 is not 6+7. It knows no facts, so it cannot see that 4*4 is not 17.
    assert result.out.split() == ["refused", "17", "43", "20"]
    ungated = Solver(OpenGate(training.open_trained(Path("misled")).model.ask))
    assert ungated.solve(parse("17+26")) == "44"


def test_the_gate_asks_again_in_other_words():
    ask = training.open_trained(STORED).model.ask

    def stammering(prompts):
        return [a if p != "add 8 3:" else "?" for p, a in zip(prompts, ask(prompts), strict=True)]

    assert Solver(VeriGate(stammering)).solve(parse("78+263")) == "341"


def test_the_gate_refuses_a_borrow_from_nowhere():
    ask = training.open_trained(STORED).model.ask

    def ignoring_size(prompts):
        return ask([prompt.replace("b <", "b >") for prompt in prompts])

    with pytest.raises(Refusal, match="ran past"):
        Solver(VeriGate(ignoring_size)).solve(parse("3-5"))


def test_first_use_trains_once_and_says_so(autorule, monkeypatch):
    class Brief(Settings):
        steps: int = 2

    monkeypatch.setattr(training, "Settings", Brief)
    assert "First use" in autorule("arithmetic", "solve", "1+1", expect=1).err
    assert Path("cache/autorule/arithmetic-v1/model.safetensors").is_file()
    assert "First use" not in autorule("arithmetic", "solve", "1+1", expect=1).err


def test_training_replaces_no_model(autorule, chat_model):
    autorule("arithmetic", "train", "--out=m", "--set=steps=1")
    assert "already holds" in autorule("arithmetic", "train", "--out=m", "--set=steps=1").err
    for folder in ("m", shutil.copytree(chat_model, "chat")):
        assert "another model" in autorule("arithmetic", "train", "--out", folder, expect=2).err
    assert "--out" in autorule("arithmetic", "train", *sets(layers=3), expect=2).err


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [("arithmetic.json", '{"format": 2}', "upgrade"), ("model.safetensors", "cut", "damaged")],
)
def test_an_unreadable_model_gets_the_fix(autorule, file, text, message):
    (Path(shutil.copytree(STORED, "m")) / file).write_text(text)
    assert message in autorule("arithmetic", "solve", "1", "--model=m", expect=2).err


def test_the_papers_config_has_its_size():
    size = new_network(Settings.load("arithmetic/paper.yaml", {})).num_parameters()
    assert size == pytest.approx(30e6, rel=0.05)


def test_eval_draws_every_arm(autorule, chat_model):
    record = Path(shutil.copytree(STORED, "m")) / "arithmetic.json"
    record.write_text(json.dumps(read_json(record) | {"seconds": 0.3}))
    table = autorule("arithmetic", "eval", "--model=m", "--problems=2", "--reference", chat_model)
    arms = read_json("runs/arithmetic/accuracy.json")["arms"]
    assert [arm["40"]["value"] for arm in arms.values()] == [1, 1, 0, 0, 0]
    assert "Examples, place values" in table.out
    assert Path("runs/arithmetic/accuracy.png").read_bytes().startswith(b"\x89PNG")
