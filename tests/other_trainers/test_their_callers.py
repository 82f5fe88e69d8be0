"""verl's and OpenRLHF's own calling code, run on our reward. Only their GPU imports are mocked."""

import asyncio
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import tiny
import torch
from conftest import REPOSITORY, user

from autorule import Reward

pytestmark = pytest.mark.trainers

SOURCE = REPOSITORY / ".venv/other-trainers"
PROMPT = [user("How do I reset it?")]
REPLIES = ["alpha beta", "Open the menu, alpha.", "No."]


@pytest.fixture
def expected(reward_config):
    rewards = Reward.from_config(reward_config)(prompts=[PROMPT] * 3, completions=REPLIES)
    return pytest.approx(rewards, abs=1e-4)


@pytest.fixture
def packages(monkeypatch):
    """Enter packages without running their `__init__`, which would import Ray."""

    def enter(*names, **attributes):
        for name in names:
            package = ModuleType(name)
            package.__path__ = [str(SOURCE / name.replace(".", "/"))]
            vars(package).update(attributes)
            monkeypatch.setitem(sys.modules, name, package)

    return enter


def test_verl(packages, monkeypatch, reward_config, expected):
    manager = "verl.experimental.reward_loop.reward_manager"
    packages(
        "verl", "verl.utils", "verl.trainer", "verl.trainer.ppo", "verl.experimental",
        "verl.experimental.reward_loop", manager, DataProto=object, register=lambda _: lambda c: c,
    )  # fmt: skip
    for name in ("omegaconf", "verl.utils.reward_score", "verl.utils.ray_utils"):
        monkeypatch.setitem(sys.modules, name, MagicMock(get_event_loop=asyncio.get_running_loop))
    from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager
    from verl.trainer.ppo.reward import get_custom_reward_fn

    setting = {
        "path": "pkg://autorule",
        "name": "compute_score",
        "reward_kwargs": {"config": reward_config},
    }
    function = get_custom_reward_fn(SimpleNamespace(reward={"custom_reward_function": setting}))
    tokenizer = tiny.chat_tokenizer()

    def item(reply):
        tokens = torch.tensor(tokenizer(f"{reply}<|im_end|>").input_ids)
        columns = {"data_source": "x", "reward_model": {"ground_truth": ""}}
        return SimpleNamespace(
            batch={"responses": tokens, "attention_mask": torch.ones_like(tokens)},
            non_tensor_batch=columns | {"extra_info": {"prompt": np.array(PROMPT)}},
        )

    async def score():
        theirs = NaiveRewardManager(MagicMock(), tokenizer, function)
        return await asyncio.gather(*(theirs.run_single([item(reply)]) for reply in REPLIES))

    assert [result["reward_score"] for result in asyncio.run(score())] == expected


def test_openrlhf(packages, reward_config, reward_server, expected):
    packages("openrlhf", "openrlhf.utils")
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    url = reward_server("--config", reward_config, AUTORULE_API_KEY="s3cret")
    executor = SingleTurnAgentExecutor(url.replace("//", "//autorule:s3cret@") + "/get_reward")
    tokenizer = tiny.chat_tokenizer()
    prompt = tokenizer.apply_chat_template(PROMPT, tokenize=False, add_generation_prompt=True)

    async def roll_out(reply):
        async def generate(*_, **__):
            tokens = tokenizer(f"{reply}<|im_end|>").input_ids
            return SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=tokens, finish_reason="stop")]
            )

        sampling = SimpleNamespace(max_tokens=32, logprobs=None)
        return await executor.execute(
            prompt, None, sampling, 512, tokenizer, SimpleNamespace(generate=generate)
        )

    outputs = [asyncio.run(roll_out(reply)) for reply in REPLIES]
    assert [output["reward"] for output in outputs] == expected
    for output in outputs:  # Its trainer makes a one-element tensor of each value.
        for value in (output["reward"], output["scores"], *output["extra_logs"].values()):
            assert torch.tensor([value]).shape == (1,)
