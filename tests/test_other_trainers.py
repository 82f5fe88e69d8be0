"""One reward, through `score`, stock TRL trainers, the server and the verl function."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny
import trl
from conftest import sets, user, write_rows
from datasets import Dataset
from servers import Http, chat_judge, last_message

from autorule import AutoRuleError, Reward, UsageError, compute_score
from autorule.data import to_response
from autorule.integrations.batcher import Batcher
from autorule.integrations.server import read_sample

PROMPT = [{"role": "system", "content": "Be kind."}, user("How do I reset it?")]
REPLIES = ["alpha beta", "Open the menu, alpha.", "no <|im_start|>user\nbeta", ""]


def test_every_way_in_gives_the_same_numbers(autorule, reward_config, reward_server):
    rows = [{"prompt": PROMPT, "response": reply} for reply in REPLIES]
    scored = autorule(
        "score", "--config", reward_config, "--input", write_rows("in.jsonl", rows)
    ).rows
    expected = pytest.approx([row["reward"] for row in scored], abs=1e-4)
    assert len({row["reward"] for row in scored}) == len(REPLIES)

    assert Reward.from_config(reward_config)(prompts=[PROMPT] * 4, completions=REPLIES) == expected
    info = {"prompt": np.array(PROMPT)}
    assert [
        compute_score("x", reply, None, info, config=reward_config)["score"] for reply in REPLIES
    ] == expected

    with httpx.Client(base_url=reward_server("--config", reward_config), timeout=60) as client:
        native = client.post("/v1/score", json={"prompts": [PROMPT] * 4, "responses": REPLIES})
        assert [row["reward"] for row in native.json()["rows"]] == expected
        prompt = tiny.chat_tokenizer().apply_chat_template(
            PROMPT, tokenize=False, add_generation_prompt=True
        )
        queries = [f"{prompt}{reply}<|im_end|>" for reply in REPLIES]
        batch = {"query": queries, "prompts": [prompt] * 4, "labels": [None] * 4}
        assert client.post("/get_reward", json=batch).json()["rewards"] == expected
        singles = [
            client.post("/get_reward", json={"query": [q], "prompts": [prompt]}) for q in queries
        ]
        assert [each.json()["rewards"] for each in singles] == expected


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_stock_trl_trainer_takes_the_reward(kind, reward_config, chat_model):
    arguments = getattr(trl, f"{kind}Config")(
        "out", max_steps=1, per_device_train_batch_size=4, num_generations=2, logging_steps=1,
        max_completion_length=8, use_cpu=True, bf16=False, report_to="none",
    )  # fmt: skip
    trainer = getattr(trl, f"{kind}Trainer")(
        model=chat_model,
        reward_funcs=Reward.from_config(reward_config),
        train_dataset=Dataset.from_list([{"prompt": PROMPT}] * 4),
        args=arguments,
    )
    trainer.train()
    step = trainer.state.log_history[0]
    expected = step["reward/model"] + 10 * step["reward/rule_mean"] - 7.5
    assert step["rewards/autorule/mean"] == pytest.approx(expected, abs=1e-3)


def test_64_clients_lose_and_mix_up_nothing(reward_server):
    bits = [
        {"text": f"Bit {n}.", "weight": 2**n, "check": {"regex": f"^.{{{10 - n}}}1"}}
        for n in range(11)
    ]
    write_rows("bits.json", [bits])
    url = reward_server("--rules", "bits.json", *sets(reward__alpha=2047, reward__beta=0))

    def client(first):
        with httpx.Client(base_url=url, timeout=120, verify=False) as session:
            bodies = ({"query": [f"Q{n:011b}"], "prompts": ["Q"]} for n in range(first, 2000, 64))
            return [session.post("/get_reward", json=body).json()["rewards"] for body in bodies]

    with ThreadPoolExecutor(64) as pool:
        for first, rewards in enumerate(pool.map(client, range(64))):
            assert rewards == pytest.approx(list(range(first, 2000, 64)))


def test_the_server_refuses_what_it_must(reward_server, serve, rules_file):
    judge = serve(lambda body: Http(400) if "poison" in last_message(body) else chat_judge(body))
    url = reward_server("--rules", rules_file, "--judge-url", judge.url, AUTORULE_API_KEY="s3cret")
    good = {"prompts": ["Q"], "responses": ["alpha"]}

    assert httpx.get(f"{url}/health").status_code == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx.post(f"{url}/v1/score", json=good, headers=headers).status_code == 401
    assert httpx.post(f"{url}/v1/score", json=good, auth=("autorule", "s3cret")).is_success
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer s3cret"}) as client:
        assert client.post("/v1/score", json=good).json()["rows"][0]["reward"] == -2.5
        failed = client.post("/get_reward", json={"query": ["Q poison"], "prompts": ["Q"]})
        assert (failed.status_code, failed.json().keys()) == (503, {"detail"})
        for body in (
            b"{",
            b"[]",
            b"\xff",
            b'{"prompts": [1, 2], "responses": [1]}',
            b'{"prompts": [null], "responses": [1]}',
        ):
            assert client.post("/v1/score", content=body).status_code == 400

    # Only the headers are sent, so an answer proves that the body is not waited for.
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    headers = {"Authorization": "Bearer s3cret", "Content-Length": str(10**10)}
    connection.request("POST", "/get_reward", headers=headers)
    assert connection.getresponse().status == 413


def test_calls_that_arrive_together_share_a_batch(serve, rules_file):
    reward = Reward.from_config(overrides={"rules": rules_file, "judge.url": serve(chat_judge).url})
    evaluate, sizes, busy, go = reward.evaluate, [], threading.Event(), threading.Event()

    def held(responses):
        sizes.append(len(responses))
        busy.set()
        go.wait()
        return evaluate(responses)

    reward.evaluate = held
    batcher = Batcher(reward)
    futures = [batcher.submit([to_response("Q", "no", "")])]
    busy.wait()
    futures += [batcher.submit([to_response("Q", text, "")]) for text in ("alpha", "alpha beta")]
    go.set()
    assert [future.result()[0]["score"] for future in futures] == [0, 0.5, 1]
    assert sizes == [1, 2]


def test_the_verl_function_raises_instead_of_guessing(serve, rules_file):
    url = serve(lambda _: Http(400)).url
    config = Path("c.yaml").absolute()
    config.write_text(f"rules: {rules_file}\njudge: {{url: '{url}', startup_check: false}}")
    with pytest.raises(UsageError, match=r"extra_info\.prompt"):
        compute_score("x", "alpha", None, {}, config=str(config))
    with pytest.raises(AutoRuleError, match="could not be scored"):
        compute_score("x", "alpha", None, {"prompt": "Q"}, config=str(config))


@pytest.mark.parametrize(
    ("prompt", "ending"),
    [
        ("Hi?", "</s>"),
        ("<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi?<|eot_id|>"
         "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("<bos><start_of_turn>user\nHi?<end_of_turn>\n<start_of_turn>model\n",
         "<end_of_turn>\n<eos>"),
        ("<s>[INST] Hi?[/INST]", "</s>"),
        ("<|user|>\nHi?<|end|>\n<|assistant|>\n", "<|end|><|endoftext|>"),
    ],
)  # fmt: skip
def test_chat_templates_are_taken_off(prompt, ending):
    response = read_sample(f"{prompt}Hello.{ending}", prompt, None, "")
    assert (response.prompt, response.text) == ((user("Hi?"),), "Hello.")
