"""Run code that is written for one recording on many, so that their tensor operations are shared.

Which steps a recording needs depends on what it holds, so the decisions stay plain Python, and the arithmetic is in
`batched` functions. Under `in_lockstep`, each recording's code pauses at such a call. Those that are furthest behind in
the program go first, which brings all back into step after a branch or a loop, and their calls are made as one.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial, wraps
from itertools import accumulate, groupby
from types import CodeType, FrameType
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet


class _Call(NamedTuple):
    function: Callable[..., list[Any]]
    key: Hashable
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class _Task(greenlet):
    """One item's code. While paused, it is at `place` in the program, and waits for the answers to `calls`."""

    place: tuple[int, ...]
    calls: list[_Call]


def batched[Value](key: Callable[..., Hashable]) -> Callable[[Callable[..., list[Value]]], Callable[..., Value]]:
    """Make a function of lists, with an entry for each recording, callable for one recording.

    Each positional argument becomes a list, and the function returns a list. No entry may depend on the others.
    Calls are joined only if their keyword arguments are equal, and `key` gives the same for their positional ones.
    """

    def decorate(function: Callable[..., list[Value]]) -> Callable[..., Value]:
        @wraps(function)
        def for_one(*arguments: Any, **options: Hashable) -> Value:
            (answer,) = _answers([_Call(function, (key(*arguments), *options.items()), arguments, options)])
            if isinstance(answer, Exception):
                raise answer
            return answer  # type: ignore[no-any-return]

        return for_one

    return decorate


def shared[Value](function: Callable[..., Value]) -> Callable[..., Value]:
    """Let items that pass the very same objects, such as one example, share one call and its result."""

    @batched(lambda *arguments: tuple(map(id, arguments)))
    @wraps(function)
    def once(*lists: list[Any], **options: Hashable) -> list[Value]:
        return [function(*(values[0] for values in lists), **options)] * len(lists[0])

    return once


def in_lockstep[Item, Value](function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """`map`, with the items' `batched` calls joined. It may be nested.

    The items take turns on this thread, so they must not set its state, such as torch's gradient mode.
    An error in a joined call is raised in each item that made it.
    """
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    tasks = [_Task(partial(function, item)) for item in items]
    try:
        results = {task: task.switch() for task in tasks}
        while paused := [task for task in tasks if not task.dead]:
            place = min(task.place for task in paused)
            due = [task for task in paused if task.place == place]
            answers = iter(_answers([call for task in due for call in task.calls], place))
            for task in due:
                results[task] = task.switch([next(answers) for _ in task.calls])
        return list(results.values())
    finally:
        for task in tasks:
            while task:  # started, and not ended: let it close what it holds
                task.throw()


def _answers(calls: list[_Call], inner: tuple[int, ...] = ()) -> list[Any]:
    """Each call's result or error. Within a task, they are left to whoever runs it."""
    if isinstance(task := getcurrent(), _Task) and task.parent is not None:
        task.calls, task.place = calls, _place(sys._getframe()) + inner
        return task.parent.switch()  # type: ignore[no-any-return]
    alike, answers = defaultdict[Hashable, list[int]](list), dict[int, Any]()
    for number, call in enumerate(calls):
        alike[call.function, call.key].append(number)
    for numbers in alike.values():
        function, _, _, options = calls[numbers[0]]
        try:
            results = function(*map(list, zip(*(calls[k].arguments for k in numbers), strict=True)), **options)
        except Exception as error:
            results = [error] * len(numbers)
        answers.update(zip(numbers, results, strict=True))
    return [answers[number] for number in range(len(calls))]


def _place(frame: FrameType | None) -> tuple[int, ...]:
    """The instruction that each function on the stack has reached, outermost first."""
    instructions = []
    while frame:
        instructions.append(_ends(frame.f_code)[frame.f_lasti // 2])
        frame = frame.f_back
    return tuple(reversed(instructions))


@cache
def _ends(code: CodeType) -> list[int]:
    """For each instruction, the last one for the same piece of source, since Python may move a call among them."""
    counts = [len(list(run)) for _, run in groupby(code.co_positions())]
    return [end for end, count in zip(accumulate(counts), counts, strict=True) for _ in range(count)]
