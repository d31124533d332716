"""A list's filters: as an address holds them, and as the operations take them."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from flask import request

from celery_workhorse.dashboard import forms
from celery_workhorse.operations import filters
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.text import moment, parse_since, printable

_TIMES = ("since", "until")
_SHARED = ("task", "queue", "version", "release", *_TIMES)

# Query parameters. A tag is NAME=VALUE, or for any name VALUE or =VALUE.
Query = dict[str, Any]


def read(*own: str) -> Query:
    typed = [text for given in request.args.getlist("tag") if (text := given.strip())]
    return with_tags(
        forms.query_values(*_SHARED, *own), [*map(unquote, request.args.getlist("quoted_tag")), *typed]
    )


def with_tags(query: Mapping[str, Any], tags: Iterable[str]) -> Query:
    """A form would strip or rewrite the spaces and control characters of a tag, so such a one is quoted."""
    rest = {name: value for name, value in query.items() if name not in ("tag", "quoted_tag")}
    for tag in dict.fromkeys(tags):
        if tag == printable(tag.strip()):
            rest.setdefault("tag", []).append(tag)
        else:
            rest.setdefault("quoted_tag", []).append(quote(tag))
    return rest


def tags_of(query: Mapping[str, Any]) -> list[str]:
    return [*query.get("tag", ()), *map(unquote, query.get("quoted_tag", ()))]


def is_named(tag: str) -> bool:
    return tag.find("=") > 0


def fields(query: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a ``Filter``."""
    given, tags = with_tags(query, ()), tags_of(query)
    values = [tag.removeprefix("=") for tag in tags if not is_named(tag)]
    if len(values) > 1:
        raise BadRequest("Only one value can go without its tag's name. Write NAME=VALUE.", field="tag")
    given.update(tags=filters.parse_tags(filter(is_named, tags)), tag_value=values[0] if values else None)
    for name in (name for name in _TIMES if name in given):
        try:
            # A confirmation passes it on to the second.
            given[name] = parse_since(given[name]).replace(microsecond=0)
        except BadRequest as error:
            raise BadRequest(str(error), field=name) from None
    return given


def with_fixed_times(query: Mapping[str, Any], chosen: filters.Filter) -> Query:
    """For a confirmation, so that its set does not move with the clock."""
    return {**query, **{name: moment(when) for name in _TIMES if (when := getattr(chosen, name))}}
