import json
import re
from collections import Counter
from pathlib import Path

import pytest
import tiny
from conftest import free_port, read_json, read_rows, sets, write_rows
from servers import Http, between, chat_reply, last_message, reasoning_teacher, step_of

from autorule import RuleSet

RULES = "run/extract/rules.yaml"


@pytest.fixture
def extract(autorule):
    def run(server, *arguments, dataset="helpdesk", pairs=40, expect=0):
        command = ["extract", "--dataset", dataset, "--pairs", pairs, "--teacher-url", server.url]
        return autorule(*command, "--out", "run", *arguments, expect=expect)

    return run


def texts():
    return sorted(rule.text for rule in RuleSet.load(RULES).rules)


def overriding(step, answer):
    """The usual teacher, but for one step."""
    return lambda body: answer(body) if step_of(body) == step else reasoning_teacher(body)


def test_rules_come_from_the_chain_and_keep_their_pairs(extract, serve):
    result = extract(serve(reasoning_teacher))

    assert texts() == ["The reply apologises.", "The reply thanks the user."]
    rule_set = RuleSet.load(RULES)
    thanks = next(rule for rule in rule_set.rules if "thanks" in rule.text)
    chains = read_rows("run/extract/chains.jsonl")
    assert set(thanks.pairs) == {row["pair"] for row in chains if "thank" in row["chain"]}
    assert (rule_set.provenance.teacher, rule_set.provenance.source) == ("scripted", "chain")
    assert "The reply thanks the user." in result.out


def test_the_ablation_reads_the_explanation(extract, serve):
    extract(serve(reasoning_teacher), *sets(extract__source="explanation"))
    assert texts() == ["The reply is nice."]


def test_the_winner_is_shown_on_both_sides_and_named_rightly(extract, serve):
    rows = [{"prompt": f"Q{n}", "chosen": "thank you", "rejected": "go away"} for n in range(80)]
    server = serve(reasoning_teacher)
    extract(server, dataset=write_rows("pairs.jsonl", rows))

    asked = [last_message(body) for body in server.requests if step_of(body) == "reason"]
    winners = [re.search(r"preferred side (\w)", text)[1] for text in asked]
    assert min(Counter(winners)[side] for side in "AB") >= 10
    for text, winner in zip(asked, winners, strict=True):
        assert f'<side name="{winner}">\n<assistant>thank you' in text


@pytest.mark.parametrize(
    "reply",
    [
        chat_reply("Because.", reasoning="1 thank"),
        chat_reply("Because.", reasoning_content="1 thank"),
        chat_reply("<think>1 thank</think>Because."),
        chat_reply("1 thank\n</think>\nBecause."),
    ],
)
def test_reasoning_is_found_wherever_the_provider_puts_it(extract, serve, reply):
    extract(serve(overriding("reason", lambda _: reply)), pairs=2)
    row = read_rows("run/extract/chains.jsonl")[0]
    assert (row["chain"], row["explanation"]) == ("1 thank", "Because.")


def test_without_a_chain_the_explanation_is_used_and_recorded(extract, serve):
    result = extract(serve(overriding("reason", lambda _: chat_reply("It was nicer."))))
    assert "40 of 40 answers had no reasoning chain" in result.err
    assert RuleSet.load(RULES).provenance.source == "explanation"


def test_a_rerun_repeats_no_finished_call(extract, serve):
    def out_of_credit(body):
        return reasoning_teacher(body) if len(server.requests) <= 15 else Http(402)

    server = serve(out_of_credit)
    result = extract(server, *sets(teacher__concurrency=1), expect=1)
    assert "Add credit" in result.err
    with Path("run/extract/chains.jsonl").open("a") as file:
        file.write('{"pair": "cut off by a kil')

    second = serve(reasoning_teacher)
    extract(second)
    assert Counter(map(step_of, second.requests))["reason"] == 40 - 15

    third = serve(reasoning_teacher)
    assert "already finished" in extract(third).err
    assert third.requests == []


def test_a_finished_stage_names_what_changed(extract, serve):
    server = serve(reasoning_teacher)
    extract(server)
    assert "extract.pairs: 40 -> 41" in extract(server, pairs=41, expect=2).err


def test_without_out_each_new_result_is_the_next_version(autorule, serve):
    command = ["extract", "--dataset", "helpdesk", "--teacher-url", serve(reasoning_teacher).url]
    autorule(*command)
    first = Path("rules/helpdesk/v1.yaml").read_text()
    autorule(*command)
    assert not Path("rules/helpdesk/v2.yaml").exists()

    autorule(*command, *sets(extract__source="explanation"))
    second = RuleSet.load("rules/helpdesk/v2.yaml")
    assert (second.version, second.parent) == (2, RuleSet.load("rules/helpdesk/v1.yaml").hash)
    assert Path("rules/helpdesk/v1.yaml").read_text() == first


def test_five_thousand_candidates_merge_in_bounded_calls(extract, serve):
    def many(body):
        pair = between(last_message(body), "analysis")
        return chat_reply(
            json.dumps([f"The reply verb{n % 20} way{n} of {pair}" for n in range(125)])
        )

    def script(body):
        if step_of(body) == "reason":
            return chat_reply("Because.", reasoning=f"h{abs(hash(last_message(body)))}")
        return overriding("extract", many)(body)

    server = serve(script)
    extract(server, *sets(teacher__prompts="paper"))

    assert read_json("run/extract/stage.json")["counts"]["candidates"] == 5000
    merges = [between(last_message(b), "rules") for b in server.requests if step_of(b) == "merge"]
    assert max(len(listing.splitlines()) for listing in merges) <= 100
    assert len(merges) < 60
    assert [len(rule.pairs) for rule in RuleSet.load(RULES).rules] == [40] * 20


def test_too_many_rules_are_merged_harder(extract, serve):
    def merge(body):
        if "still too many" not in last_message(body):
            return reasoning_teacher(body)
        return chat_reply('[{"rule": "The reply is polite.", "from": [1, 2]}]')

    extract(serve(overriding("merge", merge)), *sets(extract__max_rules=1))
    assert texts() == ["The reply is polite."]


def test_a_merge_that_cannot_reach_the_limit_warns_and_keeps_all(extract, serve):
    result = extract(serve(reasoning_teacher), *sets(extract__max_rules=1))
    assert "above extract.max_rules" in result.err
    assert len(texts()) == 2


def test_rules_that_a_merge_forgets_are_kept(extract, serve):
    forgetful = chat_reply('[{"rule": "The reply says sorry.", "from": [1, 2]}]')
    extract(serve(overriding("merge", lambda _: forgetful)))
    assert texts() == [
        "The reply says sorry.",
        "The reply thanks the user warmly.",
        "The reply thanks the user.",
    ]


def test_sentences_copied_from_a_pair_never_reach_the_rule_file(extract, serve):
    secret = "The launch code is in the blue drawer under the stairs."
    rows = [{"prompt": f"Q{n}", "chosen": f"Hello. {secret}", "rejected": "No"} for n in range(9)]
    rules = [secret, "The reply says the code is in the blue drawer.", "The reply says hello."]
    server = serve(overriding("extract", lambda _: chat_reply(json.dumps(rules))))
    extract(server, dataset=write_rows("pairs.jsonl", rows))
    assert texts() == ["The reply says hello."]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (chat_reply("[]"), "No rules were found"),
        (chat_reply("I would rather not."), "holds no list of rules"),
        (chat_reply(None, "length", reasoning="Hmm"), "raise teacher.max_tokens"),
        ({"choices": []}, "not a chat completion"),
    ],
)
def test_no_rules_is_an_error(extract, serve, reply, message):
    result = extract(serve(overriding("extract", lambda _: reply)), pairs=4, expect=1)
    assert message in result.err
    assert not Path(RULES).exists()


def test_a_few_failures_are_counted(extract, serve):
    def script(body):
        unlucky = last_message(body) == last_message(server.requests[0])
        return Http(400, {"error": "too long"}) if unlucky else reasoning_teacher(body)

    server = serve(script)
    assert "1 of 40 reason calls failed" in extract(server).err
    assert read_json("run/extract/stage.json")["counts"]["failed_reason"] == 1


def test_the_key_is_sent_but_never_shown_or_stored(extract, serve, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "sk-secret")
    server = serve(lambda _: Http(401, {"error": "sk-secret is wrong"}))
    result = extract(server, *sets(teacher__api_key_env="TEACHER_KEY"), expect=1)

    assert set(server.authorizations) == {"Bearer sk-secret"}
    assert "teacher.api_key_env" in result.err
    stored = "".join(path.read_text() for path in Path("run").rglob("*.*"))
    assert "sk-secret" not in result.err + stored


def test_an_unreachable_teacher_gives_the_fix(autorule):
    url = f"http://127.0.0.1:{free_port()}/v1"
    result = autorule("extract", "--dataset", "helpdesk", "--teacher-url", url, expect=1)
    assert f"Cannot reach the teacher at {url}" in result.err
    assert "--teacher-url" in result.err


def test_a_small_teacher_sees_differences_and_merges_by_subject(extract, serve):
    def script(body):
        task, text = body["messages"][0]["content"], last_message(body)
        if "compared" in task:
            return chat_reply(f"The reply {text.split(chr(34))[1]}")
        if "Turn a note" in task:
            wordings = {"ta.": "is grateful", "cheers.": "gives thanks", "oops.": "is odd"}
            return chat_reply(f"- The reply {wordings[text.split()[-1]]}.")
        return chat_reply("oddity" if "odd" in text else "Gratitude")

    extras = ["ta."] * 3 + ["cheers."] * 2 + ["oops."]
    rows = [
        {"prompt": f"Q{n}", "chosen": f"Press it. {extra}", "rejected": "Press it."}
        for n, extra in enumerate(extras)
    ]
    server = serve(script, id="Tiny-360M-Instruct")
    everything = sets(data__select_share=0, data__test_share=0)
    result = extract(server, *everything, dataset=write_rows("pairs.jsonl", rows))

    assert "small teacher gives weak rules" in result.err
    assert "Press it" not in json.dumps(server.requests)
    (rule,) = RuleSet.load(RULES).rules
    assert (rule.text, len(rule.pairs)) == ("The reply is grateful.", 5)


def test_a_teacher_in_this_process(autorule):
    teacher = tiny.save_parrot("parrot-1M", "- The reply is kind.")
    autorule("extract", "--dataset", "helpdesk", "--pairs", 3, "--teacher", teacher, "--out", "run")
    assert texts() == ["The reply is kind."]


@pytest.mark.parametrize(
    "verdict", ["Label: mistaken", "**Label:** Mistaken.", '"Label: mistaken"']
)
def test_a_disputed_pair_is_listed_and_gives_no_rules(extract, serve, verdict):
    def script(body):
        if "sorry" in re.search(r"<side.*</side>", last_message(body), re.DOTALL)[0]:
            return chat_reply(f"Why: it grovels.\n{verdict}", reasoning="1 sorry")
        return chat_reply("Why: it thanks.\nLabel: sound", reasoning="2 thank. Label: mistaken?")

    replies = ["I thank you"] * 7 + ["So sorry"] * 2
    rows = [{"prompt": f"Q{n}", "chosen": r, "rejected": "No"} for n, r in enumerate(replies)]
    everything = sets(data__select_share=0, data__test_share=0)
    server = serve(overriding("reason", script))
    result = extract(server, *everything, dataset=write_rows("pairs.jsonl", rows))

    assert texts() == ["The reply thanks the user."]
    assert "disputes 2 of 9 labels" in result.err
    listed = read_rows("run/extract/disputed.jsonl")
    assert [(row["chosen"][0]["content"], row["why"]) for row in listed] == [
        ("So sorry", "Why: it grovels.")
    ] * 2
    origin = RuleSet.load(RULES).provenance
    assert (origin.answers, origin.chains, origin.disputed) == (9, 9, 2)


def test_the_teacher_is_not_shown_a_replys_thinking(extract, serve):
    rows = [{"prompt": "Q", "chosen": "<think>Secret</think>I thank you", "rejected": "No"}]
    everything = sets(data__select_share=0, data__test_share=0)
    server = serve(reasoning_teacher)
    extract(server, *everything, dataset=write_rows("pairs.jsonl", rows))
    assert "Secret" not in json.dumps(server.requests)


def test_the_merge_sees_each_rules_support(extract, serve):
    server = serve(reasoning_teacher)
    extract(server)
    rows = read_rows("run/extract/candidates.jsonl")
    listing = next(last_message(body) for body in server.requests if step_of(body) == "merge")
    for text, count in Counter(text for row in rows for text in row["rules"]).items():
        assert f"{text} ({count} pairs)" in listing


def test_rules_that_mean_alike_share_a_batch_whatever_their_first_letter(extract, serve):
    alike = [["a", "z"], ["b", "y"], ["c", "x"]]
    rules = [f"The reply {letter}." for pair in alike for letter in pair]
    teacher = serve(overriding("extract", lambda _: chat_reply(json.dumps(rules))))
    embedder = tiny.save_embedder("embedder", alike)
    extract(teacher, *sets(extract__merge_batch=2, extract__embedder=embedder), pairs=1)

    listings = [
        between(last_message(b), "rules") for b in teacher.requests if step_of(b) == "merge"
    ]
    assert sorted(re.findall(r"reply (\w)", listing) for listing in listings) == alike


def test_without_its_embedder_the_merge_warns_and_goes_on(extract, serve):
    settings = sets(extract__merge_batch=2, extract__embedder="./absent")
    assert "alphabetical batches" in extract(serve(reasoning_teacher), *settings).err
    assert len(texts()) == 2


@pytest.mark.parametrize(("least", "kept"), [(None, ["a"]), (0.95, ["a", "b"])])
def test_a_rule_far_from_the_merged_wording_stays_apart(extract, serve, least, kept):
    rules = {letter: f"The reply {letter} {letter} {letter}." for letter in "abz"}

    def teacher(body):
        if step_of(body) == "extract":
            return chat_reply(json.dumps(list(rules.values())))
        if step_of(body) == "merge":
            return chat_reply(json.dumps([{"rule": rules["a"], "from": [1, 2, 3]}]))
        return reasoning_teacher(body)

    embedder = tiny.save_embedder("embedder", [["a", "z"], ["b", "y"]])
    settings = sets(extract__embedder=embedder, extract__min_similarity=least)
    extract(serve(teacher), *settings, pairs=1)
    assert sorted(texts()) == [rules[letter] for letter in kept]


def test_a_merged_rule_takes_a_wording_with_one_quality(extract, serve):
    def teacher(body):
        if step_of(body) == "extract":
            return chat_reply('["The reply asks and probes.", "The reply enquires."]')
        if step_of(body) == "merge":
            return chat_reply('[{"rule": "The reply asks and probes.", "from": [1, 2]}]')
        return reasoning_teacher(body)

    extract(serve(teacher))
    assert texts() == ["The reply enquires."]


def test_two_qualities_are_not_merged_into_one_rule(extract, serve):
    glued = chat_reply('[{"rule": "The reply apologises and thanks.", "from": [1, 3]}]')
    extract(serve(overriding("merge", lambda _: glued)))
    assert len(texts()) == 4
    assert not any(" and " in text for text in texts())


@pytest.mark.parametrize(
    ("first", "kept"),
    [("The reply apologises.", ["thanks"]), ("The reply apologises and asks.", ["asks", "thanks"])],
)
def test_only_a_compound_rule_lends_its_pairs_to_two_merged_rules(extract, serve, first, kept):
    def teacher(body):
        if step_of(body) == "extract":
            return chat_reply(json.dumps([first, "The reply is grateful."]))
        if step_of(body) != "merge":
            return reasoning_teacher(body)
        groups = [("The reply thanks.", [1, 2]), ("The reply asks.", [1])]
        return chat_reply(json.dumps([{"rule": rule, "from": of} for rule, of in groups]))

    extract(serve(teacher))
    assert sorted(texts()) == [f"The reply {verb}." for verb in kept]


def test_contradictions_are_flagged(autorule, extract, serve):
    extract(serve(overriding("contradict", lambda _: chat_reply("[[2, 1], [1, 2]]"))))
    rule_set = RuleSet.load(RULES)
    assert rule_set.provenance.contradictions == (tuple(rule.id for rule in rule_set.rules),)
    assert autorule("rules", "show", RULES).out.count("contradicts") == 1


def test_a_failed_check_for_contradictions_loses_no_rules(extract, serve):
    result = extract(serve(overriding("contradict", lambda _: chat_reply("[[1, 7]]"))))
    assert "1 of 1 contradict calls failed" in result.err
    assert len(texts()) == 2


def test_the_papers_recipe_keeps_the_papers_procedure(extract, serve):
    server = serve(reasoning_teacher)
    extract(server, "--config=paper.yaml", "--teacher=scripted")
    assert set(map(step_of, server.requests)) == {"reason", "extract", "merge"}
    assert not re.search(r"Label:|pairs\)", json.dumps(server.requests))


def test_edited_prompts_are_used(autorule, extract, serve):
    autorule("init", ".")
    prompt = Path("prompts/reasoning/reason.jinja")
    prompt.write_text(prompt.read_text().replace("Work out why.", "Mind the tone."))
    autorule("init", ".")
    server = serve(reasoning_teacher)
    extract(server)
    assert "Mind the tone." in last_message(server.requests[0])
