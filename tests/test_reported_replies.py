"""The replies and provider answers that users reported, each with its right result."""

import json
from pathlib import Path

import tiny
from conftest import BARE_JUDGE, REPOSITORY, read_json, read_rows, sets
from servers import chat_judge, chat_reply, last_message, reasoning_teacher, step_of

from autorule import Reward
from autorule.core.chat import ChatEncoder
from autorule.data import to_response

INPUTS = REPOSITORY / "tests/inputs"


def test_only_the_answer_after_a_think_block_is_judged(autorule, serve):
    Path("rules.txt").write_text("The reply says hank.\n")
    flags = ["--judge-url", serve(chat_judge).url, "--input", INPUTS / "replies/think-block.jsonl"]
    assert [row["score"] for row in autorule("score", "--rules=rules.txt", *flags).rows] == [
        0,
        0,
        1,
    ]


def test_a_rollout_that_ends_with_a_tool_result_spares_its_batch():
    reward = Reward.from_rules([{"text": "Seven.", "check": {"contains": "seven"}}])
    assert reward(["Q"] * 2, read_json(INPUTS / "replies/ends-with-tool-result.json")) == [
        2.5,
        -7.5,
    ]


def test_turn_markers_in_a_reply_open_no_turn():
    tokenizer = tiny.chat_tokenizer()
    tokenizer.add_tokens(["<|person|>", "<|helper|>"])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|person|>' if m.role == 'user' else '<|helper|>' }}"
        "{{ m.content }}{% endfor %}"
    )
    rows = read_rows(INPUTS / "replies/turn-markers.jsonl")
    conversations = [to_response(row["prompt"], row["response"], "").messages for row in rows]
    tokens = [ChatEncoder(tokenizer).encode(each, for_reply=False) for each in conversations]
    assert [each.count(tokenizer.convert_tokens_to_ids("<|person|>")) for each in tokens] == [1, 2]


def test_thinking_parts_reach_the_extract_step(autorule, serve):
    parts = read_json(INPUTS / "providers/thinking-parts.json")
    answers = {"reason": chat_reply(parts), "extract": chat_reply(json.dumps(["It is kind."]))}
    server = serve(lambda body: answers.get(step_of(body)) or reasoning_teacher(body))
    autorule("extract", "--dataset=helpdesk", "--teacher-url", server.url, *sets(extract__pairs=2))
    asked = [last_message(body) for body in server.requests if step_of(body) == "extract"]
    assert {"shows gratitude" in text for text in asked} == {True}


def test_a_chinese_sentence_has_words_and_its_cut_is_caught(serve):
    sentence = (INPUTS / "providers/chinese-sentence.txt").read_text().strip()
    brief = Reward.from_rules([{"text": "Brief.", "check": {"max_words": 10}}])
    assert brief.score(["Q"], [sentence])[0]["score"] == 0

    server = serve(lambda _: {**chat_reply("Yes"), "usage": {"prompt_tokens": 4096}})
    settings = {**BARE_JUDGE, "judge.max_tokens": 50_000}
    reward = Reward.from_rules(["It helps."], judge_url=server.url, overrides=settings)
    assert "cut it" in str(reward.score([(sentence * 500)[:12_800]], ["好"])[0]["missing"])
