"""With ``pydantic=True``, a handler gets the instances that were sent, wherever its annotation has them."""

import pytest

from celery_workhorse import ContractValidationError
from tests.system.contracts.annotations_app import CASES, ITEM, MODULE, Namesake, Other


@pytest.fixture(scope="module")
def tasks(shared_site):
    shared_site.worker(MODULE, "--pool=solo")
    return shared_site.app(MODULE).tasks


@pytest.mark.parametrize("kind", ["typed", "untyped"])
@pytest.mark.parametrize("name", CASES)
def test_the_handler_gets_what_was_sent(tasks, kind, name):
    task, value = tasks[f"{kind} {name}"], CASES[name][1]
    results = [task.delay(value), task.delay(value=value), task.s(value).delay(), task.apply([value])]
    assert [result.get(timeout=30) for result in results] == [repr(value)] * 4


def test_each_of_any_number_of_arguments_is_parsed(tasks):
    sent = tasks["variadic"].delay(ITEM, ITEM, key=Other(name="a"))
    assert sent.get(timeout=30) == repr(((ITEM, ITEM), {"key": Other(name="a")}))


def test_plain_data_is_parsed_too_but_not_for_a_task_without_a_contract(tasks):
    data = [{"pageSize": 3}]
    assert tasks["untyped list"].delay(data).get(timeout=30) == repr([ITEM])
    assert tasks["no contract"].delay(data).get(timeout=30) == repr(data)


@pytest.mark.parametrize(
    ("name", "value"), [("ambiguous", [Namesake(name="a")]), ("untyped list", [Other(name="a")])]
)
def test_an_instance_that_would_arrive_as_something_else_is_refused(tasks, name, value):
    with pytest.raises(ContractValidationError, match="not read back as the same value"):
        tasks[name].delay(value)
