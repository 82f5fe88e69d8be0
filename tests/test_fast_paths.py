"""Each fast path gives what the plain one does."""

import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
from conftest import RULES_ALONE, sets, user
from servers import chat_judge, chat_reply
from test_families import save
from transformers import AutoModelForCausalLM, CompileConfig, GenerationConfig

from autorule import Reward, Rule, plan_training
from autorule.core.config import JudgeConfig
from autorule.core.conversation import Response
from autorule.core.models import Pretrained
from autorule.judge.backends import workers
from autorule.judge.backends.causal import CausalJudge
from autorule.judge.backends.distilled import Reader
from autorule.judge.backends.question import QuestionTokenizer
from autorule.judge.student import Student
from autorule.llm import decoding

GREEDY = GenerationConfig(
    max_new_tokens=12, min_new_tokens=12, pad_token_id=0, disable_compile=True
)


@pytest.fixture
def adapted(chat_model):
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(chat_model, dtype="float32"), lora
    )


def prompts(width):
    ids, mask = torch.randint(5, 200, (4, width)), torch.ones(4, width, dtype=torch.long)
    mask[0, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def test_merged_and_compiled_sampling_equals_plain_and_compiles_once(adapted, monkeypatch):
    graphs, merges = [], []
    how = CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph.forward, mode=None)
    how._compile_all_devices = True
    monkeypatch.setattr(decoding, "can_compile", lambda _: True)
    assert decoding.compile_settings(adapted, 100, 40) == {}
    settings = decoding.compile_settings(adapted, 10**6, 40) | {"compile_config": how}
    before = {name: each.clone() for name, each in adapted.state_dict().items()}
    fast = decoding.FastGenerate(adapted, settings)
    layer = next(each for each in adapted.modules() if hasattr(each, "lora_A"))
    counts = []
    for width in (5, 17, 9, 26):
        inputs = prompts(width)
        found = fast(**inputs, generation_config=GREEDY)
        assert torch.equal(found, adapted.generate(**inputs, generation_config=GREEDY))
        counts.append(len(graphs))
    assert counts == [counts[0]] * 4 != [0] * 4

    layer.register_forward_pre_hook(lambda *_: merges.append(layer.merged))
    decoding.FastGenerate(adapted, {})(**inputs, generation_config=GREEDY)
    assert set(merges) == {True}
    assert all(torch.equal(each, before[name]) for name, each in adapted.state_dict().items())


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "gpt_oss"])
def test_a_judge_without_the_tree_reads_a_conversation_once(family):
    source, settings = Pretrained(save(family)), JudgeConfig(min_label_mass=0)
    model, tokenizer = source.causal_model("float32").eval(), source.tokenizer()
    rules = [Rule(text=f"The reply is {'very ' * n}kind.") for n in range(5)]
    response, read = Response((user("Hello"),), "Thanks for that. " * 30), []
    hook = model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    judge = CausalJudge(model, tokenizer, settings)
    found = judge.judge([response], rules).probabilities[0]
    hook.remove()

    asked = QuestionTokenizer(settings, tokenizer, 4096, 1)(response, rules)
    with torch.no_grad():
        logits = [model(torch.tensor([asked.prefix + b])).logits[0, -1] for b in asked.branches]
    assert found == pytest.approx(judge._read(torch.stack(logits)), abs=1e-5)
    assert sum(read) <= len(asked.prefix) + len(rules) * max(map(len, asked.branches))


def test_a_distilled_judge_is_fed_what_its_tokenizer_would_give():
    tokenizer, fed = tiny.pair_tokenizer(), {}
    pairs = [
        ("Hello there", "Thanks."),
        ("", "No prompt at all"),
        ("Why?", "Because it is so. " * 3),
    ]
    student = Student.model_construct(prompt_tokens=64, reply_tokens=64)
    reader = Reader(tokenizer, student)

    class Model:
        device = "cpu"

        def __call__(self, **inputs):
            fed.update(inputs)
            self.logits = inputs["input_ids"][..., None]
            return self

    reader.pooled(Model(), reader.read([Response((user(a),), b) for a, b in pairs]))
    wanted = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True)
    assert {name: each.tolist() for name, each in fed.items()} == dict(wanted)


def test_rows_with_rules_of_their_own_are_judged_together(serve):
    together = threading.Barrier(8, timeout=20)

    def judge(body):
        together.wait()
        return chat_judge(body)

    reward = Reward.from_rules(
        [{"text": "It has text.", "check": {"min_chars": 1}}],
        judge_url=serve(judge).url,
        overrides={"judge.startup_check": False, "judge.retries": 0},
    )
    own = [[f"The reply says w{n}x."] for n in range(8)]
    rows = reward.score(["Hi"] * 8, [f"w{n - n % 2}x" for n in range(8)], own)
    assert [row["score"] for row in rows] == [1, 0.5] * 4


def is_polite(reply):
    return "please" in reply


def test_a_reward_gives_the_same_in_another_process(serve, cross_encoder, chat_model):
    pairs = [{"prompt": f"Q{n}", "chosen": f"Yes {'a' * n}", "rejected": "No"} for n in range(40)]
    settings = {"reward": {"relative_length": 1, "floor": 0.2}, "policy.model": chat_model}
    reward = Reward.from_rules(
        ["The reply says alpha.", Rule(text="It is polite.", check=is_polite)],
        judge_url=serve(chat_judge).url,
        reward_model=cross_encoder,
        pairs=pairs,
        overrides=settings,
        max_calls=500,
    )
    # As AsyncGRPOTrainer's worker calls it.
    batch = {
        "prompts": [[user("Hi")]] * 2,
        "completions": [[{"role": "assistant", "content": c}] for c in ("alpha please", "b" * 99)],
        "completion_ids": [[7, 8], [9]],
    }
    here = reward(**batch)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(reward, **batch).result() == pytest.approx(here)
    assert here[0] != here[1]


def test_a_capped_rewards_copy_spends_only_what_is_left(serve):
    import pickle

    from autorule import AutoRuleError

    url, settings = serve(lambda _: chat_reply("Yes")).url, {"judge.startup_check": False}
    reward = Reward.from_rules(
        ["The reply is kind."], judge_url=url, overrides=settings, max_calls=3
    )
    reward.score(["Hi"] * 2, ["a", "b"])
    with pytest.raises(AutoRuleError, match="max-calls"):
        pickle.loads(pickle.dumps(reward)).score(["Hi"] * 2, ["c", "d"])


@pytest.mark.parametrize(
    ("gibibytes", "has_vllm", "is_colocated"),
    [(80, True, True), (4, True, False), (80, False, False)],
)
def test_rollouts_go_to_vllm_where_it_is_installed_and_fits(
    tiny_config, rules_file, monkeypatch, gibibytes, has_vllm, is_colocated
):
    monkeypatch.setattr("autorule.training.rollouts.find_spec", lambda _: has_vllm)
    plan = plan_training(rules_file, config=tiny_config, out="run", gpu_memory=gibibytes)
    share = plan.memory["grpo"]["vLLM"] / 2**30
    assert np.isclose(share, 4.8) if is_colocated else not share
    assert not plan.problems


def test_a_rollout_too_large_for_the_server_is_refused(train):
    Path("e.json").write_text(json.dumps([{"text": "It has text.", "check": {"min_chars": 1}}]))
    flags = sets(grpo={"rollouts": "server", "batch_size": 4096})
    assert "2,048 prompts" in train("--rules=e.json", *RULES_ALONE, *flags, expect=2).err


def test_a_busy_judge_is_fused_once_and_gives_the_same_verdicts(chat_model, monkeypatch):
    source, settings, graphs = Pretrained(str(chat_model)), JudgeConfig(min_label_mass=0), []
    model, rules = source.causal_model("float32").eval(), [Rule(text="The reply is kind.")]
    judge = CausalJudge(model, source.tokenizer(), settings)
    batches = [
        [Response((user("Hello"),), "Thanks. " * (size + n)) for n in range(rows)]
        for size, rows in ((3, 2), (9, 3), (20, 2), (14, 3))
    ]
    plain = [judge.judge(each, rules).probabilities for each in batches]
    monkeypatch.setattr(decoding, "can_compile", lambda _: True)
    monkeypatch.setattr(decoding, "_TOKENS_THAT_REPAY", 2000)
    torch.compiler.reset()
    decoding.fuse_when_busy(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    counts = []
    for batch, expected in zip(batches * 4, plain * 4, strict=True):
        assert judge.judge(batch, rules).probabilities == pytest.approx(expected, abs=1e-6)
        counts.append(len(graphs))
    assert (counts[0], set(counts[-8:])) == (0, {2})  # One for the norms, and one for the MLPs.


def test_tokenising_ahead_keeps_each_verdict_with_its_reply(chat_model, monkeypatch):
    source, settings = Pretrained(str(chat_model)), JudgeConfig(min_label_mass=0, max_tokens=400)
    judge = CausalJudge(source.causal_model("float32").eval(), source.tokenizer(), settings)
    responses = [Response((user("Hello"),), "Thanks. " * n) for n in (9, 300, 1, 30, 4, 17, 2)]
    rules = [Rule(text="The reply is kind."), Rule(text="The reply is brief.")]
    alone = np.vstack([judge.judge([each], rules).probabilities for each in responses])
    monkeypatch.setitem(workers._ROWS_AHEAD, "cpu", 2)
    found = judge.judge(responses, rules)
    assert found.probabilities == pytest.approx(alone, abs=1e-5)
    assert list(found.shortened) == [False, True, *[False] * 5]
