import dataclasses
import logging

import pytest

from celery_workhorse import (
    Contract,
    ContractConflictError,
    ContractDefinitionError,
    ContractUnavailableError,
    ContractValidationError,
    MigrationError,
    SizeLimitError,
    Version,
    unchanged,
)
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call, Limits
from celery_workhorse.contracts.stored_contract import synced
from celery_workhorse.contracts.task_contract import TaskContract

INTEGER = {"type": "integer"}


def keys(*names, **more):
    return {"properties": dict.fromkeys(names, INTEGER), **more}


def job(a, b=0): ...


def declare(*versions, function=job, limits=None, **options):
    return TaskContract("job", Contract(*versions, **options), Function(function), limits=limits or Limits())


def call(*args, version=None, **kwargs):
    return Call(ContractHeaders("job", version), args, kwargs)


def arguments(contract, sent):
    accepted = contract.accept(sent)
    return accepted.args, accepted.kwargs


def test_positional_names_come_from_the_message_then_parameters_then_the_store_then_properties():
    later = Version(2, migrate=unchanged)
    inferred = declare(Version(1, payload=keys("b", "a")), later)
    assert arguments(inferred, call(1, 2)) == ([2, 1], {})
    assert arguments(inferred, Call(ContractHeaders("job", 1, ("a", "b")), (1, 2), {})) == ([1, 2], {})
    stored = declare(Version(1, payload=keys("b", "a"))).as_policy()
    assert arguments(inferred.under(stored, Limits()), call(1, 2)) == ([1, 2], {})
    stated = declare(Version(1, payload=keys("b", "a"), parameters=["a", "b"]), later)
    assert arguments(stated, call(1, 2)) == ([1, 2], {})
    with pytest.raises(ContractValidationError, match=r"Give the version parameters="):
        declare(Version(1), later).accept(call(1))


def test_every_kind_of_parameter_is_reached_by_name():
    def varied(a, /, b=5, *rest, c=6, **others): ...

    contract = declare(Version(1, payload={"properties": {"rest": {"items": INTEGER}}}), function=varied)
    assert arguments(contract, call(1, 2, 3, 4, c=7, d=8)) == ([1, 2, 3, 4], {"c": 7, "d": 8})
    assert arguments(contract, call(a=1, rest=[3])) == ([1, 5, 3], {})
    assert arguments(contract, call(1)) == ([1], {})
    with pytest.raises(ContractValidationError, match="/properties/rest/items/type"):
        contract.write(call(1, 2, "three"))


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (call(1, 2, 3), "3 positional arguments"),
        (call(1, a=1), "'a' is given both"),
        (call(b=1), "needs the argument 'a'"),
        (call(1, secret=1), "does not take one of its keys"),
    ],
)
def test_a_call_that_the_function_cannot_take_is_refused(sent, reason):
    with pytest.raises(ContractValidationError, match=reason):
        declare(Version(1)).write(sent)


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (Version(1, payload={"required": ["c"]}), "'c', which the function does not take"),
        (Version(1, payload={"$defs": {"x": {"required": ["c"]}}, "$ref": "#/$defs/x"}), "'c'"),
        (Version(1, parameters=["c"]), "'c'"),
        (Version(1, payload=keys("b", additionalProperties=False)), "forbids 'a'"),
    ],
)
def test_a_last_version_that_cannot_fit_the_function_is_refused(version, reason):
    with pytest.raises(ContractDefinitionError, match=reason):
        declare(version)


def test_an_error_holds_no_part_of_the_value():
    with pytest.raises(ContractValidationError) as caught:
        declare(Version(1, payload=keys("a"))).write(call("secret"))
    error = caught.value
    assert (error.task, error.version, error.kind, error.schema_path) == (
        "job",
        1,
        "payload",
        "/properties/a/type",
    )
    assert "secret" not in f"{error} {error!r} {error.args} {vars(error)}"
    assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize(
    ("own", "setting", "limit"), [(None, None, 2**20), (None, 100, 100), (200, 100, 200), (50, 100, 50)]
)
def test_a_versions_limit_wins_over_the_setting_which_wins_over_the_default(own, setting, limit):
    contract = declare(Version(1, max_payload_bytes=own), limits=Limits(payload=setting))
    fits = "x" * (limit - len('{"a": ""}'))
    assert contract.write(call(fits)).args == (fits,)
    with pytest.raises(SizeLimitError) as caught:
        contract.write(call(fits + "x"))
    assert (caught.value.kind, caught.value.actual_bytes, caught.value.max_bytes) == (
        "payload",
        limit + 1,
        limit,
    )


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda payload: payload["gone"], "It raised KeyError"),
        (lambda payload: None, "returned NoneType"),
        (lambda payload: {"a": "text"}, "/properties/a/type"),
    ],
)
def test_a_step_that_fails_is_named_even_if_a_later_one_would_mend_it(step, reason):
    contract = declare(
        Version(1), Version(2, payload=keys("a"), migrate=step), Version(3, migrate=lambda payload: {"a": 1})
    )
    with pytest.raises(MigrationError, match=reason) as caught:
        contract.accept(call(a=1))
    assert (caught.value.from_version, caught.value.to_version) == (1, 2)


def test_a_message_without_a_version_is_validated_as_the_unversioned_one():
    def double(payload):
        return {"a": payload["a"] * 2}

    versions = Version(1, payload=keys("a")), Version(2, migrate=double), Version(3, migrate=double)
    assert arguments(declare(*versions), call(a=1)) == ([], {"a": 4})
    assert arguments(declare(*versions, unversioned=2), call(a="x")) == ([], {"a": "xx"})
    with pytest.raises(ContractValidationError, match="for version 1"):
        declare(*versions).accept(call(a="x"))


def test_without_a_downgrade_a_call_is_sent_as_it_stands_or_refused():
    versions = (
        Version(1, payload=keys("a")),
        Version(2, payload=keys("a", "b", required=["b"]), migrate=unchanged),
    )
    contract = declare(*versions, current=1)
    written = contract.write(call(1))
    assert (written.contract_headers.version, written.kwargs, written.original) == (1, {"a": 1}, None)
    with pytest.raises(ContractValidationError, match="does not take 'b'"):
        contract.write(call(1, 2))


@pytest.mark.parametrize(
    ("known", "headers", "waits"),
    [
        ([2, 3], ContractHeaders("job", 4), True),
        ([2, 4], ContractHeaders("job", 3), False),
        ([2, 3], ContractHeaders("job", 1), False),
        (["b"], ContractHeaders("job", "c", earlier=("a", "b")), True),
        (["b"], ContractHeaders("job", "a"), True),
        ([1], ContractHeaders("job", "named"), True),
    ],
)
def test_a_message_waits_unless_its_version_is_known_to_be_retired(known, headers, waits):
    contract = declare(*(Version(name, migrate=unchanged) for name in known))
    assert contract.must_wait(Call(headers, (), {"a": 1})) is waits
    with pytest.raises(ContractUnavailableError):
        contract.accept(Call(headers, (), {"a": 1}))


def test_on_newer_applies_only_to_what_is_known_to_be_newer():
    newer = Call(ContractHeaders("job", "c", ("a", "extra", "b"), earlier=("b",)), (1, 2, 3), {})
    unclear = call(1, version="a")
    assert arguments(declare(Version("b"), on_newer="run"), newer) == ([1, 3], {})
    for on_newer in ("run", "fail"):
        contract = declare(Version("b"), on_newer=on_newer)
        assert (contract.must_wait(newer), contract.must_wait(unclear)) == (False, True)


def test_the_stored_order_tells_a_retired_name():
    contract = declare(Version("b"))
    stored = synced(declare(Version("a")).as_policy(), contract.as_policy(), may_go_back=False)
    assert not contract.under(stored, Limits()).must_wait(call(1, version="a"))


def test_a_pin_is_a_ceiling():
    versions = [Version(name, migrate=unchanged) for name in (1, 2, 3)]
    stored = declare(*versions).as_policy()

    def written(pinned, kept, **options):
        policy = dataclasses.replace(stored, pinned=pinned)
        return declare(*kept, **options).under(policy, Limits()).write(call(1)).contract_headers.version

    assert [written(2, versions), written(3, versions[:2]), written(3, versions, current=1)] == [2, 2, 3]
    with pytest.raises(ContractUnavailableError, match="lift the pin"):
        written(1, versions[1:])


def test_a_partial_call_is_refused_only_for_what_its_parent_cannot_cure():
    either = {"anyOf": [{"properties": {"a": INTEGER}}, {"required": ["never"]}]}
    contract = declare(Version(1, payload={**keys("a", "b", required=["a", "b"]), **either}))
    contract.check_partial(call(2), 1)
    for bad, path in ((call("two"), "/properties/b/type"), (call(), "/required")):
        with pytest.raises(ContractValidationError, match=path):
            contract.check_partial(bad, 1)


def test_a_contract_that_is_not_enforced_logs_without_values_and_lets_pass(caplog):
    contract = declare(Version(1, payload=keys("a"), result=INTEGER, max_payload_bytes=30), enforce=False)
    with caplog.at_level(logging.WARNING):
        for sent in (call("secret"), call("secret" * 10), call("secret", 2, 3)):
            assert arguments(contract, contract.write(sent)) == (list(sent.args), {})
        assert contract.deliver("secret", 1, ContractHeaders("job")) == "secret"
    assert len(caplog.records) == 7
    assert "/properties/a/type" in caplog.text
    assert "secret" not in caplog.text


def reordered(b, a=0): ...


STORED = Version(1, payload=keys("a"), sensitive_payload_keys=["a"])


@pytest.mark.parametrize(
    ("changed", "field"),
    [
        (declare(Version(1, payload=keys("a", "b"), sensitive_payload_keys=["a"])), "payload"),
        (declare(Version(1, payload=keys("a"), sensitive_payload_keys=["a"], result=INTEGER)), "result"),
        (
            declare(Version(1, payload=keys("a"), sensitive_payload_keys=["a"], max_result_bytes=9)),
            "max_result_bytes",
        ),
        (declare(Version(1, payload=keys("a"))), "sensitive_payload_keys"),
        (declare(STORED, function=reordered), "parameters"),
    ],
)
def test_changing_a_stored_version_is_a_conflict(changed, field):
    with pytest.raises(ContractConflictError, match="contracts forget job 1") as caught:
        synced(declare(STORED).as_policy(), changed.as_policy(), may_go_back=False)
    assert caught.value.changes == (field,)


def test_more_sensitive_keys_are_no_change_for_the_new_code_or_for_the_old():
    old = declare(STORED)
    new = declare(Version(1, payload=keys("a", title="Job"), sensitive_payload_keys=["/a", "b"]))
    stored = synced(old.as_policy(), new.as_policy(), may_go_back=False)
    assert stored.documents == old.as_policy().documents
    assert synced(stored, old.as_policy(), may_go_back=False) == stored
    assert "b" in old.under(stored, Limits()).sensitive.payload


def test_a_version_that_was_not_enforced_may_still_change():
    draft = declare(Version(1, payload=keys("b")), enforce=False).as_policy()
    final = synced(draft, declare(STORED).as_policy(), may_go_back=False)
    assert final.documents == declare(STORED).as_policy().documents
    assert synced(final, draft, may_go_back=False) == final
