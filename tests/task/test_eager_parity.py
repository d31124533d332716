"""The same calls go to a real worker, through ``task_always_eager`` and through ``apply``."""

import collections
import datetime
import types

import pytest
from celery import chord, group
from pydantic import SecretStr

from celery_workhorse import ConfigurationError
from tests.support import wait_until
from tests.task.parity_tasks import MODULE, RESULTS, Item

LIMITS = {"workhorse_max_payload_bytes": 2000, "workhorse_max_result_bytes": 2000}

VALUES = {
    "number": 1,
    "text": "a",
    "date": datetime.date(2024, 1, 2),
    "tuple": (1, {2: b"\xff"}),
    "ordered dict": collections.OrderedDict(a=1),
    "keys that collide": {1: "a", "1": "b"},
    "keys that collide deeper": [{"a": {None: 1, "null": 2}}],
    "tuple key": {(1, 2): 1},
    "date key": {datetime.date(2024, 1, 2): 1},
    "nan": float("nan"),
    "set": {1},
    "mapping that is no dict": types.MappingProxyType({"a": 1}),
    "object": object(),
    "secret": SecretStr("s"),
    "model": RESULTS["item"],
    "lossy model": RESULTS["lossy item"],
    "large": "x" * 3000,
}

# Each is given a task, a value, and a task that takes anything. Signatures by name skip ``Task.signature``.
ROUTES = {
    "signature": lambda task, value, first: task.s(value),
    "keyword, by name": lambda task, value, first: task.app.signature(task.name, kwargs={"value": value}),
    "chain step": lambda task, value, first: first.si() | task.si(value),
    "chain start": lambda task, value, first: task.si(value) | first.si(),
    "step by name": lambda task, value, first: (
        first.si() | task.app.signature(task.name, [value], immutable=True)
    ),
    "callback": lambda task, value, first: first.signature(link=task.si(value)),
    "errback": lambda task, value, first: first.signature(link_error=task.si(value)),
    "group": lambda task, value, first: group(first.si(), task.si(value)),
    "chord body": lambda task, value, first: chord([first.si()], task.si(value)),
    "map": lambda task, value, first: task.map([Item(pageSize=1).model_dump(by_alias=True), value]),
    "chunks": lambda task, value, first: task.chunks([(value,)], 1),
}

CANVASES = {
    "too many arguments": lambda t: t["any"].s(1, 2, 3),
    "an unknown keyword": lambda t: t["any"].s(other=1),
    "an unknown version": lambda t: t["any"].s(1).set(contract_version=7),
    "too new for the selected version": lambda t: t["older"].s(1, extra=2),
    "a step that is newer than the selected version": lambda t: t["any"].si() | t["older"].si(1, extra=2),
    "a large plain call": lambda t: t["plain"].s(VALUES["large"]),
    "a bad step after a plain task": lambda t: t["plain"].si() | t["number"].si("a"),
    "a bad callback of a plain task": lambda t: t["plain"].signature(link=t["number"].si("a")),
    "a result that the next step refuses": lambda t: t["give"].s("date") | t["number"].s(),
    "a result with keys that collide": lambda t: t["give"].s("colliding keys"),
    "a result that the serializer refuses": lambda t: t["give"].s("item"),
    "a large plain result": lambda t: t["give plain"].s("large"),
    "a model for the next step": lambda t: t["give typed"].s("item") | t["typed"].s(),
    "a lossy model for the caller": lambda t: t["give typed"].s("lossy item"),
    "a lossy model for the next step": lambda t: t["give typed"].s("lossy item") | t["typed"].s(),
}


@pytest.fixture(scope="module")
def outcomes(shared_site):
    """``outcomes(build)`` has, for each mode, the error's class and the handlers that ran."""
    site = shared_site
    site.worker(MODULE, "--pool=solo", **LIMITS)
    real, eager = site.app(MODULE, **LIMITS), site.app(MODULE, task_always_eager=True, **LIMITS)
    runs = site.folder / "runs"

    def outcome(app, build, method):
        runs.write_text("")
        app.set_current()
        error = None
        try:
            getattr(build(app.tasks), method)().get(timeout=30)
        except Exception as raised:
            error = type(raised).__name__
        if app is real and error is None:
            # A callback runs after the result has come.
            wait_until(lambda: not site.count("message"), what="the queue to empty")
            real.tasks["give plain"].delay("date").get(timeout=30)
            return error, sorted(runs.read_text().splitlines()[:-1])
        return error, sorted(runs.read_text().splitlines())

    return lambda build: {
        "real": outcome(real, build, "delay"),
        "task_always_eager": outcome(eager, build, "delay"),
        "apply": outcome(eager, build, "apply"),
    }


def disagreements(found):
    return {case: modes for case, modes in found.items() if len(set(map(repr, modes.values()))) > 1}


@pytest.mark.parametrize("route", ROUTES)
def test_eager_mode_and_a_real_send_agree(outcomes, route):
    cases = [("any", value) for value in VALUES]
    cases += [
        ("number", "text"),
        ("typed", "model"),
        ("typed", "lossy model"),
        ("typed", "keys that collide"),
    ]
    found = {
        (name, value): outcomes(lambda t, n=name, v=value: ROUTES[route](t[n], VALUES[v], t["any"]))
        for name, value in cases
    }
    assert disagreements(found) == {}
    assert found["any", "number"]["real"][0] is None
    assert found["any", "keys that collide"]["real"] == ("ContractValidationError", [])
    assert found["any", "mapping that is no dict"]["real"] == ("EncodeError", [])


def test_they_agree_on_versions_limits_and_results(outcomes):
    found = {name: outcomes(build) for name, build in CANVASES.items()}
    assert disagreements(found) == {}
    assert {name: modes["real"][1] for name, modes in found.items() if modes["real"][0] is None} == {
        "a step that is newer than the selected version": ["any", "older"],
        "a model for the next step": ["give typed", "typed 50"],
        "a lossy model for the caller": ["give typed"],
    }


@pytest.mark.parametrize("eager", [False, True])
def test_both_refuse_the_first_protocol_and_arguments_that_are_no_list(shared_site, eager):
    with pytest.raises(ConfigurationError, match="task_protocol"):
        shared_site.app(MODULE, task_protocol=1, task_always_eager=eager).tasks["any"].delay(1)
    with pytest.raises(TypeError, match="list or tuple"):
        shared_site.app(MODULE, task_always_eager=eager).tasks["any"].apply_async("ab")
