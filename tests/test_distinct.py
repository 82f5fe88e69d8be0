"""Groups that are sampled without replacement, and steps that share their prefixes."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from conftest import RULES_ALONE, read_rows, same_weights, sets
from servers import chat_judge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from trl.trainer import add_fused_lm_head

from autorule.reward import formula
from autorule.training.distinct import Draw, sample, weights
from autorule.training.sharing import share_prefixes

END = 0
COLD = 0.25  # A temperature at which a tiny model finds some full stops likely, and others not.


def policy(kind="llama", tokens=4):
    torch.manual_seed(0)
    shape = tiny.SHAPE | {"num_key_value_heads": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model(kind, vocab_size=tokens, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


def settings(**changes):
    usual = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "max_new_tokens": 3}
    return GenerationConfig(do_sample=True, eos_token_id=[END], **usual | changes)


@torch.no_grad()
def log_probs(model, prompt, reply, temperature=1):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_group_is_drawn_as_from_an_urn(kind):
    model, prompts, draws = policy(kind), ([1, 2, 3, 1, 2], [3]), 2000
    wanted = [(prompt, 2) for prompt in prompts for _ in range(draws)]
    with torch.no_grad():
        drawn = [*itertools.chain(*sample(model, wanted, settings(temperature=1.5)))]
    found = [tuple(each.tokens) for each in drawn]
    every = itertools.product(range(4), repeat=3)
    possible = {each[: each.index(END) + 1] if END in each else each for each in every}

    for at, prompt in enumerate(prompts):
        own = found[2 * draws * at : 2 * draws * (at + 1)]
        assert all(first != second for first, second in zip(own[::2], own[1::2], strict=True))
        p = {each: float(log_probs(model, prompt, [*each], 1.5).sum().exp()) for each in possible}
        claimed = [each.probability for each in drawn[2 * draws * at :][: len(own)]]
        assert claimed == pytest.approx([p[each] for each in own], rel=1e-3)
        second = {b: sum(p[a] * p[b] / (1 - p[a]) for a in p if a != b) for b in p}
        for expected, counts in ((p, Counter(own[::2])), (second, Counter(own[1::2]))):
            for reply, share in expected.items():
                error = ((share * draws + 1) * (1 - share)) ** 0.5
                assert counts[reply] == pytest.approx(share * draws, abs=4 * error)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_where_the_settings_allow_one_reply_it_fills_the_group(cut):
    model, prompt = policy(tokens=50), [1, 2, 3]
    greedy = model.generate(
        torch.tensor([prompt]), max_new_tokens=9, eos_token_id=END, repetition_penalty=2.0
    )
    with torch.no_grad():
        [found] = sample(
            model, [(prompt, 3)], settings(max_new_tokens=9, repetition_penalty=2, **cut)
        )
    assert [each.tokens for each in found] == greedy[:, len(prompt) :].tolist() * 3
    assert weights(found) == [3, 0, 0]


@pytest.mark.parametrize("seed", range(8))
def test_shared_prefixes_change_no_log_probability_or_gradient(seed):
    def scored(model):
        add_fused_lm_head(model, temperature=0.8, outputs=("log_probs", "entropy"))
        model.model.norm.register_forward_hook(lambda _, __, out: computed.append(out.numel()))
        output = model(input_ids=tokens, attention_mask=mask, labels=labels, fused_lm_head=True)
        (output.log_probs * advantages).sum().backward()
        return [output.log_probs, output.entropy, *(each.grad for each in model.parameters())]

    plain, sharing, computed = policy(), policy(), []
    share_prefixes(sharing)
    torch.manual_seed(seed)
    prompts = torch.randint(4, (3, 8)).repeat(4, 1)
    tokens, columns = torch.cat([prompts, torch.randint(2, (12, 5))], dim=1), torch.arange(13)
    mask = (columns >= torch.randint(5, (3, 1)).repeat(4, 1)) & (
        columns < torch.randint(8, 14, (12, 1))
    )
    labels, advantages = tokens.masked_fill(~mask | (columns < 8), -100), torch.randn(12, 1)

    torch.testing.assert_close(scored(sharing), scored(plain), atol=1e-4, rtol=1e-3)
    assert computed[0] < computed[1] * 2 / 3


DISTINCT = {"grpo__distinct": True, "grpo__lora": {"rank": 2}, "reward__fluency": 0.5}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fluency_is_under_the_policy_before_training(train, chat_model, monkeypatch, dtype):
    def reward(verdicts, raw, rollouts, c):
        scores = real(verdicts, raw, rollouts, c)
        if rollouts:
            bonuses.extend(scores.reward - real(verdicts, raw, None, c).reward)
        return scores

    def recording(model, wanted, settings):
        groups = sample(model, wanted, settings)
        for (prompt, _), group in zip(wanted, groups, strict=True):
            drawn.extend((prompt, each.tokens) for each in group)
        return groups

    real, bonuses, drawn = formula.reward, [], []
    monkeypatch.setattr(formula, "reward", reward)
    monkeypatch.setattr("autorule.training.distinct.sample", recording)
    hasty = {"learning_rate": 0.1, "temperature": 0.5, "gradient_checkpointing": True}
    train(*RULES_ALONE, *sets(**DISTINCT, grpo__trainer=hasty, dtype=dtype))

    start = AutoModelForCausalLM.from_pretrained(chat_model)
    margins = [log_probs(start, *each, 0.5) + 6 for each in drawn]
    assert torch.cat(margins).min() < 0 < torch.cat(margins).max()
    expected = [0.5 * float(each.clamp(max=0).sum()) for each in margins]
    assert bonuses == pytest.approx(expected, abs=1e-3 if dtype == "float32" else 0.2)
    assert min(bonuses) < -1
    assert len({str(each) for each in drawn}) == 8
    assert read_rows("run/grpo/metrics.jsonl")[-1]["kl"] > 0.01


def scripted_run(train, chat_model, monkeypatch, first, end="<|im_end|>", **changes):
    """Trains on groups of `first` and three others. Gives each prompt, its texts and fluencies."""

    def scripted(model, wanted, settings):
        prompts.extend(prompt for prompt, _ in wanted)
        group = [first + end, *(f"{other}<|im_end|>" for other in "ABC")]
        return [[Draw(encode(text)) for text in group] for _ in wanted]

    def reward(verdicts, raw, rollouts, c):
        if rollouts:
            texts.extend(rollouts.texts)
            fluencies.extend(rollouts.fluency)
        return real(verdicts, raw, rollouts, c)

    encode = AutoTokenizer.from_pretrained(chat_model).encode
    real, prompts, texts, fluencies = formula.reward, [], [], []
    monkeypatch.setattr(formula, "reward", reward)
    monkeypatch.setattr("autorule.training.distinct.sample", scripted)
    trainer = {"num_generations": 4, "temperature": COLD, "learning_rate": 0.1}
    train(*RULES_ALONE, *sets(**DISTINCT | changes, grpo__trainer=trainer))
    return [(p, texts[4 * i :][:4], fluencies[4 * i :][:4]) for i, p in enumerate(prompts)]


@pytest.mark.parametrize("most", [1, 9])
def test_copies_stop_where_the_policy_before_training_finds_it_likeliest(
    train, chat_model, monkeypatch, most
):
    # Each cut: what is kept of the start, and what follows it.
    second = " It takes about 2.5 minutes, or so!"
    cuts = [(start, "." + second) for start in ("Thank", "Thank you", "Thank you for")]
    words = second.split()
    cuts += [("Thank you for asking. " + " ".join(words[:n]), "!") for n in range(1, len(words))]
    first = "Thank you for asking." + second
    groups = scripted_run(train, chat_model, monkeypatch, first, grpo__shortened=most)

    start = AutoModelForCausalLM.from_pretrained(chat_model)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    encode, counts = tokenizer.encode, []
    for prompt, texts, fluencies in groups:
        scored = [
            (log_probs(start, prompt, encode(kept) + encode(rest[0]), COLD)[-1], kept + rest)
            for kept, rest in cuts
        ]
        likely = [text for score, text in sorted(scored, reverse=True) if score > -12]
        copies = likely[: min(most, 3)]
        assert texts == [first, *"ABC"][: 4 - len(copies)] + copies
        counts.append(len(likely))

        tokens = encode(texts[-1] + "<|im_end|>")
        bounds = torch.tensor([-12 if tokenizer.decode(t) in ".!" else -6 for t in tokens])
        margins = log_probs(start, prompt, tokens, COLD) - bounds
        assert fluencies[-1] == pytest.approx(float(margins.clamp(max=0).sum()), abs=1e-2)
    assert min(counts) < 3
    assert max(counts) > 1


@pytest.mark.parametrize(
    ("first", "end"),
    [("Thank you for asking. It takes about two minutes, or", ""), ("No stop here", "<|im_end|>")],
)
def test_a_truncated_reply_or_one_with_no_stop_gets_no_copy(
    train, chat_model, monkeypatch, first, end
):
    monkeypatch.setattr("autorule.training.wording._UNLIKELY_STOP", -1000)
    groups = scripted_run(train, chat_model, monkeypatch, first, end, grpo__shortened=2)
    assert {tuple(texts) for _, texts, _ in groups} == {(first, *"ABC")}


@pytest.mark.parametrize(
    ("good", "bad", "steps"),
    [(0.96, 0.04, 0), (0.92, 0, 0), (0.88, 0, 2), (0.04, 0.96, 2), (0, 0, 2)],
)
def test_the_score_to_stop_at_counts_each_reply_by_its_probability(
    train, serve, chat_model, monkeypatch, good, bad, steps
):
    encode = AutoTokenizer.from_pretrained(chat_model).encode
    group = [Draw(encode("alpha beta<|im_end|>"), good), Draw(encode("no<|im_end|>"), bad)]
    monkeypatch.setattr(
        "autorule.training.distinct.sample", lambda _, wanted, __: [group] * len(wanted)
    )
    judge = ["--judge-url", serve(chat_judge).url]
    train(*judge, *RULES_ALONE, *sets(grpo__distinct=True, grpo__stop_at_score=1))
    assert len(read_rows("run/grpo/metrics.jsonl")) == steps


def test_a_distinct_run_resumes_to_the_same_weights(train, monkeypatch):
    def stopping(*arguments):
        Path("broken/STOP").touch()
        return sample(*arguments)

    monitor = {"every": 1, "prompts": 3}
    flags = [*RULES_ALONE, *sets(**DISTINCT, grpo__shortened=1, grpo__monitor=monitor)]
    train(*flags)
    with monkeypatch.context() as patch:
        patch.setattr("autorule.training.distinct.sample", stopping)
        assert "Step 1 is saved" in train(*flags, out="broken", expect=1).err
    train(*flags, out="broken")
    assert same_weights("run/grpo/model", "broken/grpo/model")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"grpo__lora": None}, "reward.fluency has no effect"),
        ({"grpo__distinct": False, "grpo__shortened": 1}, "grpo.shortened has no effect"),
        ({"grpo__trainer__generation_kwargs": {"typical_p": 0.5}}, "grpo.distinct has no effect"),
    ],
)
def test_a_setting_that_cannot_apply_is_named_and_the_run_goes_on(train, change, warning):
    assert warning in train(*RULES_ALONE, *sets(**DISTINCT | change)).err
