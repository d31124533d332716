import uuid
from typing import Annotated, Literal

import pytest
from celery import Celery
from pydantic import BaseModel, Field

from celery_workhorse import ConfigurationError, Contract, ContractTask, Version, unchanged
from celery_workhorse.testing import check_migrations


def task_with(*versions, **options):
    app = Celery(set_as_current=False)

    @app.task(name="greet", base=ContractTask, contract=Contract(*versions, **options), shared=False)
    def greet(first, last=""):
        raise NotImplementedError

    return greet


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


NAME, SPLIT = record(name={"type": "string"}), record(first={"type": "string"})


def careless(payload):
    first, last = payload["name"].split(" ", 1)
    return {"first": first, "last": last}


def careful(payload):
    first, _, last = payload.pop("name").partition(" ")
    return {**payload, "first": first, "last": last}


def test_a_sound_migration_passes_and_is_given_varied_payloads():
    seen = []

    def watched(payload):
        seen.append(payload["name"])
        return careful(payload)

    check_migrations(
        task_with(Version(1, payload=NAME), Version(2, payload=SPLIT, migrate=watched)), examples=30
    )
    assert len(set(seen)) > 5


@pytest.mark.parametrize("enforce", [True, False])
@pytest.mark.parametrize(
    ("migrate", "cause"), [(careless, "It raised ValueError"), (unchanged, "the key 'first' is required")]
)
def test_a_faulty_migration_is_shown_with_its_smallest_payload(migrate, cause, enforce):
    task = task_with(Version(1, payload=NAME), Version(2, payload=SPLIT, migrate=migrate), enforce=enforce)
    with pytest.raises(AssertionError, match=f"Version 1 allows the payload {{'name': ''}}.*{cause}"):
        check_migrations(task)


def test_every_old_version_is_checked():
    task = task_with(
        Version(1, payload=record(name={"enum": ["a b"]})),
        Version(2, payload=NAME, migrate=unchanged),
        Version(3, payload=SPLIT, migrate=careless),
    )
    with pytest.raises(AssertionError, match="Version 2 allows"):
        check_migrations(task)


class Person(BaseModel):
    kind: Literal["person"]
    id: uuid.UUID


class Team(BaseModel):
    kind: Literal["team"]
    place: tuple[int, str]
    members: list[Annotated["Person | Team", Field(discriminator="kind")]] = Field(max_length=2)


def test_unions_tuples_formats_and_recursive_types_are_generated():
    kinds = set()

    def migrate(payload):
        kinds.update(type(member).__name__ for member in Team(**payload).members)
        return {"first": payload["place"][1]}

    check_migrations(
        task_with(Version(1, payload=Team), Version(2, payload=SPLIT, migrate=migrate)), examples=30
    )
    assert kinds == {"Person", "Team"}


def test_checking_nothing_is_an_error():
    impossible = record(name={"type": "string", "minLength": 2, "maxLength": 1})
    with pytest.raises(AssertionError, match="nothing was checked"):
        check_migrations(task_with(Version(1, payload=impossible), Version(2, migrate=unchanged)))
    with pytest.raises(ConfigurationError, match="has no contract"):
        check_migrations(Celery(set_as_current=False).tasks["celery.accumulate"])


def test_a_name_in_place_of_the_task_is_refused():
    with pytest.raises(ConfigurationError, match="takes the task itself, not 'greet'"):
        check_migrations("greet")


def test_payloads_come_from_a_draft_7_schema_whose_definitions_all_refer_to_each_other():
    links = {f"to{index}": {"$ref": f"#/definitions/{index}"} for index in range(12)}
    name = {"type": "string", "pattern": "^(?!x)(?<word>[a-z]{1,3})$"}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {str(index): {"type": "object", "properties": links} for index in range(12)},
        **record(name=name, graph={"$ref": "#/definitions/0"}),
    }
    task = task_with(Version(1, payload=schema), Version(2, payload=SPLIT, migrate=careless))
    with pytest.raises(AssertionError, match=r"Version 1 allows the payload .*'name': 'a'.*ValueError"):
        check_migrations(task)
