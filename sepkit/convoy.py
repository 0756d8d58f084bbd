"""Let several files' separations, each with its own control flow, share their heavy batched calls.

Each file runs in a thread. A `shared` function waits until every unfinished file has reached such a call,
then runs once on the joined rows of all calls that agree in their other arguments. Who shares with whom
depends only on the files and their order, so a run can be repeated exactly.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")
_member = threading.local()


@dataclass
class _Call:
    function: Callable[..., Any]
    rows: Tensor
    others: tuple[Any, ...]
    answer: Future[Any] = field(default_factory=Future)

    def joins(self, other: "_Call") -> bool:
        alike = self.function is other.function and self.rows.shape[1:] == other.rows.shape[1:]
        return alike and _equal(self.others, other.others)


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor):
        return left is right or torch.equal(left, right)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(_equal, left, right))
    return bool(left == right)


def _answer(calls: list[_Call]) -> None:
    while calls:
        joining = [call.joins(calls[0]) for call in calls]
        group, calls = (
            [call for call, joins in zip(calls, joining, strict=True) if joins == side] for side in (True, False)
        )
        try:
            result = group[0].function(torch.cat([call.rows for call in group]), *group[0].others)
            sizes = [len(call.rows) for call in group]
            parts = (
                result.split(sizes)
                if isinstance(result, Tensor)
                else zip(*(x.split(sizes) for x in result), strict=True)
            )
            for call, part in zip(group, parts, strict=True):
                call.answer.set_result(part)
        except Exception as error:
            for call in group:
                call.answer.set_exception(error)


def accompanied() -> bool:
    """Whether this thread is one of a convoy."""
    return hasattr(_member, "meet")


def shared(function: Function) -> Function:
    """Mark a function that treats the rows of its first argument independently, and returns a row for each."""

    @wraps(function)
    def call(rows: Tensor, *others: Any) -> Any:
        if not accompanied():
            return function(rows, *others)
        _member.meet(request := _Call(function, rows, others))
        return request.answer.result()

    return cast(Function, call)


def in_convoy(works: Sequence[Callable[[], Value]]) -> list[Future[Value]]:
    """Run the works side by side until all have finished, and return what each returned or raised."""
    outcomes: list[Future[Value]] = [Future() for _ in works]
    waiting: dict[int, _Call | None] = {}
    arrivals = threading.Semaphore(0)

    def travel(place: int) -> None:
        def meet(call: _Call | None) -> None:
            waiting[place] = call
            arrivals.release()

        _member.meet = meet
        try:
            outcomes[place].set_result(works[place]())
        except BaseException as error:
            outcomes[place].set_exception(error)
        meet(None)

    for place in range(len(works)):
        threading.Thread(target=travel, args=(place,), daemon=True).start()
    expected = len(works)
    while expected:
        for _ in range(expected):
            arrivals.acquire()
        calls = [call for place in sorted(waiting) if (call := waiting.pop(place))]
        expected = len(calls)
        _answer(calls)
    return outcomes
