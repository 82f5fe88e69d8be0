"""Count what endpoints are asked, and stop before a cap on calls or cost could be passed.

Each call first reserves the most that it could cost, so the caps hold at any concurrency.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from autorule.core.config import Price
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import process_count
from autorule.llm.replies import MALFORMED, Reply, price_key, usage

_SURCHARGE_MARGIN = 2  # Reasoning that no limit bounds varies from call to call.


class BudgetError(AutoRuleError):
    """The next call could pass a cap."""


@dataclass
class Bill:
    """One call's tokens: the most that they could be, until the server says."""

    read: int
    written: int
    is_reported: bool = False

    @classmethod
    def at_most(cls, body: dict[str, Any]) -> "Bill":
        """No token is shorter than a byte. A token id takes at least two, with its comma."""
        size = len(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
        prompts = len(body["prompt"]) if "prompt" in body else 1
        return cls(size, prompts * body.get("n", 1) * (_output_limit(body) or 0))

    def settle(self, reply: Reply) -> None:
        if reply.status >= 400:
            self.waive()
        with suppress(*MALFORMED):
            if any(reported := usage(json.loads(reply.text))):
                (self.read, self.written), self.is_reported = reported, True

    def waive(self) -> None:
        self.read, self.written, self.is_reported = 0, 0, True


@dataclass
class Spent:
    calls: int = 0
    unreported: int = 0  # Calls with no count of tokens. Each is charged at its most.
    read: int = 0
    written: int = 0
    cost: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.calls:,} call{'s' * (self.calls != 1)}"]
        if self.read or self.written:
            parts.append(f"{self.read:,} prompt and {self.written:,} output tokens")
        if self.unreported:
            parts.append(f"no count of tokens for {self.unreported:,}")
        if self.cost is not None:
            parts.append(f"a cost of {'at most ' * bool(self.unreported)}{money(self.cost)}")
        return ", ".join(parts)


class Budget:
    def __init__(self, max_calls: int | None = None, max_cost: float | None = None) -> None:
        self._max_calls, self._max_cost = max_calls, max_cost
        self.spent: dict[str, Spent] = defaultdict(Spent)  # By role.
        self._reserved: list[float] = []  # For the calls in flight.
        # By role, once it has answered: the most that it has charged above a call's bound.
        self._surcharges: dict[str, float] = {}
        self._settled = threading.Condition()
        self.how_to_go_on = "Every answer so far is saved, and the same command continues."

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process may spend what is left."""
        calls, cost = self._max_calls, self._max_cost
        return Budget, (
            calls and calls - sum(each.calls for each in self.spent.values()),
            cost and cost - sum(each.cost or 0 for each in self.spent.values()),
        )

    def note_unsaved(self, cause: str) -> None:
        self.how_to_go_on = (
            f"The verdicts so far are not kept, since {cause}, so a rerun pays for them again."
        )

    @property
    def is_capped(self) -> bool:
        return self._max_calls is not None or self._max_cost is not None

    def admit(self, role: str, price: Price | None) -> None:
        """For each endpoint, before any work depends on it."""
        if self._max_cost is not None and price is None:
            raise UsageError(
                f"--max-cost needs the {role}'s price for a million tokens. Give it as in "
                f"--set '{price_key(role)}={{input: 0.5, output: 2}}', with 0 if it is free."
            )
        self.spent.setdefault(role, Spent())

    @contextmanager
    def call(self, role: str, price: Price | None, body: dict[str, Any]) -> Iterator[Bill]:
        bill = Bill.at_most(body)
        bound = price.of(bill.read, bill.written) if price else 0
        is_endless = body.get("messages") and not _output_limit(body)
        if is_endless and self._max_cost is not None and price and price.output:
            raise BudgetError(
                f"The {role} was to be called with no limit on its output, so --max-cost could "
                "not hold. Give it a max_tokens that it accepts, or use --max-calls."
            )
        with self._settled:
            most = self._reserve(role, bound)
            spent = self.spent[role]
            spent.calls += 1
        try:
            yield bill
        finally:
            with self._settled:
                self._reserved.remove(most)
                if bill.is_reported:
                    spent.read, spent.written = spent.read + bill.read, spent.written + bill.written
                spent.unreported += not bill.is_reported
                if price:
                    spent.cost = (spent.cost or 0) + (cost := price.of(bill.read, bill.written))
                    self._surcharges[role] = max(
                        self._surcharges.get(role, 0), _SURCHARGE_MARGIN * (cost - bound)
                    )
                self._settled.notify_all()

    def _reserve(self, role: str, bound: float) -> float:
        """Calls in flight seldom cost their most, so a call that does not fit waits for them.

        A role's first call goes alone, since a host may add a prompt of its own to each.
        """
        most = bound
        while self._max_cost is not None:
            most = bound + self._surcharges.get(role, 0)
            left = self._max_cost - sum(each.cost or 0 for each in self.spent.values())
            if most + sum(self._reserved) <= left and (
                role in self._surcharges or not self._reserved
            ):
                break
            if not self._reserved:
                raise BudgetError(
                    f"Stopped before --max-cost: {money(max(left, 0))} is left, and the next call "
                    f"could cost {money(most)}. {self.how_to_go_on}"
                )
            self._settled.wait()
        calls = sum(each.calls for each in self.spent.values())
        if self._max_calls is not None and calls >= self._max_calls:
            raise BudgetError(f"Stopped at --max-calls, after {calls:,} calls. {self.how_to_go_on}")
        self._reserved.append(most)
        return most


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def current() -> Budget:
    """Unless one was asked for, there is no cap."""
    return _current.get() or Budget()


@contextmanager
def keeping_to(budget: Budget) -> Iterator[Budget]:
    """For the endpoints that are opened within. They keep to it for as long as they are used."""
    token = _current.set(budget)
    try:
        yield budget
    finally:
        _current.reset(token)


def shared_out(max_calls: int | None, max_cost: float | None) -> Budget:
    """Under a launcher, each process keeps to its share."""
    if min(max_calls or 0, max_cost or 0) < 0:
        raise UsageError("A cap on calls or cost cannot be negative. Give 0 or more.")
    ranks = process_count()
    return Budget(max_calls and max_calls // ranks, max_cost and max_cost / ranks)


def money(amount: float) -> str:
    """In the currency of the prices."""
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.6f}".rstrip("0")


def _output_limit(body: dict[str, Any]) -> int | None:
    return body.get("max_completion_tokens") or body.get("max_tokens")
