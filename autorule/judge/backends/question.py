"""The question put to a chat model, and the reading of its one-token answer."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from autorule.core.chat import CUT_MARK, ChatEncoder, cut_middle, share_budget, thinking_switch
from autorule.core.config import JudgeConfig
from autorule.core.conversation import Message, Response
from autorule.core.errors import UsageError
from autorule.core.resources import Template, quoted, transcript
from autorule.judge.cache import UnwrittenCache, VerdictCache
from autorule.judge.verdicts import Cell, Condition, Verdicts
from autorule.llm import dry_run
from autorule.rules import Rule

# `quoted` escapes these tags, so no conversation can hold one.
_RULE_SLOT, _PADDING_SLOT = "<rule slot>", "<rule padding>"
_SPELLINGS = {True: ("Yes", " Yes", "yes", " yes"), False: ("No", " No", "no", " no")}
_MIN_ROOM = 16
_FRAME_TOKENS = 384  # More than a chat template and the padding add.
_LEAST_REPLY_SHARE = 8  # One part in this many is the reply's, however long the task.
_CHARS_PER_TOKEN = 3  # Where there is no tokenizer, err on the short side.


def read_labels(logprobs: Iterable[tuple[bool, float]], min_mass: float) -> Cell:
    """P(Yes) among Yes and No, unless the model wanted to say something else."""
    mass = {True: 0.0, False: 0.0}
    for label, logprob in logprobs:
        mass[label] += math.exp(logprob)
    total = mass[True] + mass[False]
    if total == 0 or total < min_mass:
        return "too little probability on Yes or No (a thinking model, or the wrong chat template?)"
    return mass[True] / total


class Question:
    """The prompt as chat messages."""

    def __init__(self, config: JudgeConfig) -> None:
        self._name = f"judge/{config.layout}"
        self._prompt = Template(self._name)
        self._fault, self._condition = Template("judge/fault"), Template("judge/condition")
        self._concise = config.concise
        self._characters = config.max_tokens * _CHARS_PER_TOKEN

    @staticmethod
    def material(response: Response) -> tuple[str, str]:
        """The conversation and the reply: the only parts that may be shortened."""
        return transcript(response.context), quoted(response.text)

    def statement(self, rule: Rule) -> str:
        if isinstance(rule, Condition):
            return self._condition.text(part="rule", text=quoted(rule.text))
        return self._fault.text(rule=quoted(rule.text)) if rule.is_fault else quoted(rule.text)

    def roughly_fitted(self, response: Response) -> tuple[str, str]:
        return fitted_material(response, self._characters, len, _shortened)

    def roughly_reads_whole(self, response: Response) -> bool:
        return self.roughly_fitted(response)[1] == quoted(response.text)

    def messages(
        self, conversation: str, reply: str, rule: str, padding: str = ""
    ) -> list[Message]:
        messages = self._prompt.messages(
            conversation=conversation,
            reply=reply,
            rule=rule,
            padding=padding,
            concise=self._concise,
        )
        if not any(rule in message["content"] for message in messages):
            raise UsageError(
                f"prompts/{self._name}.jinja never shows the rule. Add {{{{ rule }}}}."
            )
        return messages


def fitted_material(
    response: Response, budget: int, size: Callable[[str], int], cut: Callable[[str, int], str]
) -> tuple[str, str]:
    """The conversation and the reply, within a budget that `size` measures.

    The system prompt and the task come first. Other turns, such as tools' results, give way.
    """
    (conversation, reply), context = Question.material(response), response.context
    sizes = size(conversation), size(reply)
    if sum(sizes) <= budget:
        return conversation, reply
    asked = [at for at, message in enumerate(context) if message["role"] == "user"]
    needed = {at for at, m in enumerate(context) if m["role"] == "system"} | {
        *asked[:1],
        *asked[-1:],
    }
    parts = [transcript([message]) for message in context]
    lengths = [size(part) + 1 for part in parts]
    least = min(
        sum(lengths[at] for at in needed), budget - min(sizes[1], budget // _LEAST_REPLY_SHARE)
    )
    room = max(share_budget(*sizes, budget)[0], least)
    left = room
    for group in (needed, set(range(len(parts))) - needed):
        for number, at in enumerate(sorted(group, key=lambda at: (lengths[at], -at))):
            if lengths[at] > (share := left // (len(group) - number)):
                parts[at] = cut(parts[at], share - 1) if share > _MIN_ROOM else ""
            left -= min(lengths[at], share) if parts[at] else 0
    return "\n".join(filter(None, parts)), cut(reply, budget - room + left)


def _shortened(text: str, limit: int) -> str:
    return (
        text
        if len(text) <= limit
        else CUT_MARK.join(cut_middle(text, max(0, limit - len(CUT_MARK))))
    )


@dataclass(frozen=True)
class TokenizedQuestions:
    """All of one response's questions: `prefix + branch` for each rule."""

    prefix: list[int]
    branches: list[list[int]]
    shortened: bool
    is_reply_cut: bool = False

    @property
    def longest(self) -> int:
        return len(self.prefix) + max(map(len, self.branches))


class QuestionTokenizer:
    """The prompt as token ids, for vLLM and the in-process judge alike.

    vLLM shares whole cache blocks only, and would compute a prefix's last part again for every
    rule. So the prefix is padded to `block_size`, with blank lines ahead of the conversation.
    """

    def __init__(
        self, config: JudgeConfig, tokenizer: Any, context_length: int, block_size: int
    ) -> None:
        self._question = Question(config)
        self._encoder = ChatEncoder(tokenizer)
        self._limit = min(config.max_tokens, context_length - 1)
        self._block_size = block_size
        self._blank_line = self._encoder.tokens("\n")[-1]
        self._branch = lru_cache(maxsize=4096)(self._encoder.tokens)
        self.labels = self._label_ids()

    def __call__(self, response: Response, rules: Sequence[Rule]) -> TokenizedQuestions:
        encoder = self._encoder
        conversation, reply = map(encoder.defuse, Question.material(response))
        questions = self._build(conversation, reply, rules, shortened=False)
        if questions.longest <= self._limit:
            return questions

        budget = self._size(conversation) + self._size(reply)
        while questions.longest > self._limit:
            budget -= questions.longest - self._limit
            if budget < _MIN_ROOM:
                raise UsageError(
                    f"The judge's limit of {self._limit} tokens leaves no room for a conversation. "
                    "Raise judge.max_tokens, or shorten the longest rule."
                )
            first, second = map(
                encoder.defuse, fitted_material(response, budget, self._size, encoder.fit)
            )
            questions = replace(
                self._build(first, second, rules, True), is_reply_cut=second != reply
            )
        return questions

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        """No token is shorter than a byte, so most replies need not be tokenised for this."""
        longest = max(rules, key=lambda rule: len(rule.text))
        messages = self._question.messages(
            *Question.material(response), self._question.statement(longest)
        )
        size = sum(len(message["content"].encode()) for message in messages)
        return size + _FRAME_TOKENS < self._limit or not self(response, rules).is_reply_cut

    def _size(self, text: str) -> int:
        return len(self._encoder.tokens(self._encoder.defuse(text)))

    def _build(
        self, conversation: str, reply: str, rules: Sequence[Rule], shortened: bool
    ) -> TokenizedQuestions:
        encoder = self._encoder
        messages = self._question.messages(conversation, reply, _RULE_SLOT, _PADDING_SLOT)
        text = encoder.render(messages, for_reply=True, **thinking_switch(False))
        shared, _, ending = text.partition(_RULE_SLOT)
        opening, has_padding, rest = shared.partition(_PADDING_SLOT)
        head, tail = encoder.tokens(opening), encoder.tokens(rest)
        missing = -(len(head) + len(tail)) % self._block_size if has_padding else 0
        statements = map(self._question.statement, rules)
        branches = [self._branch(encoder.defuse(each) + ending) for each in statements]
        return TokenizedQuestions(head + [self._blank_line] * missing + tail, branches, shortened)

    def _label_ids(self) -> dict[int, bool]:
        labels = {
            tokens[0]: label
            for label, spellings in _SPELLINGS.items()
            for tokens in map(self._encoder.tokens, spellings)
            if len(tokens) == 1
        }
        if len(set(labels.values())) < 2:
            raise UsageError("The judge has no single tokens for Yes and No. Choose another judge.")
        return labels


@dataclass
class CountingJudge:
    """A dry run's back end. It files its placeholders where the real one's verdicts would go."""

    cache_name: str
    settings: JudgeConfig
    cache: VerdictCache | None
    is_batched: bool = False  # A reply's rules go in one call.

    def sampling(self) -> "CountingJudge":
        return self

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        return self._question.roughly_reads_whole(response)

    @cached_property
    def _question(self) -> Question:
        return Question(self.settings)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        settings, question = self.settings, self._question
        meter = dry_run.Meter("judge", bool(settings.url), settings.price)
        if any(isinstance(rule, Condition) for rule in rules):
            dry_run.note("A condition that is not yet judged is counted as if it held.")
        frames = sum(
            dry_run.tokens(question.messages("", "", question.statement(r))) for r in rules
        )
        calls, written = (len(rules), settings.thinking_tokens or 1)
        if self.is_batched:
            calls, written = 1, len(rules)
        for response in responses:
            material = dry_run.tokens([], *question.roughly_fitted(response))
            meter.add(calls, frames + len(rules) * material, written, written)
        # A judge that answers in words alone is asked again by the audit.
        saved = self.cache.found if isinstance(self.cache, UnwrittenCache) else set()
        cell = 1.0 if saved and saved <= {0, 1} else 0.75
        return Verdicts(rules, [[cell] * len(rules)] * len(responses), [False] * len(responses))
