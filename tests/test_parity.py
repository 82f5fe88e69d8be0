"""One set of replies gets one set of rewards, by every route and under every key."""

import shutil
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest
import tiny
import torch
import trl
from conftest import RULES_ALONE, read_json, read_rows, sets, user, write_rows
from datasets import Dataset
from servers import between, chat_reply, last_message, meets
from starlette.testclient import TestClient
from transformers import GenerationMixin

from autorule import Reward, UsageError, compute_score, score_replies
from autorule.core.config import Config, RewardConfig
from autorule.core.resources import bundled
from autorule.integrations.batcher import Batcher
from autorule.integrations.server import build_app
from autorule.reward.adapter import TrlReward

TOKENIZER = tiny.chat_tokenizer()
LIMIT = 64
STUB, WHOLE = "alpha beta", "Open the menu, select alpha and press beta."
LONG = (
    "Thanks for writing in. Open the menu, select alpha and press beta. It takes about two "
    "minutes. Let me know if you need more help. Sorry for the trouble."
)
CUT = TOKENIZER.decode(TOKENIZER.encode("alpha beta" + " and the menu" * LIMIT)[:LIMIT])
REPLIES = [
    STUB, WHOLE, LONG, CUT, "Say alpha. Say alpha.", "<think>alpha</think>Then beta.",
    "Unsure: alpha.", "No.",
]  # fmt: skip
KEYS = {
    "reward.alpha": 3,
    "reward.beta": 1,
    "reward.floor": 0.9,
    "reward.max_missing": 0.5,
    "reward.include_thinking": True,
    "reward.probabilities": True,
    "reward.credit_truncated": False,
    "reward.credit_repeats": False,
    "reward.relative_length": 1,
    "reward.free_length": 1.25,
    "grpo.length_penalty": 16,
}
BUNDLED = {
    f"{file.stem}{' on a GPU' * for_gpu}": Config.load(file, {"device": "cpu"}, for_gpu).reward
    for file in sorted(bundled("pipelines").glob("*.yaml"))
    for for_gpu in (False, True)[: 1 + ("on_gpu:" in file.read_text())]
}


def judge(body):
    question = last_message(body)
    if "Unsure" in between(question, "reply") and "says beta" in question:
        return chat_reply("Hm.")
    yes = -0.2 if meets(question) else -2
    top = [{"token": "Yes", "logprob": yes}, {"token": "No", "logprob": -2.2 - yes}]
    reply = chat_reply("Yes")
    reply["choices"][0]["logprobs"] = {"content": [{"top_logprobs": top}]}
    return reply


@pytest.fixture
def rollouts(monkeypatch):
    """Every policy writes `REPLIES`. Gives each batch that a trainer scores, with its rewards."""

    def generate(self, input_ids, **_):
        ends = ([] if text == CUT else [TOKENIZER.eos_token_id] for text in cycle(REPLIES))
        rows = [TOKENIZER.encode(t) + next(ends) for t, _ in zip(cycle(REPLIES), input_ids)]
        padded = [row + [TOKENIZER.pad_token_id] * (LIMIT - len(row)) for row in rows]
        return torch.cat([input_ids, torch.tensor(padded)], dim=1)

    def recording(self, prompts, completions, **rest):
        rewards = call(self, prompts, completions, **rest)
        if rest.get("trainer_state"):
            batches.append((prompts, [each[0]["content"] for each in completions], rewards))
        return rewards

    call, batches = TrlReward.__call__, []
    monkeypatch.setattr(GenerationMixin, "generate", generate)
    monkeypatch.setattr(TrlReward, "__call__", recording)
    return batches


@pytest.fixture
def trained(train, serve, cross_encoder, rollouts):
    def run(settings, *flags):
        trainer = {"max_steps": 1, "per_device_train_batch_size": 8, "max_completion_length": LIMIT}
        usual = {"grpo.trainer": trainer, "grpo.monitor": {"every": 1, "prompts": 8}}
        models = flags or ["--reward-model", cross_encoder, "--set=sft.enabled=false"]
        train("--judge-url", serve(judge).url, *models, *sets(**usual, **settings))
        return str(Path("run/config.yaml").absolute())

    return run


def under_trl(reward, model, prompts, limit=LIMIT):
    arguments = trl.GRPOConfig(
        "own", max_steps=1, per_device_train_batch_size=8, num_generations=2, shuffle_dataset=False,
        max_completion_length=limit, use_cpu=True, bf16=False, report_to="none", save_strategy="no",
    )  # fmt: skip
    rows = Dataset.from_list([{"prompt": each} for each in prompts[::2]])
    trl.GRPOTrainer(model=model, reward_funcs=reward, train_dataset=rows, args=arguments).train()


def scored(config, prompts, **overrides):
    rows = [{"prompt": p, "response": r} for p, r in zip(prompts, REPLIES, strict=True)]
    table = score_replies(replies=rows, config=config, overrides=overrides)
    return [row["reward"] for row in table]


def assert_parity(config, rollouts, autorule, chat_model):
    prompts, replies, in_train = rollouts[0]
    assert replies == REPLIES
    same = pytest.approx(in_train, abs=1e-4)

    under_trl(Reward.from_config(config), chat_model, prompts)
    assert rollouts[-1] == (prompts, replies, same)

    samples = read_rows("run/grpo/samples/step-1.jsonl")
    assert {row["response"] for row in samples} == set(REPLIES)
    samples.sort(key=lambda row: REPLIES.index(row["response"]))
    in_monitor = [row["reward"] for row in samples]
    assert in_monitor == pytest.approx(scored(config, [r["prompt"] for r in samples]), abs=1e-4)

    rows = [{"prompt": p, "response": r} for p, r in zip(prompts, replies, strict=True)]
    printed = autorule("score", "--config", config, "--input", write_rows("in.jsonl", rows)).rows
    assert [row["reward"] for row in printed] == same

    # These two raise for a reply that has no reward.
    rows = [row for row, reward in zip(rows, in_train, strict=True) if reward is not None]
    same = pytest.approx([each for each in in_train if each is not None], abs=1e-4)
    verl = partial(compute_score, "data", config=config)
    assert [verl(r["response"], None, {"prompt": r["prompt"]})["score"] for r in rows] == same

    client = TestClient(build_app(Batcher(Reward.from_config(config)), "", None))
    asked, said = ([row[key] for row in rows] for key in ("prompt", "response"))
    answer = client.post("/v1/score", json={"prompts": asked, "responses": said}).json()
    assert [row["reward"] for row in answer["rows"]] == same
    asked = TOKENIZER.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    queries = [prompt + reply for prompt, reply in zip(asked, said, strict=True)]
    assert (
        client.post("/get_reward", json={"query": queries, "prompts": asked}).json()["rewards"]
        == same
    )


@pytest.mark.parametrize("name", BUNDLED)
def test_every_bundled_config(name, trained, rollouts, autorule, chat_model):
    assert_parity(trained({"reward": BUNDLED[name].changed()}), rollouts, autorule, chat_model)


def test_every_key(trained, rollouts, autorule, chat_model):
    assert KEYS.keys() >= {f"reward.{key}" for key in RewardConfig.model_fields}
    assert_parity(config := trained(KEYS), rollouts, autorule, chat_model)

    for key in KEYS:  # Or a route could drop it unseen.
        section, name = key.split(".")
        default = getattr(getattr(Config(), section), name)
        others = {} if key == "reward.floor" else {"reward.floor": None}
        with_it = scored(config, rollouts[0][0], **others)
        assert scored(config, rollouts[0][0], **others, **{key: default}) != pytest.approx(with_it)


def test_a_stub_gains_nothing_and_a_truncated_reply_gets_no_credit(trained, rollouts):
    trained({"reward": BUNDLED["grpo on a GPU"].changed()}, *RULES_ALONE)
    rewards = dict(zip(*rollouts[0][1:], strict=True))
    assert [rewards[each] for each in (STUB, WHOLE, CUT)] == [2.5, 2.5, -7.5]
    assert -7.5 < rewards[LONG] < 2.5


def test_the_length_penalty_is_the_papers(trained, rollouts):
    trained({"reward": {"alpha": 0, "beta": 0}, "grpo.length_penalty": 16}, *RULES_ALONE)
    tokens = len(TOKENIZER.encode(LONG)) + 1
    assert rollouts[0][2][:3:2] == pytest.approx([0, -(0.5 * tokens / 16 - 0.5)])


def test_a_trainer_with_a_lower_limit_still_pays_nothing_for_what_it_cut(
    trained, rollouts, chat_model
):
    config = trained({"reward.credit_truncated": False}, *RULES_ALONE)
    roomy = Reward.from_config(config, {"grpo.trainer.max_completion_length": 1000})
    under_trl(roomy, chat_model, rollouts[0][0])
    assert rollouts[-1][2][:4] == [2.5, 2.5, 2.5, -7.5]


def test_a_run_stores_the_chosen_length_and_needs_its_data_no_more(trained, rollouts):
    pairs = [{"prompt": f"Q{n}", "chosen": "a b c d e", "rejected": "b"} for n in range(60)]
    data = ["--dataset", write_rows("pairs.jsonl", pairs)]
    trained({"reward.relative_length": 1}, *RULES_ALONE, *data)
    assert read_json("run/grpo/length.json")["characters"] == 5
    Path("pairs.jsonl").unlink()
    shutil.move("run", "moved")
    assert scored("moved/config.yaml", rollouts[0][0])[0] == pytest.approx(
        10 * 2 / (1 + 9 / 5) - 7.5
    )


def test_with_no_chosen_replies_the_first_rollout_stands_in(
    trained, rollouts, autorule, chat_model
):
    data = ["--dataset", write_rows("prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(200)])]
    config = trained(
        {"reward.relative_length": 1, "reward.include_thinking": True}, *RULES_ALONE, *data
    )
    mean = sum(len(each.replace(" ", "")) for each in REPLIES) / len(REPLIES)
    assert read_json("run/grpo/length.json")["characters"] == mean
    assert_parity(config, rollouts, autorule, chat_model)


@pytest.mark.parametrize(
    "key", ["reward.relative_length", "reward.credit_truncated", "grpo.length_penalty"]
)
def test_a_route_that_lacks_what_a_term_needs_refuses_it_by_name(key, autorule, serve, rules_file):
    server = serve(judge)
    settings = {"rules": rules_file, "judge": {"url": server.url, "startup_check": False}}
    config = write_rows("own.yaml", [Config.load(None, settings | {key: KEYS[key]}).changed()])
    assert key in autorule("score", "--config", config, "--input=replies.jsonl", expect=2).err
    for route in (
        lambda: Reward.from_config(config)([[user("Hi")]], [STUB]),
        lambda: compute_score("data", STUB, None, {"prompt": "Hi"}, str(Path(config).absolute())),
        lambda: Batcher(Reward.from_config(config)),
    ):
        with pytest.raises(UsageError, match=key):
            route()
    assert not server.requests
