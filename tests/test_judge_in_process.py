import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from autorule import RuleSet
from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.judge import load_judge
from autorule.judge.backends.question import Question

ASK = ({"role": "user", "content": "Say something."},)
RULES = RuleSet(name="r", rules=["It is short.", "It is kind to all.", "It rhymes."]).rules
REPLIES = ["Hello.", "Open the menu and press Reset.", "Thanks for writing in. " * 9]
HYBRID = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}


def judged(folder, replies, rules=RULES, dtype="float32", **settings):
    judge = {"model": folder, "min_label_mass": 0, "startup_check": False, **settings}
    config = Config.load(None, {"dtype": dtype, "judge": judge})
    return config, load_judge(config.judge, config.hardware, rules).judge(
        [Response(ASK, text) for text in replies], rules
    )


@torch.no_grad()
def plain_forward_passes(folder, config, replies, rules):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.chat_tokenizer()
    vocabulary = {token: tokenizer.decode([token]).strip() for token in range(len(tokenizer))}
    yes, no = (
        [token for token, text in vocabulary.items() if text in (word, word.lower())]
        for word in ("Yes", "No")
    )

    def probability(reply, rule):
        messages = Question(config.judge).messages(
            *Question.material(Response(ASK, reply)), rule.text
        )
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        mass = model(**inputs).logits[0, -1].softmax(-1)
        return float(mass[yes].sum() / mass[yes + no].sum())

    return np.array([[probability(reply, rule) for rule in rules] for reply in replies])


@pytest.mark.parametrize("layout", ["conversation_first", "rule_first"])
@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        *((name, {}) for name in ("llama", "qwen2", "qwen3", "gpt2", "granite", "olmo2")),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 128}),
        ("lfm2", HYBRID),
    ],
)
def test_shared_work_gives_the_probabilities_of_plain_forward_passes(model_type, shape, layout):
    folder = tiny.save("judge", tiny.chat_tokenizer(), model_type, **shape)
    config, found = judged(folder, REPLIES, layout=layout)
    expected = plain_forward_passes(folder, config, REPLIES, RULES)
    assert found.probabilities == pytest.approx(expected, abs=1e-4)
    assert np.ptp(expected) > 0.005


def test_a_long_rule_list_takes_several_passes_over_one_conversation(chat_model):
    rules = RuleSet(name="r", rules=[f"It has quality number {n}." for n in range(70)]).rules
    config, found = judged(chat_model, REPLIES[:1], rules)
    expected = plain_forward_passes(chat_model, config, REPLIES[:1], rules)
    assert found.probabilities == pytest.approx(expected, abs=1e-4)


def test_a_batch_of_responses_takes_one_forward_pass(chat_model):
    passes = []

    def count(module, _):
        if type(module).__name__ == "LlamaForCausalLM":
            passes.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        judged(chat_model, REPLIES[:2])
    assert len(passes) == 1


@torch.no_grad()
def entailment(folder, reply, rule):
    inputs = AutoTokenizer.from_pretrained(folder)(
        f'The reply says: "{reply}"', rule.text, return_tensors="pt"
    )
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return float(model(**inputs).logits.softmax(-1)[0, 2])


def test_the_entailment_judge_gives_the_probability_of_entailment(entailment_model):
    _, found = judged(entailment_model, REPLIES)
    expected = [[entailment(entailment_model, reply, rule) for rule in RULES] for reply in REPLIES]
    assert found.probabilities == pytest.approx(np.array(expected), abs=1e-4)


@pytest.fixture
def four_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def on_each_entailment_pass(action):
    def hook(module, _):
        if type(module).__name__ == "BertForSequenceClassification":
            action(module)

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


def cores_here_and_in_a_new_thread():
    with ThreadPoolExecutor() as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
@pytest.mark.parametrize(("reply_count", "workers"), [(1, 1), (3, 2), (7, 4)])
def test_entailment_batches_share_out_the_cores(entailment_model, four_cores, reply_count, workers):
    replies = ["Open it. " * (1 + 2 * number % reply_count) for number in range(reply_count)]
    all_started, passes = threading.Barrier(workers, timeout=60), []

    def record(model):
        passes.append((id(model), next(model.parameters()).data_ptr(), torch.get_num_threads()))
        all_started.wait()

    with on_each_entailment_pass(record):
        _, found = judged(entailment_model, replies)

    models, weights, cores = map(set, zip(*passes, strict=True))
    assert (len(models), len(weights), cores) == (workers, 1, {4 // workers})
    assert cores_here_and_in_a_new_thread() == (4, 4)
    expected = [[entailment(entailment_model, reply, rule) for rule in RULES] for reply in replies]
    assert found.probabilities == pytest.approx(np.array(expected), abs=1e-4)


def test_a_failed_entailment_batch_is_raised_and_gives_the_cores_back(entailment_model, four_cores):
    def fail(_):
        raise MemoryError

    with on_each_entailment_pass(fail), pytest.raises(MemoryError):
        judged(entailment_model, REPLIES)
    assert cores_here_and_in_a_new_thread() == (4, 4)


def test_long_replies_in_bf16_take_another_path_to_the_same_verdicts(entailment_model, four_cores):
    replies = ["Hello.", " your" * 200, "Open the menu."]
    exact, quick = (judged(entailment_model, replies, dtype=d)[1] for d in ("float32", "bfloat16"))
    assert quick.probabilities == pytest.approx(exact.probabilities, abs=0.03)


@pytest.mark.parametrize("position", [0, 700, 1400])
@pytest.mark.parametrize(("label", "passes"), [(2, 1), (0, 0)])
def test_any_window_of_a_long_reply_can_decide(entailment_model, position, label, passes):
    marker = tiny.pair_tokenizer()("@", add_special_tokens=False).input_ids[0]

    def script(module, _, inputs, output):
        if type(module).__name__ == "BertForSequenceClassification":
            output.logits[:] = torch.tensor([0.0, 0.0, 1.0] if label == 0 else [0.0, 3.0, 0.0])
            output.logits[(inputs["input_ids"] == marker).any(dim=1), label] = 9

    reply = " your" * position + "@" + " your" * (1400 - position)
    with torch.nn.modules.module.register_module_forward_hook(script, with_kwargs=True):
        _, found = judged(entailment_model, [reply, "Short."])
    assert found.passed.tolist() == [[passes] * 3, [1 - passes] * 3]
    assert found.shortened == [False, False]


def test_past_its_token_limit_the_entailment_judge_shortens_and_counts(entailment_model):
    _, found = judged(entailment_model, ["long " * 200, "Short."], max_tokens=64)
    assert found.shortened == [True, False]
    assert not found.failures
