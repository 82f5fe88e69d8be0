"""An outage or a kill loses nothing, and no answer is paid for twice."""

import json
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
import tiny
import uvicorn
from conftest import RULES_ALONE, assistant, read_json, read_rows, sets, write_rows
from servers import Http, chat_judge, chat_reply, last_message, reasoning_teacher, step_of

from autorule import Reward
from autorule.cli import main
from autorule.integrations.batcher import Batcher
from autorule.integrations.server import build_app

ROLES = ("teacher", "judge", "evaluator")
RULES = "The reply says Thank.\nThe reply says Sorry.\nThe reply says minutes.\n"


def evaluator_or_policy(body):
    text = last_message(body)
    return chat_reply("AB"[len(text) % 2] if "<side" in text else f"Thank you for {text}")


def everyone(body):
    if "input" in body:
        return {"data": [{"probs": [sum(body["input"]) % 17]}]}
    if body["model"] == "judge" and "says ee" in last_message(body):
        return chat_reply(["Yes", "No"][len(last_message(body)) % 2])
    scripts = {"teacher": reasoning_teacher, "judge": chat_judge}
    return scripts.get(body["model"], evaluator_or_policy)(body)


class Flaky:
    """Down for some calls, by their numbers, and for their retries. It counts its answers."""

    def __init__(self):
        self.lock = threading.Lock()
        self.reset()

    def reset(self, down=()):
        self.down, self.lost, self.calls, self.answered = down, set(), 0, Counter()

    def mend(self):
        self.down, self.lost = (), set()

    def __call__(self, body):
        with self.lock:
            self.calls, call = self.calls + 1, json.dumps(body)
            if self.calls in self.down or call in self.lost:
                self.lost.add(call)
                return Http(503)
            self.answered[call] += 1
        return everyone(body)


@pytest.fixture
def flaky(serve):
    flaky = Flaky()
    flaky.url = serve(flaky).url
    Path("rules.txt").write_text(RULES)
    return flaky


def settings(url, out):
    roles = {role: {"model": role, "url": url, "retries": 0, "concurrency": 64} for role in ROLES}
    roles["judge"]["cache_dir"] = f"{out}-cache"
    sizes = {"extract__pairs": 24, "data__max_select": 12, "data__max_test": 4}
    others = {"select__strict": False, "audit__probe_prompts": 2, "extract__embedder": None}
    return [f"--out={out}", *sets(**roles, **sizes, **others, data__source="helpdesk")]


def command_for(stage, url):
    own = {"extract": [], "eval": ["--rules=rules.txt", f"--policy=policy@{url}"]}
    return [stage, *own.get(stage, ["--rules=rules.txt"])]


def files(stage):
    return {
        path.name: path.read_bytes()
        for path in Path(stage).rglob("*")
        if path.is_file() and path.name != "stage.json"
    }


@pytest.mark.parametrize("stage", ["extract", "select", "audit", "eval"])
def test_one_rerun_mends_an_outage(autorule, flaky, stage):
    command = command_for(stage, flaky.url)
    autorule(*command, *settings(flaky.url, "whole"))
    needed, third = flaky.answered, flaky.calls // 3

    flaky.reset(down=range(third, 2 * third))
    with pytest.raises(SystemExit):  # With too much lost, it fails instead.
        main([*command, *settings(flaky.url, "broken")])
    record = Path(f"broken/{stage}/stage.json")
    assert not record.exists() or read_json(record)["incomplete"]
    flaky.mend()
    assert "incomplete" not in autorule(*command, *settings(flaky.url, "broken")).err

    assert files(f"broken/{stage}") == files(f"whole/{stage}")
    assert all(flaky.answered[call] == count for call, count in needed.items())
    assert "already finished" in autorule(*command, *settings(flaky.url, "broken")).err


def test_a_pair_lost_to_an_outage_shares_the_answer_to_an_equal_question(autorule, serve):
    def teacher(body):
        if step_of(body) != "reason":
            return reasoning_teacher(body)
        if is_down and "invoice" in last_message(body):
            return Http(503)
        return chat_reply("It was nicer.", reasoning="Length 1. Noticed: thank")

    is_down, server = True, serve(teacher)
    command = ["extract", *settings(server.url, "run"), *sets(extract__pairs=200)]
    assert "extract is incomplete" in autorule(*command).err
    is_down = False
    assert "incomplete" not in autorule(*command).err

    assert sum(step_of(body) == "extract" for body in server.requests) == 2  # One for each side.
    pairs, candidates = (read_rows(f"run/extract/{name}.jsonl") for name in ("pairs", "candidates"))
    assert [row["pair"] for row in candidates] == [row["pair"] for row in pairs]


def test_a_mended_stage_reopens_what_was_built_on_it(autorule, flaky):
    flaky.reset(down=range(5, 12))
    flags = settings(flaky.url, "run")
    assert "extract is incomplete" in autorule("extract", *flags).err
    autorule("select", *flags)
    autorule("report", "run")
    assert "extract (incomplete)" in Path("run/report.html").read_text()

    flaky.mend()
    assert "Next: autorule select" in autorule("extract", *flags).err
    assert "already finished" not in autorule("select", *flags).err


def test_training_refuses_incomplete_rules_until_that_is_accepted(autorule, serve, tiny_config):
    def teacher(body):
        return Http(500) if "invoice" in last_message(body) else reasoning_teacher(body)

    flags = sets(teacher={"url": serve(teacher).url, "retries": 0}, extract__pairs=200)
    skipped = [*RULES_ALONE, *sets(select__enabled=False, audit__enabled=False)]
    command = ["run", "--config", tiny_config, "--out=run", *flags, *skipped]
    assert "GRPO has not begun" in autorule(*command, expect=1).err
    assert "GRPO has not begun" in autorule("train", "--out=run", expect=1).err
    elsewhere = ["train", "--config", tiny_config, "--out=other", "--rules=run/extract/rules.yaml"]
    assert "is incomplete: 5 answers" in autorule(*elsewhere, expect=2).err
    assert not Path("other/sft").exists()
    autorule(*command, "--accept-changes")
    assert "extract: already finished" in autorule(*command).err  # The policy was trained on it.


@pytest.mark.parametrize("stage", ["extract", "select", "audit", "eval"])
def test_a_killed_stage_repeats_only_the_calls_in_flight(autorule, flaky, serve, stage):
    def killing(body):
        if flaky.calls == last_call:
            process.send_signal(signal.SIGKILL)
        return flaky(body)

    last_call, url = None, serve(killing).url
    command = [*command_for(stage, url), *sets(**{f"{role}__concurrency": 2 for role in ROLES})]
    autorule(command[0], *settings(url, "whole"), *command[1:])
    needed, last_call = flaky.answered, flaky.calls * 2 // 3

    flaky.reset()
    command = [command[0], *settings(url, "broken"), *command[1:]]
    process = subprocess.Popen([sys.executable, "-m", "autorule", *command])
    assert process.wait() == -signal.SIGKILL
    autorule(*command)
    assert files(f"broken/{stage}") == files(f"whole/{stage}")
    assert (flaky.answered - needed).total() <= 2


@pytest.mark.parametrize("stage", ["rm", "distill"])
def test_one_rerun_mends_a_training_stage(autorule, flaky, tiny_config, cross_encoder, stage):
    def train(out):
        served = {"url": flaky.url, "retries": 0, "concurrency": 256}
        own = {
            "rm": sets(reward_model={"model": ready, **served}),
            "distill": sets(distill={"enabled": True, "base": cross_encoder, "samples": 40}),
        }
        judge = sets(judge={"model": "judge", "cache_dir": f"{out}-cache", **served})
        flags = ["--config", tiny_config, "--rules=e.txt", f"--stage={stage}", f"--out={out}"]
        return ["train", *flags, *judge, *own[stage], *sets(sft__enabled=False)]

    Path("e.txt").write_text("The reply says ee.\n")
    ready = tiny.save("ready", tiny.chat_tokenizer(), "llama", classifier=True, num_labels=1)
    autorule(*train("whole"))
    needed, third = flaky.answered, flaky.calls // 3

    flaky.reset(down=range(third, 2 * third))
    with pytest.raises(SystemExit):
        main(train("broken"))
    assert flaky.lost
    flaky.mend()
    autorule(*train("broken"))
    assert files(f"broken/{stage}") == files(f"whole/{stage}")
    assert flaky.answered == needed


def test_no_odd_rollout_ends_training():
    reward = Reward.from_rules([{"text": "Seven.", "check": {"contains": "seven"}}])
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "seven"}]}
    result = {"role": "tool", "content": "seven"}
    image = [{"role": "assistant", "content": [{"type": "image"}]}]
    odd = [[call, result], [{"role": "assistant", "content": None}], image, [], None]
    rewards = reward(["Q"] * 6, [[call, result, assistant("It is seven.")], *odd])
    assert rewards == [2.5, -7.5, -7.5, None, None, None]


def test_the_server_takes_any_case_of_bearer_and_a_client_that_hangs_up(caplog):
    reward = Reward.from_rules([{"text": "Short.", "check": {"max_words": 5}}])
    app = build_app(Batcher(reward), "s3cret", None)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with socket.create_connection(address) as client:
            head = "POST /v1/score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer s3cret\r\n"
            client.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
            while not server.server_state.tasks:
                time.sleep(0.01)
        body, url = (
            {"prompts": ["Q"], "responses": ["A"]},
            f"http://127.0.0.1:{address[1]}/v1/score",
        )
        codes = [
            httpx.post(url, json=body, headers={"Authorization": value}).status_code
            for value in ("bearer s3cret", "BEARER s3cret", "bearer S3CRET")
        ]
        server.should_exit = True
        thread.join()
    assert codes == [200, 200, 401]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_the_calculator_gives_up_on_a_huge_reply(autorule, monkeypatch):
    monkeypatch.setattr("autorule.rules.calculator.MAX_SECONDS", 0.2)
    sums = [f"{n} + 1 = {n + 1}" for n in range(60_000)]
    replies = [".\n".join(sums), ", ".join(sums), "2 + 2 = 5"]
    file = write_rows("in.jsonl", [{"prompt": "Q", "response": each} for each in replies])
    Path("r.yaml").write_text(
        "rules: [{id: sums, text: Right., check: {correct_calculations: true}}]"
    )
    rows = autorule("score", "--rules=r.yaml", "--input", file).rows
    assert [row["score"] for row in rows] == [None, None, 0]
    assert "too long for the calculator" in rows[0]["missing"]["sums"]
