"""What AutoRule itself costs, with exact checks and a judge that answers at once.

    python experiments/overhead/run.py [PART ...]

Times are the median of `--repeats`, in CPU seconds unless a name says `wall`.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx

import autorule
from autorule import Reward

WORDS = [a + b for a in ("ka", "lo", "mi", "nu", "pe") for b in ("ra", "so", "ti", "vu", "xe")]
EXACT = [{"id": word, "text": f"It says {word}.", "check": {"contains": word}} for word in WORDS]
ANSWER = json.dumps({"data": [{"id": "m"}], "choices": [{"message": {"content": "Yes"}}]}).encode()
DOCS = Path(__file__).resolve().parents[2] / "docs"
RANDOM = random.Random(0)
Figures = dict[str, float]


def text(words: int) -> str:
    return " ".join(RANDOM.choices(WORDS, k=words))


def cpu(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    work()
    return clock() - start


def answer_all(listener: socket.socket, delay: float) -> None:
    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                size = re.search(rb"(?i)content-length: (\d+)", head)
                await reader.readexactly(int(size[1]) if size else 0)
                await asyncio.sleep(delay)
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(ANSWER), ANSWER)
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def serve() -> None:
        await (await asyncio.start_server(talk, sock=listener, backlog=2048)).serve_forever()

    asyncio.run(serve())


@contextmanager
def judged(rules: list, concurrency: int, delay: float) -> Iterator[Reward]:
    """The server has a process of its own, so that its time is not counted."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        server = multiprocessing.Process(target=answer_all, args=(listener, delay), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        judge = {"url": url, "concurrency": concurrency, "cache": False, "startup_check": False}
        yield Reward.from_rules(rules, overrides={"judge": judge})
        server.kill()


def http() -> Figures:
    found, rules = {}, [f"The reply says {word}." for word in WORDS]
    for concurrency in (64, 512):
        with judged(rules, concurrency, 0.02) as reward:
            found[f"3,200 calls, {concurrency} at once"] = cpu(
                lambda reward=reward: reward.score(["Hi"] * 128, [text(40) for _ in range(128)])
            )
    return found


def own_rules() -> Figures:
    prompts, replies = ["Hi"] * 128, [text(40) for _ in range(128)]
    own = [[f"The reply says {word} {n}." for word in WORDS[:4]] for n in range(128)]
    with judged(own[0], 64, 0.05) as shared, judged(EXACT[:1], 64, 0.05) as by_row:
        return {
            "512 shared calls, wall": cpu(lambda: shared.score(prompts, replies), time.monotonic),
            "512 rows' own, wall": cpu(lambda: by_row.score(prompts, replies, own), time.monotonic),
        }


def contains() -> Figures:
    replies, reward = (
        [text(800) for _ in range(2048)],
        Reward.from_rules([each | {"check": {"contains": each["id"] + "!"}} for each in EXACT]),
    )
    return {
        "2,048 long replies on 25 rules": cpu(lambda: reward(["Hi"] * 2048, replies)),
        "the plain substring tests": cpu(lambda: [w + "!" in r for r in replies for w in WORDS]),
    }


def distilled() -> Figures:
    """With ModernBERT's tokenizer, and a model so small that its time can be taken off."""
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForTokenClassification

    from autorule.core.config import JudgeConfig
    from autorule.core.conversation import Response
    from autorule.core.hardware import detect
    from autorule.core.models import Pretrained
    from autorule.judge.backends.distilled import DistilledJudge
    from autorule.judge.student import Head, Student

    tokenizer, spent = AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base"), []
    sizes = {"hidden_size": 4, "num_hidden_layers": 0, "max_position_embeddings": 4096}
    config = BertConfig(vocab_size=len(tokenizer), num_labels=len(WORDS), **sizes)
    for part in (BertForTokenClassification(config), tokenizer):
        part.save_pretrained("judge")
    rules = [autorule.Rule(id=word, text=f"It says {word}.") for word in WORDS]
    heads = [Head(id=rule.id, text=rule.text, threshold=0.5) for rule in rules]
    student = Student.model_construct(heads=heads, prompt_tokens=1024, reply_tokens=1024)
    judge = DistilledJudge(Pretrained("judge"), student, JudgeConfig(), detect())
    prose = " ".join(file.read_text() for file in sorted(DOCS.glob("*.md"))).split()

    def passage(words: int) -> str:
        return " ".join(prose[(at := RANDOM.randrange(len(prose) - words)) : at + words])

    responses = [  # Two replies to each prompt.
        Response(({"role": "user", "content": prompt},), passage(RANDOM.randint(20, 300)))
        for prompt in [passage(RANDOM.randint(10, 150)) for _ in range(1000)] * 2
    ]
    forward = BertForTokenClassification.forward

    def timed(*arguments: object, **inputs: object) -> object:
        start, found = time.monotonic(), forward(*arguments, **inputs)
        spent.append(time.monotonic() - start)
        return found

    torch.set_num_threads(1)  # So that passes do not overlap.
    with patch.object(BertForTokenClassification, "forward", timed):
        whole = cpu(lambda: judge.judge(responses, rules), time.monotonic)
    return {"2,000 replies outside a distilled judge's forward pass, wall": whole - sum(spent)}


def command(*arguments: str) -> Figures:
    process = subprocess.Popen(
        [sys.executable, "-m", "autorule", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"autorule {' '.join(arguments)} failed.")
    return {"": usage.ru_utime + usage.ru_stime}


def write(name: str, count: int, row: Callable[[], dict]) -> str:
    rows = ({"prompt": f"{text(8)} {n}", **row()} for n in range(count))
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return name


def labelled() -> dict:
    reply = text(20)
    return {
        "response": reply,
        "labels": {w: int((w in reply) != (RANDOM.random() < 0.1)) for w in WORDS[:10]},
    }


def pair() -> dict:
    better, worse = sorted((text(20), text(20)), key=lambda each: -each.count(WORDS[0]))
    return {"chosen": better, "rejected": worse}


def replies() -> dict:
    return {"responses": [text(20) for _ in range(4)]}


RULES = "rules.json"
LENIENT, NO_JUDGE = {"select.strict": False}, {"select.judged_words": 0}
# The most rows, a row, the command up to its file, and the function.
JOBS: dict[str, tuple[int, Callable[[], dict], str, Callable[[str], object]]] = {
    "score": (
        100_000,
        lambda: {"response": text(20)},
        f"--rules={RULES} --input",
        partial(autorule.score_replies, RULES),
    ),
    "judge check": (
        10_000,
        labelled,
        f"--rules={RULES} --labels",
        partial(autorule.check_judge, RULES),
    ),
    "rank": (10_000, replies, f"--rules={RULES} --input", partial(autorule.rank_replies, RULES)),
    "data inspect": (10_000, pair, "", autorule.inspect_pairs),
    "data export": (10_000, pair, "", autorule.export_pairs),
    "data review": (10_000, pair, f"--rules={RULES}", partial(autorule.review_pairs, RULES)),
    "select": (
        10_000,
        pair,
        f"--rules={RULES} --set=select.strict=false --dataset",
        partial(autorule.select_rules, RULES, overrides=LENIENT),
    ),
    "audit": (10_000, pair, f"--rules={RULES} --dataset", partial(autorule.audit_rules, RULES)),
    "explain": (
        10_000,
        pair,
        "--set=select.judged_words=0",
        partial(autorule.explain_pairs, overrides=NO_JUDGE),
    ),
    "probe": (10_000, pair, f"--rules={RULES} --dataset", partial(autorule.probe_reward, RULES)),
}


def commands() -> Figures:
    """A command's time holds its start-up. Its function's does not, after the small input."""
    Path(RULES).write_text(json.dumps(EXACT[:10]))
    found = {}
    for name, (most, row, flags, function) in JOBS.items():
        for count in (most // 100, most):
            file = write(f"{name.replace(' ', '-')}-{count}-{RANDOM.random()}.jsonl", count, row)
            spent = command(*name.split(), *flags.split(), file)
            spent[", in Python"] = cpu(partial(function, shutil.copy(file, f"again-{file}")))
            found |= {f"{name}, {count:,} rows{key}": value for key, value in spent.items()}
    return found


def server() -> Figures:
    Path("served.json").write_text(json.dumps(EXACT))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = [sys.executable, "-m", "autorule", "serve"]
    with subprocess.Popen(
        [*program, "reward", "--set=rules=served.json", f"--port={port}"]
    ) as process:
        try:
            subprocess.run([*program, "wait", url := f"http://127.0.0.1:{port}"], check=True)
            with httpx.Client(trust_env=False) as client:
                body = {"prompts": ["Hi"], "responses": [text(20)]}
                calls = (
                    client.post(f"{url}/v1/score", json=body).raise_for_status() for _ in range(100)
                )
                return {"100 kept-alive requests, wall": cpu(lambda: list(calls), time.monotonic)}
        finally:
            process.terminate()


PARTS = {
    "http": http, "own_rules": own_rules, "contains": contains, "server": server,
    "distilled": distilled, "commands": commands,
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for part in arguments.parts or PARTS:
            runs = [PARTS[part]() for _ in range(arguments.repeats)]
            for name in runs[0]:
                values = [each[name] for each in runs]
                spread = f"{min(values):.3g} to {max(values):.3g}"
                print(f"{name}: {statistics.median(values):.3g} ({spread})", flush=True)


if __name__ == "__main__":
    main()
