"""The one HTTP client, with the one retry layer, for OpenAI-compatible servers."""

import ipaddress
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity

from autorule.core import secrets
from autorule.core.config import ServedModelConfig
from autorule.core.errors import TEMPORARY, AutoRuleError, RequestError, UsageError, first_line
from autorule.core.files import digest, parse_json
from autorule.core.logs import warn_once
from autorule.core.schema import merged
from autorule.llm import budget
from autorule.llm.pace import Pace
from autorule.llm.replies import MALFORMED, PassingError, RateLimitError, Reply, flag

_CONNECT_SECONDS = 10
_REST_SECONDS = 30
_FEWEST_FAILURES_OF_AN_OUTAGE = 8
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=30)
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/?]+)")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ssl_context = cache(httpx.create_ssl_context)  # Reading the certificates is slow.
T = TypeVar("T")
R = TypeVar("R")


class Endpoint:
    """A server and the model on it. `role` is the config section that names them."""

    def __init__(self, config: ServedModelConfig, role: str) -> None:
        self._config, self.role, self.price = config, role, config.price
        self._key = config.api_key(role)
        self.extra_body, keys = secrets.resolved(config.extra_body, role)
        self._keys = (self._key, *keys)
        self._budget = budget.current()  # Now, since worker threads have contexts of their own.
        self._budget.admit(role, config.price)
        self.urls = (str(config.url), *config.replicas)
        self._failed_at = dict.fromkeys(self.urls, -math.inf)
        self._failing: dict[str, str] = {}  # The calls that have failed since the last success.
        headers = {"Authorization": f"Bearer {self._key}"}
        if "api-version=" in self.urls[0]:  # Azure takes only its own tokens as bearers.
            headers["api-key"] = self._key
        self._headers = headers if self._key else {}
        self._idle: list[httpx.Client] = []
        self._pace = Pace()

    @cached_property
    def card(self) -> dict[str, Any]:
        """The model's entry in the server's list. Asking for it proves the server is there."""
        deployment = _DEPLOYMENT.search(self.urls[0])
        name = self._config.model or (deployment and deployment[1])
        url, reply = self._first_model_list()
        if reply.status in (401, 403):
            self._require_valid_key(url, name)
        else:
            reply.stop_if_refused(self.role, reply.status)
        try:
            cards = {card["id"]: card for card in parse_json(reply.text, reply.url)["data"]}
        except (UsageError, *MALFORMED):
            cards = {}
        if name is None and len(cards) == 1:
            return next(iter(cards.values()))
        # Only vLLM's list is sure to be whole: other servers also answer to aliases.
        if name is None or (name not in cards and any(map(_is_vllm, cards.values()))):
            listed = ", ".join(list(cards)[:10]) or "no models"
            raise UsageError(
                f"{reply.url} lists {listed}. Name the model to use with {flag(self.role)}."
            )
        if name in cards or len(cards) != 1:
            return cards.get(name, {"id": name})
        (only,) = cards.values()
        if _bare(name) != _bare(str(only["id"])):
            warn_once(
                f"{reply.url} lists only {only['id']}, but the {self.role} is named {name}, and "
                f"its answers are recorded under that name. If they differ, fix {flag(self.role)}."
            )
        return {**only, "id": name}

    @property
    def model(self) -> str:
        return self.card["id"]

    @property
    def is_vllm(self) -> bool:
        return _is_vllm(self.card)

    @property
    def serves_a_hub_model(self) -> bool:
        """vLLM says what it loaded. A Hub id means one model everywhere, and a path does not."""
        return self.is_vllm and bool(_HUB_ID.fullmatch(str(self.card.get("root"))))

    @property
    def is_llama_cpp(self) -> bool:
        return self.card.get("owned_by") == "llamacpp"

    @property
    def identity(self) -> str:
        name = self._config.model or self.model
        name = os.path.basename(name.rstrip("/")) if os.path.isabs(name) else name
        return f"{name}@{self._config.revision}" if self._config.revision else name

    def post(self, route: str, body: dict[str, Any], affinity: Any) -> Any:
        """Raises `RequestError` if this call fails, and `AutoRuleError` if every call would.

        Calls with equal `affinity` go to one replica while it answers, to share its prefix cache.
        """
        config = self._config
        # In an outage, thousands of calls must not each wait out their own deadline.
        if len(failing := [*self._failing.values()]) >= max(
            config.concurrency, _FEWEST_FAILURES_OF_AN_OUTAGE
        ):
            raise RequestError(failing[-1])
        ranked = sorted(self.urls, key=lambda url: digest([url, affinity]))
        deadline = time.monotonic() + config.total_seconds
        whole = merged({"model": self.model, **body}, self.extra_body)
        sent = {name: value for name, value in whole.items() if value is not None}

        def attempt() -> Any:
            """A wait for a rate limit takes none of a call's tries, and none of its time."""
            nonlocal deadline
            while True:
                deadline += self._pace.wait()
                # The first replica that has not failed lately, or else the longest rested.
                now = time.monotonic()
                rested = now - _REST_SECONDS
                url = min(ranked, key=lambda url: max(self._failed_at[url], rested))
                seconds = max(0.01, min(config.timeout, deadline - now))
                try:
                    return self._call(_address(url, route), sent, seconds).answer(self.role)
                except PassingError as error:
                    self._failed_at[url] = time.monotonic()
                    has_replica = min(self._failed_at.values()) < rested
                    if has_replica or not self._waits_out(error, now):
                        raise

        def wait(state: tenacity.RetryCallState) -> float:
            asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
            return max(asked, _BACKOFF(state)) if state.attempt_number >= len(ranked) else 0

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PassingError),
            stop=tenacity.stop_after_attempt(config.retries + len(ranked))
            | tenacity.stop_before_delay(config.total_seconds),
            wait=wait,
            reraise=True,
        )
        try:
            answer = retrying(attempt)
        except PassingError as error:
            self._failing[digest(affinity)] = reason = f"{error}{TEMPORARY}"
            raise RequestError(reason) from None
        self._failing.clear()
        self._pace.answered()
        return answer

    def _waits_out(self, error: PassingError, started: float) -> bool:
        is_limit = isinstance(error, RateLimitError) and self._config.retries > 0
        is_brief = error.retry_after < self._config.total_seconds
        return is_limit and is_brief and self._pace.refused(started, error.retry_after)

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        """One for each call in flight. A shared one scans all its connections for every call."""
        try:
            client = self._idle.pop()
        except IndexError:
            client = httpx.Client(
                headers=self._headers,
                timeout=_CONNECT_SECONDS,
                verify=_ssl_context(),
                mounts=past_proxies(self.urls),
            )
        try:
            yield client
        finally:
            self._idle.append(client)

    def metrics(self) -> str:
        """The Prometheus pages of the replicas that have one."""
        pages = []
        for url in self.urls:
            with suppress(httpx.HTTPError), self._client() as client:
                page = client.get(_address(url, "/metrics"))
                pages.append(page.raise_for_status().text)
        return "\n".join(pages)

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Run `call` on the items concurrently; yield each index and result as it arrives."""
        _ = self.card  # Fail once here, not once in every thread.
        self._failing.clear()
        return as_they_finish(call, items, self._config.concurrency)

    def _first_model_list(self) -> tuple[str, Reply]:
        for url in self.urls:
            try:
                return url, self._send(_address(url, "models"), None, self._greeting_seconds)
            except PassingError as error:
                cause = error
        start = " (`autorule serve judge`)" if self.role == "judge" else ""
        raise AutoRuleError(
            f"Cannot reach the {self.role} at {' or '.join(self.urls)}: {cause}\n"
            f"Start the server{start}, or correct {flag(self.role, 'url')}."
        )

    def _require_valid_key(self, url: str, name: str | None) -> None:
        """A key may be allowed to chat, and not to list. A chat of no messages costs nothing."""
        with suppress(PassingError):
            body: dict[str, Any] = {"model": name, "messages": []}
            reply = self._call(_address(url, "chat/completions"), body, self._greeting_seconds)
            reply.stop_if_refused(self.role, reply.status)

    @property
    def _greeting_seconds(self) -> float:
        return min(self._config.timeout, 60)

    def _call(self, url: str, body: dict[str, Any], seconds: float) -> Reply:
        """A call that times out may still be charged for."""
        with self._budget.call(self.role, self._config.price, body) as bill:
            try:
                reply = self._send(url, body, seconds)
            except PassingError as error:
                if isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
                    bill.waive()
                raise
            bill.settle(reply)
            return reply

    def _send(self, url: str, body: dict[str, Any] | None, seconds: float) -> Reply:
        """Read in pieces, since a server that sends blank lines never trips a read timeout."""
        end, content = time.monotonic() + seconds, bytearray()
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        try:
            method = "GET" if body is None else "POST"
            with (
                self._client() as client,
                client.stream(method, url, json=body, timeout=timeout) as reply,
            ):
                for piece in reply.iter_bytes():
                    content += piece
                    if time.monotonic() > end:
                        raise httpx.ReadTimeout("timed out")
        except httpx.HTTPError as error:
            raise PassingError(f"no answer from the server: {first_line(error)}") from error
        text = content.decode(errors="replace")
        return Reply(url, reply.status_code, reply.headers, text, self._keys)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return f".{host}".endswith(".localhost")


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return is_loopback(host) or host in ("0.0.0.0", "::")


def past_proxies(urls: Sequence[str]) -> dict[str, None]:
    """httpx's mounts. A proxy would get the text and the key, and could not reach this machine."""
    return {
        f"{parts.scheme}://{parts.netloc}": None for parts in map(urlsplit, filter(is_local, urls))
    }


def _address(url: str, route: str) -> str:
    """A route that begins with a slash lies outside the OpenAI API."""
    base, mark, query = url.partition("?")
    path = base.removesuffix("/v1") + route if route[0] == "/" else f"{base}/{route}"
    return path + mark + query


def _bare(name: str) -> str:
    """Without the folder, owner or tag that servers add."""
    return name.rpartition("/")[2].removesuffix(":latest").removesuffix(".gguf").lower()


def _is_vllm(card: dict[str, Any]) -> bool:
    return card.get("owned_by") == "vllm"


def as_they_finish(
    call: Callable[[T], R], items: Sequence[T], workers: int
) -> Iterator[tuple[int, R]]:
    """Yield each item's index and result. An exception stops the calls that have not begun.

    The threads are daemons, unlike an executor's, so Ctrl-C need not wait for a slow server. A
    worker begins its next call only once its last result has been taken, and so saved.
    """
    waiting = iter(enumerate(items))
    finished: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    jobs: queue.SimpleQueue[tuple[int, T] | None] = queue.SimpleQueue()

    def work() -> None:
        while job := jobs.get():
            try:
                finished.put((job[0], call(job[1]), None))
            except BaseException as error:
                finished.put((job[0], None, error))

    workers = min(workers, len(items))
    for _ in range(workers):
        jobs.put(next(waiting))
        threading.Thread(target=work, daemon=True).start()
    try:
        in_flight, stop = workers, None
        while in_flight:
            index, result, error = finished.get()
            in_flight -= 1
            if isinstance(error, budget.BudgetError):  # The calls in flight are paid for.
                stop = error
            elif error:
                raise error
            else:
                yield index, result
            if not stop and (job := next(waiting, None)):
                jobs.put(job)
                in_flight += 1
        if stop:
            raise stop
    finally:
        for _ in range(workers):
            jobs.put(None)
