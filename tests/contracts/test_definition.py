import operator
import pickle

import pytest
from celery import Celery

import celery_workhorse as workhorse
from celery_workhorse import Contract, ContractDefinitionError, Version, unchanged

STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: Contract(), "one or more Version"),
        (lambda: Contract([Version(1)]), "one or more Version"),
        (lambda: Contract(Version(1), Version(2)), "Version 2 .* version 1 .* migrate=unchanged"),
        (lambda: Contract(Version(1), Version(1, migrate=unchanged)), "a name of its own"),
        (lambda: Contract(Version(2), Version(1, migrate=unchanged)), "oldest first"),
        (lambda: Contract(Version(1, result=STRING), Version(2, migrate=unchanged)), "downgrade_result"),
        (lambda: Contract(Version(1), current=2), "current=2 is not one of"),
        (lambda: Contract(Version(1), unversioned=True), "unversioned=True is not one of"),
        (lambda: Contract(Version(1), on_newer="wait"), "on_newer must be"),
        (lambda: Contract(Version(1), enforce="no"), "enforce must be"),
        *(
            (lambda name=name: Version(name), "cannot name a version")
            for name in ("1", "", True, -1, 1.0, None, "a b")
        ),
        (lambda: Version(1, payload={"type": "array"}), "its type must be object"),
        (lambda: Version(1, migrate="add"), "migrate must be a function"),
        (lambda: Version(1, migrate=lambda to, subject: {}), "migrate must take one argument: the payload"),
        (lambda: Version(1, downgrade=lambda **payload: {}), "downgrade must take one argument"),
        (lambda: Version(1, downgrade_result=lambda: 1), "one argument: the result"),
        (lambda: Version(1, parameters="ab"), "parameters must be a list"),
        (lambda: Version(1, parameters=["*a", "b"]), "only the last"),
        (lambda: Version(1, sensitive_payload_keys="token"), "must be a list of keys"),
        (lambda: Version(1, sensitive_result_keys=["/a~b"]), "write ~ as ~0"),
        (lambda: Version(1, max_payload_bytes=0), "from 1 to"),
        (lambda: Version(1, max_result_bytes=2**26 + 1), "64 MiB"),
    ],
)
def test_a_contract_that_cannot_work_is_refused_with_the_cure(define, message):
    with pytest.raises(ContractDefinitionError, match=message):
        define()


@pytest.mark.parametrize("step", [dict, str, operator.itemgetter("id"), lambda value, unit=1: value])
def test_any_callable_of_one_argument_is_a_step(step):
    assert Version(2, downgrade_result=step).downgrade_result is step


def test_a_first_result_schema_and_a_described_one_need_no_step():
    contract = Contract(
        Version(1),
        Version("2025-06", migrate=unchanged, result=STRING),
        Version("next", migrate=unchanged, result={**STRING, "description": "The id"}),
    )
    assert (contract.unversioned, contract.current) == (1, "next")


@pytest.mark.parametrize("serializer", ["json", "pickle", "msgpack", "yaml"])
@pytest.mark.parametrize(
    "error",
    [
        workhorse.ContractConflictError("job", 1, ["payload"]),
        workhorse.ContractValidationError("job", "beta", "result", "/type", "it must meet type"),
        workhorse.SizeLimitError("job", "payload", 20, 10),
        workhorse.ContractUnavailableError("job", 3),
        workhorse.MigrationError("job", 1, 2, "It raised KeyError."),
        workhorse.RedactedTaskError("KeyError", ["File a", "File b"]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_from_a_backend_as_its_own_class_with_its_fields(error, serializer):
    with Celery(backend="cache+memory://", set_as_current=False) as app:
        app.conf.update(result_serializer=serializer, accept_content=[serializer])
        app.backend.mark_as_failure(serializer, error)
        returned = app.AsyncResult(serializer).get(propagate=False)
    for copy in (returned, pickle.loads(pickle.dumps(error))):
        assert (type(copy), vars(copy), str(copy)) == (type(error), vars(error), str(error))
