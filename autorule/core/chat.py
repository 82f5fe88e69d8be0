"""Chat messages, and their safe way into a tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from jinja2 import TemplateError

from autorule.core.errors import UsageError

S = TypeVar("S", str, list[int])

CUT_MARK = " [...] "
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool",
}  # fmt: skip

# For endpoints, whose tokenizer is unknown: the shapes that control tokens take in open models.
COMMON_CONTROL_TOKENS = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:start|end)_of_turn>|\[/?INST\]"
)
# The tag, or a quotation or code that may hold it.
_CLOSE_OR_QUOTED = re.compile(
    rf"{THINK_CLOSE}|```(?s:.){{0,4000}}?```|`[^`\n]{{1,400}}`|“[^”\n]{{1,400}}”|「[^」\n]{{1,400}}」"
    r"""|(?<!\w)"(?!\s)[^"\n]{1,400}"(?!\w)|(?<!\w)'(?!\s)[^'\n]{1,400}'(?!\w)"""
)
_SAMPLE_ROLES = ("system", "user", "assistant", "user")


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Response:
    """A reply, and the conversation that it answers."""

    prompt: tuple[Message, ...]
    text: str
    checklist: tuple[Any, ...] = ()  # The rules that hold for this prompt alone.
    sampled_tokens: int | None = None  # Only a trainer knows this,
    is_truncated: bool = False  # and that it stopped the reply before its end.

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
    body = output.removeprefix(THINK_OPEN)
    if THINK_CLOSE not in body:
        return (body.strip(), "") if is_opened else ("", output)
    closes = (each for each in _CLOSE_OR_QUOTED.finditer(body) if each[0] == THINK_CLOSE)
    at = next((each.start() for each in closes), body.index(THINK_CLOSE) if is_opened else None)
    if at is None or (not is_opened and THINK_OPEN in body[:at]):
        return "", output
    return body[:at].strip(), body[at + len(THINK_CLOSE) :].strip()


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

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        frame = _frame(tokenizer) if not all(token.special for token in added) else ""
        markers = {t.content for t in added if t.special or _marks_a_turn(t.content, frame)}
        self._control_tokens = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")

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
        if not self.tokenizer.chat_template:
            return False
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
