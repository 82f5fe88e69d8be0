"""The one HTTP client, with the one retry layer, for OpenAI-compatible servers."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import httpx
import tenacity

from autorule.chat import COMMON_CONTROL_TOKENS, Message, defuse_messages
from autorule.config import ServedModelConfig
from autorule.errors import AutoRuleError, RequestError, UsageError, first_line
from autorule.files import digest
from autorule.llm.base import Generation, Sampling, split_reasoning

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 60
_REST_SECONDS = 30
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=30)

# What a reply of the wrong shape raises when it is indexed.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError)


class _PassingError(RequestError):
    """A failure that may be gone on the next try."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return min(max(getattr(error, "retry_after", 0), _BACKOFF(state)), _LONGEST_WAIT_SECONDS)


class Endpoint:
    """A server and the model on it. `role` is the config section that names them."""

    def __init__(self, config: ServedModelConfig, role: str) -> None:
        self._config, self._role = config, role
        self._key = config.api_key(role)
        self.urls = (str(config.url), *config.replicas)
        self._failed_at = dict.fromkeys(self.urls, -math.inf)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(config.timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=config.concurrency),
        )

    @cached_property
    def card(self) -> dict[str, Any]:
        """The model's entry in the server's list. Asking for it proves the server is there."""
        name, role = self._config.model, self._role
        url, reply = self._first_model_list()
        self._stop_if_refused(reply)
        try:
            cards = {card["id"]: card for card in reply.json()["data"]}
        except MALFORMED:
            cards = {}
        if name is None and len(cards) == 1:
            return next(iter(cards.values()))
        # Only vLLM's list is sure to be whole: other servers also answer to aliases.
        if name is None or (name not in cards and any(map(_is_vllm, cards.values()))):
            listed = ", ".join(list(cards)[:10]) or "no models"
            raise UsageError(f"{url} lists {listed}. Name the model to use with --{role}.")
        return cards.get(name, {"id": name})

    @property
    def model(self) -> str:
        return self.card["id"]

    @property
    def is_vllm(self) -> bool:
        return _is_vllm(self.card)

    @property
    def identity(self) -> str:
        name = self._config.model or self.model
        name = os.path.basename(name.rstrip("/")) if os.path.isabs(name) else name
        return f"{name}@{self._config.revision}" if self._config.revision else name

    def post(self, route: str, body: dict[str, Any], affinity: Any) -> Any:
        """Raises `RequestError` if this call fails, and `AutoRuleError` if every call would.

        Calls with equal `affinity` go to one replica while it answers, to share its prefix cache.
        """
        ranked = sorted(self.urls, key=lambda url: digest([url, affinity]))

        def attempt() -> Any:
            # The first replica that has not failed lately, or else the longest rested.
            rested = time.monotonic() - _REST_SECONDS
            url = min(ranked, key=lambda url: max(self._failed_at[url], rested))
            try:
                return self._post_once(f"{url}/{route}", {"model": self.model, **body})
            except _PassingError:
                self._failed_at[url] = time.monotonic()
                raise

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingError),
            stop=tenacity.stop_after_attempt(self._config.retries + len(ranked)),
            wait=lambda state: _wait(state) if state.attempt_number >= len(ranked) else 0,
            reraise=True,
        )
        return retrying(attempt)

    def chat(self, messages: Sequence[Message], affinity: Any, **parameters: Any) -> Any:
        messages = defuse_messages(messages, COMMON_CONTROL_TOKENS)
        return self.post("chat/completions", {"messages": messages, **parameters}, affinity)

    def metrics(self) -> str:
        """The Prometheus pages of the replicas that have one."""
        pages = []
        for url in self.urls:
            with suppress(httpx.HTTPError):
                page = self._client.get(f"{url.removesuffix('/v1')}/metrics")
                pages.append(page.raise_for_status().text)
        return "\n".join(pages)

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Run `call` on the items concurrently; yield each index and result as it arrives."""
        _ = self.card  # Fail once here, not once in every thread.
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            indices = {pool.submit(call, item): index for index, item in enumerate(items)}
            for future in as_completed(indices):
                yield indices[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _first_model_list(self) -> tuple[str, httpx.Response]:
        for url in self.urls:
            try:
                return url, self._client.get(f"{url}/models")
            except httpx.HTTPError as error:
                cause = first_line(error)
        role = self._role
        start = " (`autorule serve judge`)" if role == "judge" else ""
        raise AutoRuleError(
            f"Cannot reach the {role} at {' or '.join(self.urls)}: {cause}\n"
            f"Start the server{start}, or correct --{role}-url."
        )

    def _post_once(self, url: str, body: dict[str, Any]) -> Any:
        try:
            reply = self._client.post(url, json=body)
        except httpx.HTTPError as error:
            raise _PassingError(f"no answer from the server: {first_line(error)}") from None
        self._stop_if_refused(reply)
        if reply.status_code == 404:
            raise AutoRuleError(
                f"{url} is not a known route or model ({self._describe(reply)}). "
                f"Check --{self._role} and --{self._role}-url."
            )
        if reply.status_code in (408, 429) or reply.is_server_error:
            retry_after = reply.headers.get("Retry-After", "")
            raise _PassingError(
                self._describe(reply), int(retry_after) if retry_after.isdigit() else 0
            )
        if not reply.is_success:
            raise RequestError(self._describe(reply))
        try:
            answer = reply.json()
            failed = answer.get("error")  # Some routers put errors inside a 200.
        except MALFORMED:
            failed = True
        if failed:
            raise _PassingError(self._describe(reply))
        return answer

    def _stop_if_refused(self, reply: httpx.Response) -> None:
        refusal = f"The {self._role} at {reply.url} refused the call"
        if reply.status_code in (401, 403):
            raise AutoRuleError(
                f"{refusal} ({self._describe(reply)}). Export a valid key, and name its variable "
                f"with --set {self._role}.api_key_env=NAME."
            )
        if reply.status_code == 402 or (reply.is_error and "insufficient_quota" in reply.text):
            raise AutoRuleError(
                f"{refusal} ({self._describe(reply)}). Add credit and run it again."
            )

    def _describe(self, reply: httpx.Response) -> str:
        text = reply.text.replace(self._key, "[key]") if self._key else reply.text
        return f"HTTP {reply.status_code}: {' '.join(text.split())[:200]}"


def _is_vllm(card: dict[str, Any]) -> bool:
    return card.get("owned_by") == "vllm"


class EndpointModel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def generate(
        self, conversations: Sequence[Sequence[Message]], sampling: Sampling
    ) -> Iterator[tuple[int, Generation]]:
        return self._endpoint.each(lambda messages: self._one(messages, sampling), conversations)

    def _one(self, messages: Sequence[Message], sampling: Sampling) -> Generation:
        try:
            choice = self._endpoint.chat(
                messages,
                affinity=messages,
                max_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
            )["choices"][0]
            message = choice["message"]
            inline, text = split_reasoning(message.get("content") or "")
            reasoning = message.get("reasoning") or message.get("reasoning_content") or inline
            return Generation(text, reasoning.strip(), choice.get("finish_reason") == "length")
        except RequestError as error:
            return Generation(error=str(error))
        except MALFORMED:
            return Generation(error="the server's reply is not a chat completion")
