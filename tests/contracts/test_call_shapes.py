"""The verdict on a call's shape, against what Python does with the call."""

import inspect
import itertools

from celery_workhorse.contracts import call_shapes
from celery_workhorse.contracts.call_shapes import Lack, Shape
from celery_workhorse.contracts.function_signatures import as_text

FUNCTIONS = [
    eval(f"lambda {parameters}: locals()")
    for parameters in (
        *(
            "",
            "a",
            "b",
            "a, b",
            "b, a",
            "a, b=0",
            "a=0, b=0",
            "a, c=0, b=0",
            "a, c=0",
            "a, *, b",
            "a, *, b=0",
        ),
        *("a, /", "a, /, b=0", "a, *rest", "a, b, *rest", "*rest, b=0", "a, **more", "b, **more", "**more"),
        "*rest, **more",
    )
]
CALLS = [
    (tuple(range(1, count + 1)), dict.fromkeys(names, -1))
    for count in range(4)
    for size in range(3)
    for names in itertools.combinations("abc", size)
]


def outcome(function, args, kwargs):
    try:
        return function(*args, **kwargs)
    except TypeError:
        return None


def meets(function, lack):
    offered = set(call_shapes.offered(function))
    return bool({lack, Lack(lack.kind)} & offered) and lack not in set(call_shapes.exceptions(function))


def test_a_call_waits_exactly_if_it_would_raise_or_misplace_a_value_and_its_own_release_ends_the_wait():
    waits = 0
    for producer, worker, (args, kwargs) in itertools.product(FUNCTIONS, FUNCTIONS, CALLS):
        sent, own = (Shape(as_text(inspect.signature(function))) for function in (producer, worker))
        header, meant = (
            call_shapes.of_call(sent, (len(args),), tuple(kwargs)),
            outcome(producer, args, kwargs),
        )
        assert bool(header) == (meant is not None)
        if meant is None:
            continue
        lack = call_shapes.lack(own.parameters, call_shapes.read(header, None), frozenset(kwargs))
        got = outcome(worker, args, kwargs)
        # A keyword that went to **more may have a parameter of its own now.
        is_right = got is not None and all(got[n] == meant[n] for n in "abc" if n in got and n in meant)
        assert (lack is None) == is_right, (sent, own, args, kwargs)
        if lack:
            waits += 1
            assert (meets(sent, lack), meets(own, lack)) == (True, False), (sent, own, args, kwargs, lack)
    assert waits > 1000


def test_a_keyword_that_is_not_in_the_code_stays_out_of_the_header():
    assert (
        call_shapes.of_call(Shape("(to, **more)"), (0,), ("to", "ann@example.com")) == "(to, **more);0;**,to"
    )
