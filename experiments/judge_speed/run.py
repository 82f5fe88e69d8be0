"""Time every judge back end against its baseline, in one run. See docs/results.md.

Each measurement judges conversations that no other has seen, with the verdict cache off.
"""

import argparse
import atexit
import json
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import httpx
import psutil
from baselines import autochecklist, one_prompt_per_rule, zero_shot_pipeline

from autorule import Rule, RuleSet
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config, DataConfig
from autorule.core.conversation import Response
from autorule.core.files import write_jsonl
from autorule.core.models import Pretrained, release_memory
from autorule.data import load_splits
from autorule.judge import load_judge
from autorule.judge.backends.question import QuestionTokenizer
from autorule.judge.backends.served import counter, prefix_cache_counters
from autorule.judge.distillation import distil
from autorule.llm import Endpoint

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENTAILMENT_MODEL = "facebook/bart-large-mnli"
PROMPT_TOKENS, REPLY_TOKENS, SHORT_REPLY_TOKENS = 80, 320, 24
TUTORING_REPLY_TOKENS, DISTILLED_RESPONSES = 40, 64
RULES = RuleSet.load("general").rules
TENFOLD_RULES = [Rule(text=f"{rule.text[:-1]} ({copy}).") for copy in range(10) for rule in RULES]

Arm = Callable[[Sequence[Response], Sequence[Rule]], object]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.encoder = ChatEncoder(Pretrained(CHAT_MODEL).tokenizer())
        self.results: dict[str, list[dict[str, float]]] = {}
        pairs = load_splits(DataConfig(source=args.dataset), seed=0).train.pairs[:2000]
        # One reply for each prompt, so that no two arms share even the start of a conversation.
        candidates = {
            json.dumps(pair.prompt): min(
                pair.chosen_response, pair.rejected_response, key=self.misfit
            )
            for pair in pairs
        }
        self.unused = iter(sorted(candidates.values(), key=self.misfit))

    def tokens(self, response: Response) -> tuple[int, int]:
        prompt = sum(len(self.encoder.tokens(message["content"])) for message in response.prompt)
        return prompt, len(self.encoder.tokens(response.text))

    def misfit(self, response: Response) -> float:
        prompt, reply = self.tokens(response)
        return abs(prompt + reply - PROMPT_TOKENS - REPLY_TOKENS) + abs(reply - REPLY_TOKENS) / 2

    def fresh(self, count: int, cut_to: int | None) -> list[Response]:
        long_enough = (each for each in self.unused if self.tokens(each)[1] >= (cut_to or 0))
        responses = list(islice(long_enough, count))
        if len(responses) < count:
            raise SystemExit("Too few conversations are left. Lower --responses or --repeats.")
        if not cut_to:
            return responses
        cut = [self.encoder.tokens(each.text)[:cut_to] for each in responses]
        texts = map(self.encoder.tokenizer.decode, cut)
        return [Response(each.prompt, text) for each, text in zip(responses, texts, strict=True)]

    def compare(
        self, arms: dict[str, Arm], server: Endpoint | None = None, cut_to: int | None = None
    ) -> None:
        """The arms take turns, so that a drift in the machine's speed falls on all alike."""
        for _ in range(self.args.repeats):
            for name, arm in arms.items():
                self.measure(name, arm, self.fresh(self.args.responses, cut_to), RULES, server)

    def scale(
        self, name: str, arm: Arm, server: Endpoint | None = None, cut_to: int | None = None
    ) -> None:
        count = self.args.responses
        self.measure(f"{name}, 10x responses", arm, self.fresh(10 * count, cut_to), RULES, server)
        self.measure(f"{name}, 10x rules", arm, self.fresh(count, cut_to), TENFOLD_RULES, server)

    def measure(
        self,
        name: str,
        arm: Arm,
        responses: list[Response],
        rules: Sequence[Rule],
        server: Endpoint | None,
    ) -> None:
        before = token_counters(server) if server else {}
        with peak_memory() as peak:
            start = time.perf_counter()
            own_clock = arm(responses, rules)
            seconds = own_clock if isinstance(own_clock, float) else time.perf_counter() - start
        result = {
            "seconds": round(seconds, 2),
            "replies": len(responses),
            "conversation_tokens": sum(sum(self.tokens(each)) for each in responses),
            "reply_tokens": sum(self.tokens(each)[1] for each in responses),
            "peak_gb": round(peak[0] / 1e9, 2),
        }
        if server:
            result |= {key: now - before[key] for key, now in token_counters(server).items()}
            result["floor"] = self.floor(responses, rules)
        self.results.setdefault(name, []).append(result)
        print(name, result, file=sys.stderr, flush=True)

    def floor(self, responses: list[Response], rules: Sequence[Rule]) -> int:
        """Each conversation in its frame once, unpadded, and each rule's question once."""
        tokenize = QuestionTokenizer(Config().judge, self.encoder.tokenizer, 8192, block_size=1)
        questions = [tokenize(response, rules) for response in responses]
        return sum(len(each.prefix) + sum(map(len, each.branches)) for each in questions)


def token_counters(server: Endpoint) -> dict[str, int]:
    sent, cached = prefix_cache_counters(server)
    written = counter(server, "generation_tokens")
    return {"tokens_computed": sent - cached, "tokens_written": written}


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    process, done = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.1):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def ours(rules: Sequence[Rule] = RULES, **settings: object) -> Arm:
    """Opening the judge runs its start-up check, which also warms it up."""
    # A hesitant verdict costs as much as a sure one, so it must not end the run.
    settings = {"cache": False, "min_label_mass": 0, **settings}
    config = Config.load(None, {"judge": settings})
    judge = load_judge(config.judge, config.hardware, rules)

    def arm(responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        if failures := judge.judge(responses, rules).failures:
            raise SystemExit(f"A failed verdict would flatter the time: {failures}")

    return arm


@contextmanager
def vllm_server(python: str, port: int) -> Iterator[str]:
    command = [sys.executable, "-m", "autorule", "serve", "judge", "--judge", CHAT_MODEL]
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as log:
        server = subprocess.Popen(
            [*command, f"--port={port}", f"--python={python}"],
            stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    try:
        for _ in range(450):
            time.sleep(2)
            if server.poll() is not None:
                break
            try:
                httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
            except httpx.HTTPError:
                continue
            yield f"http://127.0.0.1:{port}/v1"
            return
        raise SystemExit(f"vLLM did not start; see {log.name}")
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def run_vllm(bench: Bench) -> None:
    with vllm_server(bench.args.vllm_python, bench.args.port) as url:
        server = Endpoint(Config.load(None, {"judge.url": url}).judge, "judge")
        fast = ours(url=url)
        arms = {
            "vLLM": fast,
            "vLLM, the paper's layout": ours(url=url, layout="rule_first", timeout=3600),
            "vLLM, AutoChecklist": autochecklist(url, CHAT_MODEL, bench.args.work_dir),
        }
        bench.compare(arms, server)
        bench.scale("vLLM", fast, server)


def run_autochecklist(bench: Bench) -> None:
    """These two alone, for more repeats: AutoChecklist's time varies widely by conversation."""
    with vllm_server(bench.args.vllm_python, bench.args.port) as url:
        server = Endpoint(Config.load(None, {"judge.url": url}).judge, "judge")
        theirs = autochecklist(url, CHAT_MODEL, bench.args.work_dir)
        bench.compare({"vLLM, again": ours(url=url), "vLLM, AutoChecklist, again": theirs}, server)


def run_in_process(bench: Bench) -> None:
    packed, source = ours(model=CHAT_MODEL), Pretrained(CHAT_MODEL)
    hardware = Config().hardware()
    model = source.causal_model(hardware.dtype).to(hardware.torch_device)
    plain = one_prompt_per_rule(model, source.tokenizer())
    bench.compare({"In process": packed, "In process, one prompt per rule": plain})
    bench.scale("In process", packed)


def run_entailment(bench: Bench) -> None:
    batched, pipeline = ours(model=ENTAILMENT_MODEL), zero_shot_pipeline(ENTAILMENT_MODEL)
    # Its time follows the reply's length alone, so both arms get replies of one length.
    bench.compare({"Entailment": batched, "Entailment, pipeline": pipeline}, cut_to=REPLY_TOKENS)
    short = {
        "Entailment, short replies": batched,
        "Entailment, short replies, pipeline": pipeline,
        "Entailment, short replies, batched pipeline": zero_shot_pipeline(
            ENTAILMENT_MODEL, batch_size=len(RULES)
        ),
    }
    bench.compare(short, cut_to=SHORT_REPLY_TOKENS)
    bench.scale("Entailment, short replies", batched, cut_to=SHORT_REPLY_TOKENS)


def distilled_for(rules: Sequence[Rule], responses: Sequence[Response], **settings: object) -> Arm:
    """The default encoder, fitted to arbitrary labels: its weights do not change its speed."""
    folder = Path(tempfile.mkdtemp(prefix="distilled-"))
    atexit.register(shutil.rmtree, folder)
    RuleSet(name="timed", rules=tuple(rules)).save(folder / "rules.yaml")
    rows = [
        {"prompt": r.prompt, "response": r.text, "labels": {rule.id: at % 2 for rule in rules}}
        for at, r in enumerate(responses)
    ]
    write_jsonl(folder / "labels.jsonl", rows)
    files = {"rules": folder / "rules.yaml", "distill.labels": folder / "labels.jsonl"}
    distil(Config.load(None, {**files, "distill.epochs": 0}), [], folder / "judge")
    arm = ours(rules, model=str(folder / "judge"), **settings)
    arm(responses, rules)  # It has no start-up check to warm it up.
    return arm


def run_distilled(bench: Bench) -> None:
    """It keeps nothing between calls, so all its arms can time the very same replies."""
    labelled, many = bench.fresh(24, SHORT_REPLY_TOKENS), bench.fresh(DISTILLED_RESPONSES, None)
    rules = {count: TENFOLD_RULES[:count] for count in (5, 50)} | {7: RULES[:7], 25: RULES}
    small = {count: distilled_for(each, labelled) for count, each in rules.items()}
    in_int8, bart = distilled_for(RULES, labelled, int8=True), ours(model=ENTAILMENT_MODEL)
    count, short = bench.args.responses, bench.fresh(DISTILLED_RESPONSES, TUTORING_REPLY_TOKENS)
    for _ in range(3):
        for size in (5, 25, 50):
            bench.measure(f"Distilled, {size} rules", small[size], many, rules[size], None)
        bench.measure("Distilled, 25 rules, int8", in_int8, many, RULES, None)
        bench.measure("Distilled, 7 rules, short replies", small[7], short, rules[7], None)
        bench.measure("Entailment, 7 rules, short replies", bart, short[:4], rules[7], None)
    with vllm_server(bench.args.vllm_python, bench.args.port) as url:
        paper = ours(url=url, layout="rule_first", timeout=3600)
        for _ in range(bench.args.repeats):
            bench.measure(
                "vLLM, the paper's layout, 25 rules", paper, bench.fresh(count, None), RULES, None
            )


def print_table(results: dict[str, list[dict[str, float]]]) -> None:
    print("| Arm | Replies | Seconds: mean (range) | Tokens computed | Written | Floor | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    for name, repeats in results.items():
        seconds = [each["seconds"] for each in repeats]
        spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(repeats) > 1 else ""
        tokens = [
            f"{statistics.mean(each[key] for each in repeats):,.0f}" if key in repeats[0] else ""
            for key in ("tokens_computed", "tokens_written", "floor")
        ]
        peak = max(each["peak_gb"] for each in repeats)
        cells = [
            name,
            str(repeats[0]["replies"]),
            f"{statistics.mean(seconds):.1f}{spread}",
            *tokens,
            f"{peak:.1f}",
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    usual = {"vllm": run_vllm, "in-process": run_in_process, "entailment": run_entailment}
    groups = {**usual, "autochecklist": run_autochecklist, "distilled": run_distilled}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", default="ultrafeedback")
    parser.add_argument("--vllm-python", default=".venv-vllm/bin/python")
    parser.add_argument("--port", type=int, default=8021)
    parser.add_argument("--responses", type=int, default=3, help="in each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(usual))
    parser.add_argument("--work-dir", type=Path, default=Path("runs/judge_speed"))
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    machine = f"{os.cpu_count()} {platform.machine()} cores, {Config().hardware()}"
    for name in args.only:
        groups[name](bench)
        release_memory()
        report = {"machine": machine, "responses": args.responses, "arms": bench.results}
        (args.work_dir / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    print_table(bench.results)


if __name__ == "__main__":
    main()
