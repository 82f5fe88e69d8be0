"""From a model's raw text to a turn: its thinking, its tool calls, and its answer.

`read_reply` goes by the markers of the common families. `ReplyFormat` knows a model's own, from its
chat template and the libraries' response parsers.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from autorule.core.chat import ChatEncoder
from autorule.core.conversation import THINK_CLOSE, THINK_OPEN, ToolCall, Turn
from autorule.core.files import STRICT_JSON

Markers = tuple[str, str]

THINKING: Mapping[str, str] = {
    THINK_OPEN: THINK_CLOSE,
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Mistral
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<seed:think>": "</seed:think>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
}
_HARMONY_THINKING = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
)
_MAY_HOLD_MARKUP = re.compile(r"[<\u25c1]|THINK\]|\A\s*(?:analysis|commentary|final|to=)")
_QUOTED = (
    r"```(?s:.){0,4000}?```|`[^`\n]{1,400}`|“[^”\n]{1,400}”|「[^」\n]{1,400}」"
    r"""|(?<!\w)"(?!\s)[^"\n]{1,400}"(?!\w)|(?<!\w)'(?!\s)[^'\n]{1,400}'(?!\w)"""
)

# gpt-oss heads each part of its output with a speaker, a channel, and perhaps a tool.
_TO = r"(?: ?to=(?P<{}>[\w.-]+?))?"
_HARMONY = re.compile(
    rf"(?:<\|start\|>(?P<role>[\w.-]+))?{_TO.format('to')}<\|channel\|>(?P<channel>\w+)"
    rf"{_TO.format('after')} ?(?:<\|constrain\|>)?(?:json|code)?<\|message\|>"
)
_HARMONY_END = re.compile(r"<\|(?:end|return|call)\|>")
# The same, decoded without its special tokens.
_BARE_HARMONY = re.compile(
    rf"(?:\A|(?P<role>assistant|functions\.[\w.-]+(?= to=assistant))){_TO.format('to')}"
    r"(?P<channel>analysis|commentary|final)(?: to=(?P<after>[\w.-]+) ?)?(?: ?json(?=[{\[]))?"
)
_IS_BARE_HARMONY = re.compile(
    r"(?:analysis|final)[A-Z][a-z ']|(?:commentary )?to=functions\.|analysis(?s:.*)assistantfinal"
)

_CALL_OPEN, _CALL_CLOSE = "<tool_call>", "</tool_call>"
_CALL_NAME = re.compile(r'\s*(?:<function=|\{\s*"name"\s*:\s*")?([\w.-]+)')
# The environment's turn in a whole rollout that was decoded without its special tokens.
_TOOL_TURN = r"(?<=</tool_call>)\s*(?P<role>user|tool)\n(?=\s*<tool_response>)"
_ANY_TURN = r"(?:(?<=</tool_call>)\s*|\n)(?P<role>user|tool)\n"
_POLICY_RESUMES = re.compile(r"(?:(?<=</tool_response>)\s*|\n)assistant\n")


def read_reply(written: str, markers: Mapping[str, str] = THINKING) -> Turn:
    """Anyone can write a tool's markers, so a result that is found in the text stays unsure."""
    if markers is THINKING and not _MAY_HOLD_MARKUP.search(written):
        return Turn.plain("assistant", written)
    return _as_one(written, _turns(written, _TOOL_TURN, markers), trusts=())


def read_rollout(written: str, opening: str, has_other_turns: bool | None) -> Turn:
    """A trainer's text of a whole rollout. `opening` is what the template put before each turn."""
    if has_other_turns is False:
        return _as_one(opening + written, _policy_turns(opening + written, THINKING), trusts=())
    turns = _turns(written, _ANY_TURN, THINKING, opening)
    return _as_one(written, turns, trusts=("tool", "user") if has_other_turns else ("tool",))


def _as_one(written: str, turns: list[Turn], trusts: Sequence[str]) -> Turn:
    turns = [t if t.is_policy or t.role in trusts else t._replace(unsure=t.text) for t in turns]
    if turns[-1].role == "tool":
        turns.append(Turn.plain("assistant", ""))
    elif not turns[-1].is_policy:  # The environment had the last word.
        ending = turns.pop()
        turns[-1] = turns[-1]._replace(unsure=ending.unsure)
    return turns[-1]._replace(written=written, steps=tuple(turns[:-1]))


def _turns(text: str, border: str, markers: Mapping[str, str], opening: str = "") -> list[Turn]:
    turns, start, borders = [], 0, re.compile(border)
    while found := borders.search(text, start):
        turns += _policy_turns(_opened(text[start : found.start()], opening), markers)
        resumes = _POLICY_RESUMES.search(text, found.end())
        said = text[found.end() : resumes.start() if resumes else None].strip()
        is_result = bool(turns[-1].calls) and said.startswith("<tool_response>")
        turns.append(Turn.plain("tool" if is_result else "user", said))
        if not resumes:
            return turns
        start = resumes.end()
    return turns + _policy_turns(_opened(text[start:], opening), markers)


def _opened(text: str, opening: str) -> str:
    return text if text.lstrip().startswith(opening) else opening + text


def _policy_turns(text: str, markers: Mapping[str, str]) -> list[Turn]:
    body = text.lstrip()
    if _HARMONY.match(body):
        return _harmony(body, _HARMONY)
    if _IS_BARE_HARMONY.match(body):
        return _harmony(body, _BARE_HARMONY)
    turn = split_thinking(text, markers)
    answer, calls = _ending_calls(turn.text)
    return [turn._replace(text=answer, calls=calls)]


def split_thinking(written: str, markers: Mapping[str, str] = THINKING) -> Turn:
    """The opening tag may have been in the prompt. One that an answer mentions is part of it."""
    text = written.strip()
    if opening := next((each for each in markers if text.startswith(each)), None):
        body, closing = text.removeprefix(opening), markers[opening]
        at = _unquoted(closing, body)
        at = body.find(closing) if at is None else at
        thinking, answer = (body, "") if at < 0 else (body[:at], body[at + len(closing) :])
        return Turn("assistant", written, answer.strip(), thinking.strip(), marked_by="tags")
    for opening, closing in markers.items():
        if (at := _unquoted(closing, text)) is not None and opening not in text[:at]:
            thinking, answer = text[:at].strip(), text[at + len(closing) :].strip()
            return Turn("assistant", written, answer, thinking, (), "closing", shows_thinking=True)
    return Turn.plain("assistant", written)


def _unquoted(tag: str, text: str) -> int | None:
    found = _tag_or_quotation(tag).finditer(text) if tag in text else ()
    return next((each.start() for each in found if each[0] == tag), None)


@cache
def _tag_or_quotation(tag: str) -> re.Pattern[str]:
    return re.compile(f"{re.escape(tag)}|{_QUOTED}")


def _ending_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """Calls end a turn. One in the middle of an answer is only mentioned."""
    calls: list[ToolCall] = []
    end = len(text)
    while (at := text.rfind(_CALL_OPEN, 0, end)) >= 0:
        written = text[at:end].rstrip()
        if not written.endswith(_CALL_CLOSE):
            break
        body = written.removeprefix(_CALL_OPEN).removesuffix(_CALL_CLOSE)
        if isinstance(value := parsed_arguments(body), dict):
            calls.append(ToolCall(str(value.get("name")), value.get("arguments", value), written))
        else:
            name = _CALL_NAME.match(body)
            calls.append(ToolCall(name[1] if name else "", body, written))
        end = at
    return text[:end].rstrip() if calls else text, tuple(reversed(calls))


def parsed_arguments(arguments: Any) -> Any:
    """APIs send them as a string of JSON."""
    with suppress(ValueError, RecursionError, TypeError):
        return STRICT_JSON.decode(arguments.strip()) if isinstance(arguments, str) else arguments
    return arguments


def _harmony(text: str, header: re.Pattern[str]) -> list[Turn]:
    heads = list(header.finditer(text))
    if not heads or heads[0].start():
        return [Turn.plain("assistant", text)]
    turns: list[Turn] = []
    thinking = ""
    for head, end in zip(heads, [*(each.start() for each in heads[1:]), len(text)], strict=True):
        body, *beyond = _HARMONY_END.split(text[head.end() : end])
        tool = head["to"] or head["after"]
        turn = Turn("assistant", body, body.strip(), thinking, marked_by="tags")
        if head["role"] not in (None, "assistant"):
            is_awaited = bool(turns and turns[-1].calls)
            turn = Turn.plain("tool" if is_awaited else "user", body)
        elif tool:
            call = ToolCall(tool.removeprefix("functions."), parsed_arguments(body))
            turn = turn._replace(text="", calls=(call,))
        elif head["channel"] == "analysis":
            thinking = f"{thinking}\n{body}".strip()
            turn = turn._replace(text="", thinking=thinking)
            if end < len(text) and not "".join(beyond).strip():
                continue
        turns.append(turn._replace(unsure="".join(beyond).strip()))
        thinking = ""
    return turns


class ReplyFormat:
    """How one model marks up what it writes."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer

    @cached_property
    def markers(self) -> Markers | None:
        """Those of its thinking. None for a model that is not made to think."""
        template = str(self._tokenizer.chat_template or "")
        if "<|channel|>analysis" in template:
            return _HARMONY_THINKING
        added = {token.content for token in self._tokenizer.added_tokens_decoder.values()}
        known = (pair for pair in THINKING.items() if any(t in template for t in pair))
        in_vocabulary = (pair for pair in THINKING.items() if pair[1] in added)
        return next(known, None) or self._written_by_template() or next(in_vocabulary, None)

    @cached_property
    def opening(self) -> str:
        """The marker that the template writes ahead of each reply, if it does."""
        if not self._tokenizer.chat_template:
            return ""
        return self.opening_in(
            self._encoder.render([{"role": "user", "content": "Hi"}], for_reply=True)
        )

    def opening_in(self, prompt: str) -> str:
        return self.markers[0] if self.markers and prompt.rstrip().endswith(self.markers[0]) else ""

    def read(self, tokens: Sequence[int], opening: str | None = None) -> Turn:
        """A trainer's text lacks the markers that are special tokens, or that the prompt holds."""
        kept, special = list(tokens), self._encoder.control_ids
        whole = self._decode(kept)
        while kept and kept[-1] in special and self._decode(kept[-1:]) not in (self.markers or ()):
            kept.pop()
        opening = self.opening if opening is None else opening
        own = dict([self.markers]) if self.markers not in (None, _HARMONY_THINKING) else {}
        text = _opened(self._decode(kept), opening)
        turn = _as_one(text, _policy_turns(text, {**THINKING, **own}), trusts=())
        if not (turn.calls or turn.steps):
            turn = self._with_parsed_calls(turn, whole, opening)
        clean = self._encoder.without_control_tokens
        steps = tuple(each._replace(text=clean(each.text)) for each in turn.steps)
        turn = turn._replace(text=clean(turn.text), thinking=clean(turn.thinking), steps=steps)
        return turn._replace(written=text if turn.thinking or turn.calls or steps else turn.text)

    def settled(self, turn: Turn) -> Turn:
        """Now that the policy is known: could a user be shown this turn's thinking?"""
        if turn.marked_by == "field":
            return turn
        is_hidden = self.opening if turn.marked_by == "closing" else self.markers
        return turn._replace(shows_thinking=not is_hidden)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _with_parsed_calls(self, turn: Turn, text: str, opening: str) -> Turn:
        """The libraries' parsers know each family's calls. They drop what they cannot place, and
        take a thought that was cut for an answer, so only their calls are relied on."""
        if not (self._response_template and turn.text):
            return turn
        with suppress(ValueError, TypeError, LookupError):
            parsed = self._tokenizer.parse_response(
                opening + text, self._response_template, prefix=""
            )
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            if calls := tuple(ToolCall(f["name"], f.get("arguments")) for f in functions):
                answer = str(parsed.get("content") or "").strip()
                return turn._replace(
                    text=answer * (answer in turn.text), calls=calls, unsure=turn.text
                )
        return turn

    @cached_property
    def _response_template(self) -> Any:
        if own := getattr(self._tokenizer, "response_template", None):
            return own
        if "tool" not in str(self._tokenizer.chat_template):
            return None
        from copy import copy

        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):  # It is not a template that TRL knows.
            return add_response_schema(copy(self._tokenizer)).response_template
        return None

    def _written_by_template(self) -> Markers | None:
        """What it puts around a thought, for a family that is not listed."""
        thought, answer = "\u00a7thought\u00a7", "\u00a7answer\u00a7"
        asked = {"role": "user", "content": "Hi"}
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        said = {"role": "assistant", "content": answer, **fields}
        with suppress(TemplateError, TypeError, ValueError):
            plain, thoughtful = (
                self._tokenizer.apply_chat_template(
                    [asked, each], tokenize=False, enable_thinking=True
                )
                for each in ({"role": "assistant", "content": answer}, said)
            )
            before, _, rest = thoughtful.partition(thought)
            shared = commonprefix([plain, before])  # noqa: RUF071
            # It may write an empty block where there is no thought.
            tag = re.search(r"[<\[][^<\[]*$", shared)
            opening = before[tag.start() if tag and shared == before else len(shared) :].strip()
            if answer in rest and opening and (closing := rest.partition(answer)[0].strip()):
                return opening, closing
        return None
