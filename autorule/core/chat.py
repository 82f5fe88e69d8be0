"""Chat messages, and their safe way into a tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from jinja2 import TemplateError

from autorule.core.errors import UsageError

S = TypeVar("S", str, list[int])

CUT_MARK = " [...] "
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# For endpoints, whose tokenizer is unknown: the shapes that control tokens take in open models.
COMMON_CONTROL_TOKENS = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:start|end)_of_turn>|\[/?INST\]"
)
_UNQUOTED_CLOSE = re.compile(rf"(?<![`'\"]){THINK_CLOSE}|{THINK_CLOSE}(?![`'\"])")


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Response:
    """A reply, and the conversation that it answers."""

    prompt: tuple[Message, ...]
    text: str
    checklist: tuple[Any, ...] = ()  # The rules that hold for this prompt alone.

    @property
    def messages(self) -> list[Message]:
        return [*self.prompt, {"role": "assistant", "content": self.text}]

    def without_thinking(self) -> "Response":
        """What the user would see. A think block that never closes leaves no answer."""
        _, answer = split_thinking(self.text)
        return replace(self, text=answer) if answer != self.text.strip() else self


def as_scored(responses: Iterable[Response], include_thinking: bool) -> list[Response]:
    return [each if include_thinking else each.without_thinking() for each in responses]


def split_thinking(output: str) -> tuple[str, str]:
    """The thinking and the answer. The opening tag may have been in the prompt.

    Tags that an answer merely mentions, as a pair or in quotes, are part of it.
    """
    output = output.strip()
    is_opened = output.startswith(THINK_OPEN)
    thinking, *answer = _UNQUOTED_CLOSE.split(output.removeprefix(THINK_OPEN), maxsplit=1)
    if is_opened and not answer:
        thinking, _, rest = thinking.partition(THINK_CLOSE)
        return thinking.strip(), rest.strip()
    if is_opened or (answer and THINK_OPEN not in thinking):
        return thinking.strip(), answer[0].strip()
    return "", output


def join_thinking(thinking: str, answer: str) -> str:
    return f"{THINK_OPEN}{thinking}{THINK_CLOSE}{answer}" if thinking else answer


def defuse(text: str, control_tokens: re.Pattern[str]) -> str:
    """Put a space inside each control token, so that it is read as ordinary characters."""
    return control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)


def defuse_messages(messages: Sequence[Message], control_tokens: re.Pattern[str]) -> list[Message]:
    return [{"role": m["role"], "content": defuse(m["content"], control_tokens)} for m in messages]


def cut_middle(items: S, limit: int) -> tuple[S, S]:
    """The start and the end of some tokens or text, `limit` long together at most."""
    limit = min(limit, len(items))
    return items[: limit - limit // 2], items[len(items) - limit // 2 :]


def share_budget(first: int, second: int, budget: int) -> tuple[int, int]:
    """Divide a budget between two lengths: half each, with what one leaves going to the other."""
    first_share = min(first, max(budget // 2, budget - second))
    return first_share, min(second, budget - first_share)


class ChatEncoder:
    """A tokenizer for which control tokens inside a message stay text, never a new turn."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        self._control_tokens = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def defuse(self, text: str) -> str:
        return defuse(text, self._control_tokens)

    def defuse_messages(self, messages: Sequence[Message]) -> list[Message]:
        return defuse_messages(messages, self._control_tokens)

    def render(self, messages: Sequence[Message], *, for_reply: bool, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                self.defuse_messages(messages),
                tokenize=False,
                add_generation_prompt=for_reply,
                **options,
            )
        except TemplateError as error:
            raise UsageError(
                f"The chat template of {self.tokenizer.name_or_path} refused a conversation "
                f"({error}). Change the data's roles to fit, or choose another model."
            ) from None

    def with_think_tags(self, response: Response, tokens: Sequence[int]) -> Response:
        """A rollout as the policy wrote it. A trainer's text can lack the tags: they may be special
        tokens, or the template may open the block, so that a reply cut inside it has none."""
        text = self.tokenizer.decode(tokens)
        if self._opens_thinking:
            text = THINK_OPEN + text
        if not text.lstrip().startswith(THINK_OPEN):
            return response
        tags = (THINK_OPEN, THINK_CLOSE)
        return replace(
            response, text=self._control_tokens.sub(lambda t: t[0] * (t[0] in tags), text)
        )

    @cached_property
    def _opens_thinking(self) -> bool:
        prompt = self.render([{"role": "user", "content": "Hi"}], for_reply=True)
        return prompt.rstrip().endswith(THINK_OPEN)

    def tokens(self, text: str) -> list[int]:
        """Adds no start token: a chat template has already written the ones it wants."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, messages: Sequence[Message], *, for_reply: bool) -> list[int]:
        return self.tokens(self.render(messages, for_reply=for_reply))

    def prompts_within(
        self, prompts: Iterable[tuple[Message, ...]], limit: int
    ) -> Iterator[tuple[Message, ...]]:
        return (each for each in prompts if len(self.encode(each, for_reply=True)) <= limit)

    def fit(self, text: str, limit: int) -> str:
        """The text, without as much of its middle as it takes to stay within `limit` tokens."""
        fitted, kept = text, len(text)
        # Cut the characters, since decoding tokens can change them. So check each attempt.
        while fitted and (length := len(self.tokens(fitted))) > limit:
            kept = min(kept - 1, kept * limit // length)
            fitted = self.defuse(CUT_MARK.join(cut_middle(text, kept))) if kept > 0 else ""
        return fitted
