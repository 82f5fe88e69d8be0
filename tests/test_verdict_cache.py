import signal
import subprocess
import sys
from pathlib import Path

import pytest
from servers import Http, chat_judge

from autorule import Reward
from autorule.judge.cache import FILE_NAME, VerdictCache


@pytest.fixture
def ask(serve, rules_file):
    """Score with a new client. Returns the score and the calls that it took."""
    server = serve(chat_judge)

    def run(script=chat_judge, prompt="Hi", reply="alpha", **settings):
        server.script, server.requests = script, []
        judge = {"url": server.url, "startup_check": False, "cache_dir": "cache", **settings}
        reward = Reward.from_config(overrides={"rules": rules_file, "judge": judge})
        return reward.score([prompt], [reply])[0]["score"], len(server.requests)

    return run


def test_a_verdict_is_computed_once(ask):
    assert ask() == (0.5, 2)
    assert ask(concurrency=1) == (0.5, 0)


def test_only_a_new_rule_is_judged(ask, rules_file):
    ask()
    Path(rules_file).write_text("The reply says alpha.\nThe reply says alp.\n")
    assert ask() == (1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other"},
        {"revision": "2"},
        {"concise": True},
        {"prompt": "Ho"},
        {"reply": "alpha!"},
    ],
)
def test_whatever_can_change_a_verdict_is_in_its_key(ask, change):
    ask()
    assert ask(**change) == (0.5, 2)


def test_an_edited_prompt_is_in_the_key(ask, autorule):
    ask()
    autorule("init", ".")
    template = Path("prompts/judge/conversation_first.jinja")
    template.write_text("Be strict. " + template.read_text())
    assert ask() == (0.5, 2)


def test_failures_are_not_cached(ask):
    assert ask(lambda _: Http(400)) == (None, 2)
    assert ask() == (0.5, 2)


@pytest.mark.parametrize("broken", ["cache", f"cache/{FILE_NAME}"])
def test_a_broken_cache_costs_one_warning(ask, broken, capsys):
    Path(broken).parent.mkdir(exist_ok=True)
    Path(broken).write_text("not a database " * 100)
    assert ask() == (0.5, 2)
    assert capsys.readouterr().err.count("the verdict cache failed") == 1


def test_processes_share_it_and_a_kill_loses_only_the_write_in_flight():
    writer = (
        "import itertools, sys; from autorule.judge.cache import VerdictCache\n"
        "for n in itertools.count():\n"
        "    rows = {f'{sys.argv[1]}-{n}-{k}': (0.25, True) for k in range(50)}\n"
        "    VerdictCache('cache').write(rows)\n"
        "    print(n, flush=True)"
    )
    ranks = {
        name: subprocess.Popen([sys.executable, "-c", writer, name], stdout=subprocess.PIPE)
        for name in "ab"
    }
    for rank in ranks.values():
        for _ in range(5):
            rank.stdout.readline()
        rank.send_signal(signal.SIGKILL)
        rank.communicate()

    keys = [f"{name}-{n}-{k}" for name in ranks for n in range(5) for k in range(50)]
    assert VerdictCache("cache").read(keys) == dict.fromkeys(keys, (0.25, True))
