import inspect
import itertools

import pytest

from celery_workhorse.contracts.function_signatures import as_text, breaking_changes, from_text


def function(parameters):
    return eval(f"lambda {parameters}: locals()")


def changes(before, after):
    return breaking_changes(*(inspect.signature(function(side)) for side in (before, after)))


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("to, copies=1", "to, copies", "'copies' has lost its default"),
        ("to, **options", "to", "**options is gone"),
        ("to", "address", "'to' is gone"),
        ("a, b", "b, a", "'a' has moved from position 1 to 2"),
        ("a, b=1", "a, *, b=1", "'b' can no longer be given by position"),
        ("a, *rest", "a, b=1, *rest", "'b' would take a value from *rest"),
        ("a", "a, *, b", "'b' is new and required"),
    ],
)
def test_a_breaking_change_is_named(before, after, said):
    assert said in changes(before, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a", "a, b=1, *rest, c=2, **options"),
        ("a, b", "a=1, b=2"),
        ("a, /", "b, /"),
        ("*, a, b", "*, b, a"),
        ("*, a", "a"),
        ("*rest, **options", "*items, **more"),
        ("a, b=1", "a, *rest, **options"),
    ],
)
def test_a_compatible_change_passes(before, after):
    assert changes(before, after) == []


def all_functions():
    heads = ["", "a", "a=0", "b", "a, b", "b, a", "a, b=0", "a=0, b=0", "a, /", "b, /", "a, /, b", "a, b, /"]
    middles = ["", "*rest", "*, c", "*, c=0", "*, b", "*rest, a=0"]
    for parts in itertools.product(heads, middles, ["", "**options"]):
        try:
            yield function(", ".join(filter(None, parts)))
        except SyntaxError:
            continue


def calls_taken_by(candidate):
    taken = set()
    for count, size in itertools.product(range(4), range(4)):
        for names in itertools.combinations("abcz", size):
            try:
                candidate(*range(count), **dict.fromkeys(names))
            except TypeError:
                continue
            taken.add((count, names))
    return taken


def test_after_a_change_that_passes_python_takes_every_call_that_it_took_before():
    known = [(from_text(as_text(inspect.signature(one))), calls_taken_by(one)) for one in all_functions()]
    passed = 0
    for (before, old_calls), (after, new_calls) in itertools.product(known, known):
        if not breaking_changes(before, after):
            assert old_calls <= new_calls, (before, after)
            passed += 1
        else:
            assert before is not after
    assert passed > 3 * len(known)


def test_the_text_holds_no_default_and_no_annotation():
    def mail(to: str, /, token="hunter2", *, urgent: bool = False, **options) -> None: ...

    assert as_text(inspect.signature(mail)) == "(to, /, token=..., *, urgent=..., **options)"
