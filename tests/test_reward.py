import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from conftest import BARE_JUDGE, read_json, sets, write_rows
from servers import Http, chat_judge, last_message
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations import deepspeed

from autorule import AutoRuleError, Reward, UsageError
from autorule.core.config import DataConfig
from autorule.data import load_splits
from autorule.reward.model import RewardEncoder

REPLIES = ["alpha beta", "alpha", "Open the menu, alpha.", "no", "Thank you, beta", "beta beta"]
PROMPTS = ["How do I reset it?"] * len(REPLIES)


@pytest.fixture
def reward_with(serve, rules_file):
    def build(script=chat_judge, **settings):
        overrides = {key.replace("__", "."): value for key, value in settings.items()}
        base = {"rules": rules_file, "judge.url": serve(script).url, "dtype": "float32"}
        return Reward.from_config(overrides=base | BARE_JUDGE | overrides)

    return build


def raw_scores(folder, prompts, replies):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = AutoTokenizer.from_pretrained(folder)(
        prompts, replies, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return model(**inputs).logits[:, 0].numpy()


def select_scores(folder, side):
    pairs = load_splits(DataConfig(source="helpdesk"), seed=0).select.pairs
    replies = [getattr(pair, side)[0].text for pair in pairs]
    return raw_scores(folder, [pair.prompt[0]["content"] for pair in pairs], replies)


@pytest.mark.parametrize("floor", [None, 0.2])
def test_the_formula(reward_with, cross_encoder, floor):
    reward = reward_with(
        reward_model__model=cross_encoder, data__source="helpdesk", reward__floor=floor
    )

    chosen, rejected = (select_scores(cross_encoder, side) for side in ("chosen", "rejected"))
    held_out = np.concatenate([chosen, rejected])
    pairs = load_splits(DataConfig(source="helpdesk"), seed=0).train.pairs[:30]
    prompts = [pair.prompt[0]["content"] for pair in pairs]
    endings = ["", " alpha", " alpha beta"] * 10
    replies = [pair.chosen_response.text + end for pair, end in zip(pairs, endings, strict=True)]
    rule_means = np.array([0, 0.5, 1] * 10)
    raw = raw_scores(cross_encoder, prompts, replies)
    counts = raw > np.quantile(chosen, 0.2) if floor else 1
    expected = (raw - held_out.mean()) / held_out.std() + 10 * rule_means * counts - 7.5

    assert reward(prompts=prompts, completions=replies) == pytest.approx(expected, abs=1e-3)
    assert [row["reward"] for row in reward.score(prompts, replies)] == pytest.approx(
        expected, abs=1e-3
    )
    if floor:
        assert set(counts[rule_means > 0]) == {True, False}


def test_a_failed_judge_gives_none_even_beside_a_reward_model(reward_with, cross_encoder):
    reward = reward_with(lambda _: Http(400), reward_model__model=cross_encoder)
    for _ in range(2):
        assert reward(prompts=["a", "a"], completions=["b", ""])[0] is None
    with pytest.raises(AutoRuleError, match="failed on 3 batches in a row"):
        reward(prompts=["a", "a"], completions=["b", ""])


@pytest.mark.parametrize("pad_token_id", [0, 2, None], ids=["pad", "pad-is-end-of-turn", "no-pad"])
def test_a_score_does_not_depend_on_its_batch(reward_with, pad_token_id):
    settings = {"classifier": True, "num_labels": 1, "pad_token_id": pad_token_id}
    reward = reward_with(
        reward_model__model=tiny.save("rm", tiny.chat_tokenizer(), "llama", **settings)
    )
    alone = [reward(prompts=PROMPTS[:1], completions=[reply])[0] for reply in REPLIES]
    assert reward(prompts=PROMPTS, completions=REPLIES) == pytest.approx(alone, abs=1e-4)


def test_the_reward_model_works_while_a_remote_judge_does(reward_with, cross_encoder):
    both_working = threading.Barrier(2, timeout=60)

    def script(body):
        if "says alpha" in last_message(body):
            both_working.wait()
        return chat_judge(body)

    reward = reward_with(script, reward_model__model=cross_encoder, judge__retries=0)
    read = reward.model.read
    reward.model.read = lambda responses: (both_working.wait(), read(responses))[1]
    assert reward(prompts=["a"], completions=["alpha"]) != [None]


def test_long_and_empty_replies_are_scored(reward_with, cross_encoder):
    reward = reward_with(reward_model__model=cross_encoder, reward_model__max_tokens=32)
    values = reward(prompts=["why " * 3000, "why"], completions=["so " * 3000, ""])
    assert np.isfinite(values).all()


def test_a_plain_language_model_is_not_a_reward_model(reward_with, chat_model):
    with pytest.raises(UsageError, match="not a reward model"):
        reward_with(reward_model__model=chat_model)


def test_the_floor_needs_pairs(reward_with, cross_encoder):
    with pytest.raises(UsageError, match=r"reward\.floor=null"):
        reward_with(reward_model__model=cross_encoder, reward__floor=0.3)


def test_a_head_that_the_weights_lack_is_refused(reward_with, chat_model):
    shutil.copytree(chat_model, "rm")
    config = read_json("rm/config.json")
    config |= {"architectures": ["LlamaForSequenceClassification"], "id2label": {0: "score"}}
    Path("rm/config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="no trained head"):
        reward_with(reward_model__model="rm")


def test_a_lora_reward_model_reloads_with_its_head(reward_with, train):
    train("--stage=rm", *sets(rm={"base": None, "lora": {"rank": 2}}))
    whole, adapter = (
        reward_with(reward_model__model=f"run/rm/{name}")(prompts=PROMPTS, completions=REPLIES)
        for name in ("model", "adapter")
    )
    assert adapter == pytest.approx(whole, abs=1e-4)


def test_an_incomplete_copy_lacks_words_of_the_longest_sentence_and_loses(train, monkeypatch):
    seen, encode = [], RewardEncoder.encode
    monkeypatch.setattr(RewardEncoder, "encode", lambda *a: seen.append(a[1].text) or encode(*a))
    whole = "Thank you. Go up two flights, then turn left. Bye."
    rows = [{"prompt": f"Q{n}", "chosen": whole, "rejected": "No."} for n in range(60)]
    rows += [{"prompt": f"R{n}", "chosen": "Too short.", "rejected": "No."} for n in range(9)]
    flags = sets(rm__trainer__max_steps=1, rm__incomplete_share=1)
    said = train("--stage=rm", "--dataset", write_rows("pairs.jsonl", rows), *flags).err
    trained = seen[: 2 * read_json("run/rm/stage.json")["counts"]["rows"]]
    pairs = list(zip(trained[::2], trained[1::2], strict=True))
    copies = [(better, worse) for better, worse in pairs if worse != "No."]
    assert len(copies) == pairs.count((whole, "No."))
    assert f"and {len(copies)} made from them" in said
    assert {better for better, _ in copies} == {whole}
    assert {worse.removeprefix("Thank you. ").removesuffix(". Bye.") for _, worse in copies} == {
        "Go up, then turn left", "Go up turn left", "Go up two turn left", "Go up two left",
        "Go up two flights left", "Go up two flights", "Go up two flights, then",
    }  # fmt: skip


def test_a_chosen_reply_beats_another_prompts_unless_they_are_alike(train, monkeypatch):
    seen, encode = [], RewardEncoder.encode
    monkeypatch.setattr(RewardEncoder, "encode", lambda *a: seen.append(a[1]) or encode(*a))
    rows = [
        {"prompt": f"Q{n}", "chosen": chosen, "rejected": "No."}
        for n in range(60)
        for chosen in (f"A{n}", "Yes.")
    ]
    flags = sets(rm__trainer__max_steps=1, rm__mismatched_share=1)
    train("--stage=rm", "--dataset", write_rows("pairs.jsonl", rows), *flags)
    trained = seen[: 2 * read_json("run/rm/stage.json")["counts"]["rows"]]
    pairs = list(zip(trained[::2], trained[1::2], strict=True))
    given = [better for better, worse in pairs if worse.text == "No."]
    made = [(better, worse) for better, worse in pairs if worse.text != "No."]
    assert len(given) / 3 < len(made) < len(given) * 2 / 3  # Half of the draws are "Yes."
    for better, worse in made:
        assert better in given
        assert worse.prompt == better.prompt
        assert worse not in given
        assert worse.text in {each.text for each in given}


def test_a_served_reward_model_sees_one_start_token_and_scores_the_same(reward_with, serve):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template = "<|pad|>" + tiny.CHAT_TEMPLATE
    tokenizer.bos_token, tokenizer.add_bos_token = "<|pad|>", True
    folder = tiny.save("rm", tokenizer, "llama", classifier=True, num_labels=1)
    assert AutoTokenizer.from_pretrained(folder)("a").input_ids[0] == 0
    model = AutoModelForSequenceClassification.from_pretrained(folder)

    def classify(body):
        if "poison" in tokenizer.decode(body["input"]):
            return Http(400)
        score = model(torch.tensor([body["input"]])).logits[0]
        return {
            "data": [{"probs": (score.sigmoid() if body["use_activation"] else score).tolist()}]
        }

    server = serve(classify)
    served = reward_with(reward_model__model=folder, reward_model__url=server.url)
    here = reward_with(reward_model__model=folder)(prompts=PROMPTS, completions=REPLIES)
    assert served(prompts=PROMPTS, completions=REPLIES) == pytest.approx(here, abs=1e-4)
    assert {body["input"].count(0) for body in server.requests} == {1}
    assert served(prompts=["a"], completions=["poison"]) == [None]


def test_the_reward_model_loads_outside_zero_3(reward_with, cross_encoder):
    class Zero3:
        config = ({"zero_optimization": {"stage": 3}},)

        def is_zero3(self):
            return True

    deepspeed.set_hf_deepspeed_config(active := Zero3())
    try:  # Inside it, loading would import deepspeed and fail.
        reward = reward_with(reward_model__model=cross_encoder)
        assert deepspeed.deepspeed_config() is active.config
    finally:
        deepspeed.unset_hf_deepspeed_config()
    assert reward(prompts=["a"], completions=["b"]) != [None]
