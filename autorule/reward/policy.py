"""What the reward knows of the policy: its tokenizer, and how it marks up a reply.

A trainer hands over its own. On other routes it is the one that the config names, if any.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.core.chat import ChatEncoder
from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError
from autorule.core.markup import ReplyFormat
from autorule.core.models import Pretrained
from autorule.core.run import Run


class PolicyReader:
    """Its tokenizer is loaded only once something needs it."""

    def __init__(self, config: Config) -> None:
        self._config, self._tokenizer = config, None
        self.problem = "No policy is named."  # Why there is no encoder.

    def adopt(self, trainer: Any) -> None:
        """A user's trainer may have another policy, or other settings for its template."""
        processor = getattr(trainer, "processing_class", None)
        tokenizer = getattr(processor, "tokenizer", processor)
        if tokenizer is not None and tokenizer is not self._tokenizer:
            given = getattr(trainer.args, "chat_template_kwargs", None)
            self._tokenizer, self.encoder = tokenizer, ChatEncoder(tokenizer, given)
            self._format = ReplyFormat(self.encoder)

    @cached_property
    def encoder(self) -> ChatEncoder | None:
        config = self._config
        named = Run(config.out).starting_policy(config) if config.out else config.policy
        if named is not config.policy and not Path(str(named.model)).is_dir():  # It was deleted.
            named = config.policy
        if not named.model:
            return None
        try:
            tokenizer = Pretrained(named.model, named.revision).tokenizer()
        except AutoRuleError as error:
            self.problem = str(error)
            return None
        return ChatEncoder(tokenizer, config.grpo.template_kwargs)

    @property
    def opening(self) -> str:
        return self._format.opening if self._format else ""

    def as_sampled(
        self, response: Response, ids: Sequence[int], keeps_end: bool, raw_prompt: str | None
    ) -> Response:
        """With what only its token ids show. A trainer's ids keep the token that ends a reply.

        A `raw_prompt` went through no chat template.
        """
        response = replace(response, sampled_tokens=len(ids))
        if not (self.encoder and self._format):
            return response
        tokenizer, answer = self.encoder.tokenizer, response.answer
        if self._tokenizer is None:  # The ids may be another policy's.
            text = tokenizer.decode(ids, skip_special_tokens=True)
            if not (answer.text.strip() in text and answer.thinking in text):
                return response
        has_no_end = keeps_end and bool(len(ids)) and ids[-1] not in self.encoder.control_ids
        if not any(turn.role == "tool" for turn in response.rollout if not turn.unsure):
            opening = None if raw_prompt is None else self._format.opening_in(raw_prompt)
            response = response.with_turns([self._format.read(ids, opening)])
        return replace(response, is_truncated=has_no_end)

    def settled(self, response: Response) -> Response:
        """Thinking is hidden from faults only if this policy's own markers set it apart."""
        is_in_doubt = any(t.thinking and t.marked_by != "field" for t in response.rollout)
        if not (is_in_doubt and self._format):
            return response
        return response.with_turns(map(self._format.settled, response.rollout))

    @cached_property
    def _format(self) -> ReplyFormat | None:
        return ReplyFormat(self.encoder) if self.encoder else None
