"""Hosted providers' addresses, refusals and limits, each as a mock of its documented reply."""

import json
from pathlib import Path

import pytest
from conftest import BARE_JUDGE_FLAGS, read_json, read_rows, sets, write_rows
from servers import Http, chat_judge, chat_reply, last_message, reasoning_teacher, step_of

from autorule import RuleSet

ROWS = [{"prompt": "Hi", "response": text} for text in ("alpha beta", "beta", "gamma")]
SCORES = [1, 0.5, 0]


def refusal(status, message, **fields):
    return Http(status, {"error": {"message": message, **fields}})


@pytest.fixture
def score(autorule, rules_file):
    def run(url, *arguments, expect=0):
        files = ["--rules", rules_file, "--input", write_rows("rows.jsonl", ROWS)]
        flags = ["--judge-url", url, "--set=judge.concurrency=1", *BARE_JUDGE_FLAGS]
        return autorule("score", *files, *flags, *arguments, expect=expect)

    return run


def scores(result):
    return [row["score"] for row in result.rows]


def test_geminis_address(score, serve):
    server = serve(chat_judge)
    server.listing = {"data": [{"id": "models/gemini-flash"}]}
    result = score(server.url.replace("/v1", "/v1beta/openai/"), "--judge=gemini-flash")
    assert scores(result) == SCORES
    assert set(server.paths) == {"/v1beta/openai/chat/completions"}
    assert "Warning" not in result.err


@pytest.mark.parametrize("route", ["", "/chat/completions"])
def test_classic_azures_address_and_key(score, serve, monkeypatch, route):
    monkeypatch.setenv("KEY", "secret")
    server, deployment = serve(chat_judge), "/openai/deployments/mine"
    server.listing = refusal(404, "Resource not found")
    url = server.url.replace("/v1", f"{deployment}{route}?api-version=2024-10-21")
    assert scores(score(url, *sets(judge__api_key_env="KEY"))) == SCORES
    assert set(server.paths) == {f"{deployment}/chat/completions?api-version=2024-10-21"}
    assert server.headers[-1]["api-key"] == "secret"


def test_a_key_in_the_address_is_still_refused(score, serve):
    result = score(serve(chat_judge).url + "?api-version=1&key=secret", expect=2)
    assert "keep secrets out" in result.err


@pytest.mark.parametrize(
    "thinking", [[{"type": "text", "text": "1 thank"}], "1 thank"], ids=["parts", "text"]
)
def test_thinking_inside_the_content_reaches_the_extract_step(autorule, serve, thinking):
    content = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Nicer."}]
    server = serve(
        lambda b: chat_reply(content) if step_of(b) == "reason" else reasoning_teacher(b)
    )
    autorule("extract", "--dataset=helpdesk", "--pairs=1", "--teacher-url", server.url, "--out=run")
    assert "<analysis>\n1 thank\n</analysis>" in last_message(server.requests[1])
    assert read_rows("run/extract/chains.jsonl")[0]["explanation"] == "Nicer."


def test_a_judge_with_a_minimum_token_limit(score, serve):
    too_low = refusal(400, "Invalid 'max_output_tokens': below minimum value. Expected >= 16")
    server = serve(lambda body: too_low if body["max_tokens"] < 16 else chat_judge(body))
    assert scores(score(server.url)) == SCORES
    assert [body["max_tokens"] for body in server.requests] == [4, *[16] * 6]


@pytest.mark.parametrize(
    "cut",
    [
        chat_reply(None, "length", reasoning_content="Let me"),
        chat_reply("<think>Let me", "length"),
        chat_reply("", "length"),
        refusal(400, "Could not finish the message because max_tokens was reached."),
    ],
)
def test_a_judge_that_always_thinks(score, serve, cut):
    def thinker(body):
        verdict = chat_judge(body)["choices"][0]["message"]["content"]
        reply = chat_reply(f"<think>Yes or no?\nYes\n</think>\n**{verdict}**")
        first = {"token": "<think>", "logprob": 0}
        reply["choices"][0]["logprobs"] = {"content": [{"top_logprobs": [first]}]}
        return reply if body["max_tokens"] > 500 else cut

    server = serve(thinker)
    assert scores(score(server.url)) == SCORES
    assert len(server.requests) == 2 + 6
    assert (
        "No row could be scored"
        in score(server.url, *sets(judge__thinking_tokens=99), expect=1).err
    )


def test_a_moderated_input_fails_alone(score, serve):
    metadata = {"reasons": ["violence"], "flagged_input": "invalid model temperature logprobs"}
    flagged = refusal(403, "This model requires moderation", code=403, metadata=metadata)
    server = serve(lambda body: flagged if "gamma" in last_message(body) else chat_judge(body))
    result = score(server.url)
    assert scores(result) == [1, 0.5, None]
    assert "moderation" in json.dumps(result.rows[2]["missing"])


def test_forbidden_log_probabilities_are_done_without(score, serve):
    forbidden = refusal(403, "You are not allowed to request logprobs from this model")
    server = serve(lambda body: forbidden if "logprobs" in body else chat_judge(body))
    assert scores(score(server.url)) == SCORES


def test_a_key_that_may_chat_but_not_list_models(score, serve):
    server = serve(lambda b: chat_judge(b) if b["messages"] else refusal(400, "Empty messages"))
    server.listing = refusal(401, "Missing scopes: api.model.read")
    assert scores(score(server.url, "--judge=mine")) == SCORES
    assert "Name the model" in score(server.url, expect=2).err


def test_a_bad_key_still_stops_training_before_it_starts(train, serve):
    server = serve(lambda _: refusal(401, "Incorrect API key"))
    server.listing = refusal(401, "Incorrect API key")
    result = train("--judge=mine", "--judge-url", server.url, expect=1)
    assert "Export a valid key" in result.err
    assert not Path("run/sft").exists()


def test_a_server_that_lists_only_another_model_is_noticed(score, serve):
    result = score(serve(chat_judge, id="tiny.gguf").url, "--judge=big-model")
    assert "lists only tiny.gguf, but the judge is named big-model" in result.err


@pytest.mark.parametrize("config", ["grpo.yaml", "tiny.yaml"])
def test_a_served_evaluator_is_not_given_the_cross_encoders_name(
    autorule, serve, tiny_config, config
):
    policy, evaluator = (
        serve(lambda _: chat_reply("Hello")),
        serve(lambda _: chat_reply("A"), id="real"),
    )
    extras = sets(evaluator__extra_body={"top_k": 1}, eval__extra_body={"top_k": 2}, device="cpu")
    served = ["--policy", policy.url, "--evaluator-url", evaluator.url]
    autorule("eval", "--config", config, "--prompts=helpdesk", *served, *extras, "--out=run")
    assert {(body["model"], body["top_k"]) for body in evaluator.requests} == {("real", 1)}
    assert {body["top_k"] for body in policy.requests} == {2}
    assert read_json("run/eval/metrics.json")["evaluator"]["name"] == "real"


def test_an_extra_body_is_sent_and_gets_verdicts_of_its_own(score, serve):
    server, cached = serve(chat_judge), "--set=judge.cache=true"
    score(server.url, cached)
    extra = {"reasoning": {"effort": "none"}, "logprobs": None, "top_logprobs": None}
    score(server.url, cached, *sets(judge__extra_body=extra))
    assert server.requests[-1].keys() == {
        "model",
        "messages",
        "max_tokens",
        "temperature",
        "reasoning",
    }
    assert (
        "set by AutoRule"
        in score(server.url, *sets(judge__extra_body={"stream": True}), expect=2).err
    )


@pytest.mark.parametrize(
    ("owner", "budget"), [("vllm", "thinking_token_budget"), ("llamacpp", "thinking_budget_tokens")]
)
def test_a_served_teacher_thinks_in_the_reason_step_alone(autorule, serve, owner, budget):
    server = serve(reasoning_teacher, owned_by=owner)
    extra = {"chat_template_kwargs": {"mine": 1}}
    settings = sets(teacher__thinking_tokens=300, teacher__extra_body=extra)
    autorule("extract", "--dataset=helpdesk", "--pairs=12", "--teacher-url", server.url, *settings)
    assert {step_of(body) for body in server.requests} == {
        "reason",
        "extract",
        "merge",
        "contradict",
    }
    for body in server.requests:
        thinks = step_of(body) == "reason"
        assert body["chat_template_kwargs"] == {"enable_thinking": thinks, "mine": 1}
        assert body.get(budget) == (300 if thinks else None)


@pytest.mark.parametrize("can_continue", [True, False])
def test_llama_cpp_is_made_to_think_where_the_model_skips_it(autorule, serve, can_continue):
    def teacher(body):
        if body.get("continue_final_message"):
            asked = {"messages": body["messages"][:-1]}
            return reasoning_teacher(asked) if can_continue else Http(400)
        return chat_reply("It was nicer.") if step_of(body) == "reason" else reasoning_teacher(body)

    url = serve(teacher, owned_by="llamacpp").url
    autorule("extract", "--dataset=helpdesk", "--pairs=12", "--teacher-url", url, "--out=run")
    origin = RuleSet.load("run/extract/rules.yaml").provenance
    assert (origin.answers, origin.chains) == (12, 12 * can_continue)
