"""Chat completions, as each provider happens to speak them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from autorule.core.chat import COMMON_CONTROL_TOKENS, defuse_messages
from autorule.core.conversation import Message
from autorule.core.errors import RequestError, UsageError
from autorule.core.logs import logger
from autorule.core.messages import to_turn
from autorule.core.words import fewest_tokens
from autorule.llm.endpoint import Endpoint
from autorule.llm.generation import Generation, OnToken, Sampling
from autorule.llm.replies import MALFORMED, RejectedError, usage

_SMALLEST_CONTEXT = 256
_DROPPABLE = ("temperature", "thinking_token_budget")
# A model that may think sometimes answers at once, unless its block is opened for it.
_OPEN_THINKING = {
    "begun": [{"role": "assistant", "content": "", "reasoning_content": "\n"}],
    "continue_final_message": True,
    "add_generation_prompt": False,
}


class ChatClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._renamed: dict[str, str | None] = {}  # None drops a parameter.
        self._doubts_usage = False

    def complete(
        self, messages: Sequence[Message], affinity: Any, begun: Any = (), **parameters: Any
    ) -> Any:
        """A parameter that the server rejects is renamed or dropped, and the call made again."""
        messages = defuse_messages(messages, COMMON_CONTROL_TOKENS)
        renamed = dict(self._renamed)
        while True:
            sent = {new: v for name, v in parameters.items() if (new := renamed.get(name, name))}
            try:
                reply = self.endpoint.post(
                    "chat/completions", {"messages": [*messages, *begun], **sent}, affinity
                )
                break
            except RejectedError as error:
                if not (change := _adaptation(str(error), sent)):
                    raise
                renamed |= change
        for name in renamed.keys() - self._renamed.keys():
            if renamed[name] is None and name in (*_DROPPABLE, "max_tokens"):
                logger.warning(
                    f"the {self.endpoint.role} rejects its {name}, so its own default is used."
                )
        self._renamed |= renamed
        self._require_whole_prompt(messages, reply)
        return reply

    def thinking(self, enabled: bool | None, budget: int | None = None) -> dict[str, Any]:
        """Parameters for the servers that are known to take them. Others have `extra_body`."""
        endpoint = self.endpoint
        if enabled is None or not (endpoint.is_vllm or endpoint.is_llama_cpp):
            return {}
        switch: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": enabled}}
        name = "thinking_token_budget" if endpoint.is_vllm else "thinking_budget_tokens"
        return {**switch, name: budget} if budget else switch

    def _require_whole_prompt(self, messages: Sequence[Message], reply: Any) -> None:
        """Some servers cut a prompt to their context without a word."""
        read, _ = usage(reply)
        if not read or read >= 0.9 * sum(fewest_tokens(each["content"]) for each in messages):
            return
        finding = f"the server read {read} tokens of a longer prompt"
        if read >= _SMALLEST_CONTEXT:
            raise RequestError(f"{finding}, so it cut it (raise the server's context length)")
        if not self._doubts_usage:  # Too few for any context: more likely it counts oddly.
            self._doubts_usage = True
            logger.warning(f"by its own count, {finding}. Check that it does not cut prompts.")


def _adaptation(complaint: str, sent: dict[str, Any]) -> dict[str, str | None]:
    complaint = complaint.lower()
    if "logprob" in complaint and "logprobs" in sent:
        return {"logprobs": None, "top_logprobs": None}
    if dropped := [name for name in _DROPPABLE if name in complaint and name in sent]:
        return dict.fromkeys(dropped)
    if not (limit := sent.get("max_tokens")) or "max_tokens" not in complaint:
        return {}
    if "max_completion_tokens" in complaint and re.search("support|instead", complaint):
        return {"max_tokens": "max_completion_tokens"}
    # A large limit can exceed the server's own. A small one is the judge's, and must stay.
    return {"max_tokens": None} if limit >= _SMALLEST_CONTEXT else {}


class EndpointModel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._client = ChatClient(endpoint)
        self._skips_thinking = False

    def generate(
        self,
        conversations: Sequence[Sequence[Message]],
        sampling: Sampling,
        on_token: OnToken = lambda: None,
    ) -> Iterator[tuple[int, Generation]]:
        return self._client.endpoint.each(lambda each: self._one(each, sampling), conversations)

    def _one(self, messages: Sequence[Message], sampling: Sampling) -> Generation:
        parameters = {"max_tokens": sampling.max_tokens, "temperature": sampling.temperature}
        parameters |= self._client.thinking(sampling.thinking, sampling.thinking_tokens)
        if sampling.template_kwargs:
            parameters["chat_template_kwargs"] = json.loads(sampling.template_kwargs)
        ask = partial(self._client.complete, messages, messages, **parameters)
        try:
            if sampling.thinking and self._skips_thinking:
                return read_generation(ask(**_OPEN_THINKING))
            answer = read_generation(ask())
            if sampling.thinking and not answer.reasoning and self._client.endpoint.is_llama_cpp:
                with suppress(RejectedError):  # Older servers cannot go on from a begun reply.
                    if (again := read_generation(ask(**_OPEN_THINKING))).reasoning:
                        self._skips_thinking, answer = True, again
            return answer
        except RequestError as error:
            return Generation(error=str(error))
        except MALFORMED:
            return Generation(error="the server's reply is not a chat completion")


def read_generation(reply: Any) -> Generation:
    choice = reply["choices"][0]
    message = choice.get("message", {}) if choice.get("logprobs") else choice["message"]
    try:
        turn = to_turn({"content": None, **message, "role": "assistant"}, "", between_parts="")
    except UsageError as error:
        raise ValueError(error) from None
    return Generation.of(turn, choice.get("finish_reason") == "length", usage(reply))
