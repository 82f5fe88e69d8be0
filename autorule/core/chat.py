"""The safe way for messages into a tokenizer, and into a token limit."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from jinja2 import TemplateError

from autorule.core.conversation import THINK_CLOSE, THINK_OPEN, Message
from autorule.core.errors import UsageError

S = TypeVar("S", str, list[int])

CUT_MARK = " [...] "
# For endpoints, whose tokenizer is unknown: the shapes that control tokens take in open models.
COMMON_CONTROL_TOKENS = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:start|end)_of_turn>|\[/?INST\]"
    r"|<\|[a-z_]{1,20}>|<[a-z_]{1,20}\|>"
)
_SAMPLE_ROLES = ("system", "user", "assistant", "user")


def thinking_switch(is_on: bool) -> dict[str, bool]:
    """For a chat template. DeepSeek's has a name of its own for it."""
    return {"enable_thinking": is_on, "thinking": is_on}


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


def _frame(tokenizer: Any) -> str:
    """What a chat template writes around a plain conversation. Some take no system message."""
    for roles in (_SAMPLE_ROLES, _SAMPLE_ROLES[1:]) if tokenizer.chat_template else ():
        with suppress(TemplateError):
            messages = [{"role": role, "content": "."} for role in roles]
            return tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
    return ""


def _marks_a_turn(token: str, frame: str) -> bool:
    """Not every tokenizer flags its markers as special. Think tags belong to the reply."""
    if token in (THINK_OPEN, THINK_CLOSE) or len(token.strip()) < 2 or token.strip().isalnum():
        return False
    return token in frame or COMMON_CONTROL_TOKENS.fullmatch(token) is not None


class ChatEncoder:
    """A tokenizer for which control tokens inside a message stay text, never a new turn."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self._template_kwargs = tokenizer, template_kwargs or {}
        added = tokenizer.added_tokens_decoder.values()
        frame = _frame(tokenizer) if not all(token.special for token in added) else ""
        markers = {t.content for t in added if t.special or _marks_a_turn(t.content, frame)}
        self._control_tokens = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")
        special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.control_ids = frozenset(special)
        self._special = re.compile("|".join(map(re.escape, sorted(special.values()))) or "(?!)")

    def without_control_tokens(self, text: str) -> str:
        return self._special.sub("", text)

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
                **{**self._template_kwargs, **options},
            )
        except TemplateError as error:
            raise UsageError(
                f"The chat template of {self.tokenizer.name_or_path} refused a conversation "
                f"({error}). Change the data's roles to fit, or choose another model."
            ) from None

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
