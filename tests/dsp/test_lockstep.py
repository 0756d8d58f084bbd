from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepkit.dsp.lockstep import batched, in_lockstep


def recorded(key=lambda _: None):
    """A batched function that adds `by`, and the lists that it was called with."""
    calls = []

    @batched(key)
    def added(values, *, by=1):
        calls.append(values)
        if 13 in values:
            raise ValueError("unlucky")
        return [x + by for x in values]

    return added, calls


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8))
def test_items_that_loop_for_longer_are_waited_for(starts):
    added, calls = recorded()

    def work(value):
        while value < 6:
            value = added(value)
        return added(value, by=-6)

    assert in_lockstep(work, starts) == [0] * len(starts)
    assert len(calls) == 7 - min(starts) and calls[-1] == [6] * len(starts)


def test_only_calls_with_one_key_and_the_same_options_are_joined():
    added, calls = recorded(lambda x: x % 2)
    assert in_lockstep(lambda x: added(x, by=x // 4), range(7)) == [0, 1, 2, 3, 5, 6, 7]
    assert sorted(calls) == [[0, 2], [1, 3], [4, 6], [5]]


def test_nested_items_join_those_of_other_outer_items():
    added, calls = recorded()
    sums = in_lockstep(lambda n: added(sum(in_lockstep(added, range(n)))), [2, 3, 4])
    assert sums == [4, 7, 11] and list(map(len, calls)) == [9, 3]


def test_an_error_reaches_each_item_that_made_the_call_and_no_other():
    added, _ = recorded(lambda x: x % 2)

    def work(value):
        try:
            return added(value)
        except ValueError:
            return None

    assert in_lockstep(work, [1, 2, 13]) == [None, 3, None]


def test_when_one_item_fails_the_others_close_what_they_hold():
    added, closed = recorded()[0], []

    @contextmanager
    def held(value):
        try:
            yield
        finally:
            closed.append(value)

    def work(value):
        with held(value):
            return added(1 // added(value, by=-1), by=0)

    with pytest.raises(ZeroDivisionError):
        in_lockstep(work, [0, 1, 2])
    assert sorted(closed) == [0, 1, 2]


def test_items_stay_together_while_python_specialises_their_code():
    added, calls = recorded()
    in_lockstep(lambda x: list(added(y) for y in [x]), range(20, 60))  # noqa: C400
    assert len(calls) == 1
