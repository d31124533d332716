import datetime
import decimal
import enum
import json
import uuid

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view, view_within
from tests.contracts.strategies import json_values, seeded

STORABLE = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


def test_the_size_is_the_one_that_postgresql_measures(sql):
    @seeded(400)
    @given(json_values(STORABLE, st.integers() | st.floats(allow_nan=False, allow_infinity=False)))
    @example([-0.0, 1e22, 1.5e-7, 5e-324, 1.7976931348623157e308, 10**40, "\x7f\x1f\u2028😀", {}, []])
    def compare(value):
        (size,) = sql.execute("SELECT octet_length(%s::text::jsonb::text)", [json.dumps(value)]).fetchone()
        assert json_view(value) == (value, size)

    compare()


@pytest.mark.parametrize(("text", "size"), [("\0", 8), ("\ud800", 8), ("é\udfff", 10), ("\ud83d\ude00", 6)])
def test_what_jsonb_refuses_counts_as_its_escape(text, size):
    assert json_view(text)[1] == json_view(json.loads(json.dumps(text)))[1] == size


def test_python_types_are_seen_as_json():
    value = {
        1: (datetime.datetime(2030, 1, 2, 3, 4, tzinfo=datetime.timezone.utc), datetime.date(2030, 1, 2)),
        None: [decimal.Decimal("1.10"), uuid.UUID(int=1)],
        1.5: [b"text", b"\xff\xfe"],
        False: [enum.IntEnum("Level", "LOW").LOW, enum.Enum("Colour", {"RED": "red"}, type=str).RED],
    }
    view, _ = json_view(value)
    assert json.dumps(view) == json.dumps(
        {
            "1": ["2030-01-02T03:04:00+00:00", "2030-01-02"],
            "null": ["1.10", "00000000-0000-0000-0000-000000000001"],
            "1.5": ["text", "//4="],
            "false": [1, "red"],
        }
    )


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: float("nan"), "NaN"),
        (lambda: {"a": [float("-inf")]}, "infinity"),
        (lambda: decimal.Decimal("NaN"), "NaN"),
        (lambda: {1: 0, "1": 0}, "keys are the same"),
        (lambda: {(1, 2): 0}, "key of type tuple"),
        (lambda: {1, 2}, "type set"),
        (lambda: nested(129), "128 levels"),
        (lambda: nested(60_000), "128 levels"),
    ],
)
def test_a_value_without_a_view_is_refused_with_the_reason(make, reason):
    with pytest.raises(NotJSON, match=reason):
        json_view(make())


def test_the_deepest_allowed_value_passes():
    assert json_view(nested(128))[1] == 256


def test_the_limit_is_inclusive_and_the_error_has_the_whole_size():
    assert json_view(["x" * 10, "y"], 19)[1] == 19
    with pytest.raises(TooLarge) as caught:
        json_view(["x" * 10, "y"], 5)
    assert caught.value.size == 19


def test_a_value_that_is_endless_as_json_is_refused():
    value = ["x"]
    for _ in range(100):
        value = [value, value]
    with pytest.raises(TooLarge):
        json_view(value, 1024)


@seeded(500)
@given(
    st.dictionaries(
        st.text(max_size=3) | st.integers(),
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    ),
    st.integers(1, 3000),
)
@example({"a": 5e-324}, 300)
@example({"a": "\0" * 500}, 3000)
@example({"a": "\ud800"}, 3000)
def test_the_shortcut_for_flat_values_changes_no_outcome(value, limit):
    def outcome(view):
        try:
            return view()
        except (NotJSON, TooLarge) as error:
            return type(error)

    assert outcome(lambda: view_within(value, limit)) == outcome(lambda: json_view(value, limit)[0])
