"""A byte-level transformer: a prompt goes in, and an answer comes out, up to a newline."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from autorule.arithmetic.settings import Settings
from autorule.core.hardware import detect

_BYTES = 256
_ENCODING = "latin-1"  # One byte a character, whatever the model writes.
_END = ord("\n")
_NOT_TAUGHT = -100
_WARMUP_SHARE = 0.05
_ROWS_A_BATCH = 256

Record = tuple[str, str]


def new_network(settings: Settings) -> Any:
    torch.manual_seed(settings.seed)
    shape = LlamaConfig(
        vocab_size=_BYTES,
        hidden_size=settings.hidden_size,
        intermediate_size=settings.intermediate_size,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        bos_token_id=None,
        eos_token_id=_END,
    )
    return LlamaForCausalLM(shape)


class ByteModel(torch.nn.Module):
    def __init__(self, network: Any, device: str, longest_answer: int = 8) -> None:
        super().__init__()
        self.network = network.to(detect(device).torch_device).eval()
        self._longest_answer = longest_answer
        self._answers: dict[str, str] = {}

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.network.get_input_embeddings()(tokens)

    def fit(self, batches: Iterable[tuple[float, Sequence[Record]]], learning_rate: float) -> None:
        """Each batch comes with the share of training that is done, by steps or by the clock."""
        optimiser = torch.optim.AdamW(self.parameters(), betas=(0.9, 0.98), fused=True)
        self.train()
        for done, records in batches:
            schedule = min(done / _WARMUP_SHARE, (1 + math.cos(math.pi * done)) / 2)
            optimiser.param_groups[0]["lr"] = learning_rate * schedule
            self._loss(records).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        self.eval()
        self._answers.clear()

    def ask(self, prompts: Sequence[str]) -> list[str]:
        """Decoding is greedy, so a prompt that was asked before need not be asked again."""
        by_length = defaultdict(list)
        for prompt in dict.fromkeys(prompts):
            if prompt not in self._answers:
                by_length[len(prompt)].append(prompt)
        for same in by_length.values():
            for start in range(0, len(same), _ROWS_A_BATCH):
                batch = same[start : start + _ROWS_A_BATCH]
                self._answers.update(zip(batch, self._decode(batch), strict=True))
        return [self._answers[prompt] for prompt in prompts]

    def _loss(self, records: Sequence[Record]) -> torch.Tensor:
        rows = [f"{prompt}{answer}\n".encode(_ENCODING) for prompt, answer in records]
        width = max(map(len, rows))
        tokens = self._tensor([list(row.ljust(width)) for row in rows])
        starts = self._tensor([[len(prompt)] for prompt, _ in records])
        ends, at = self._tensor([[len(row)] for row in rows]), self._tensor(range(width))
        labels = tokens.where((starts <= at) & (at < ends), _NOT_TAUGHT)
        return self.network(inputs_embeds=self.embed(tokens), labels=labels, use_cache=False).loss

    @torch.inference_mode()
    def _decode(self, prompts: Sequence[str]) -> list[str]:
        """Not `generate`, which would bypass `embed` for the tokens that it writes."""
        tokens = self._tensor([list(prompt.encode(_ENCODING)) for prompt in prompts])
        start, read, cache = tokens.shape[1], 0, None
        for _ in range(self._longest_answer):
            unread = self.embed(tokens)[:, read:]
            output = self.network(inputs_embeds=unread, past_key_values=cache, use_cache=True)
            read, cache = tokens.shape[1], output.past_key_values
            tokens = torch.cat([tokens, output.logits[:, -1:].argmax(-1)], dim=1)
            if (tokens[:, start:] == _END).any(dim=1).all():
                break
        written = [bytes(row).decode(_ENCODING) for row in tokens[:, start:].tolist()]
        return [text.partition("\n")[0] for text in written]

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.network.device)
