"""From what a model writes to what it reads.

A result has the keys that ``model_dump`` writes. Validation may look for other keys, and it silently
takes a field's default when it finds none, so the data is given those keys before it is validated.
"""

import json
from typing import Any

from celery_workhorse.contracts.json_values import MAX_DEPTH, json_view
from celery_workhorse.contracts.model_layout import (
    Field,
    Layout,
    Location,
    Part,
    item_layout,
    of_kind,
    reachable,
)

MISSING: Any = object()


def reads_what_it_writes(layout: Layout) -> bool:
    return not any(
        part.kind == "json"
        or (part.kind == "record" and part.computed_keys)
        or (part.kind == "record" and any(field.spellings != set(field.locations) for field in part.fields))
        for part in reachable(layout)
    )


def as_input(data: Any, layout: Layout, depth: int = 0) -> Any:
    """The data with each field where validation looks for it. The data itself is not changed."""
    if depth > MAX_DEPTH or not layout:
        return data
    if not isinstance(data, str | bytes) and (text := json_part(data, layout)):
        return json_text(as_input(data, text.child(), depth + 1))
    if type(data) is list:
        return [as_input(item, item_layout(layout, index), depth + 1) for index, item in enumerate(data)]
    if type(data) is not dict or of_kind(layout, "any"):
        return data
    if mappings := of_kind(layout, "mapping"):
        return {key: as_input(item, mappings[0].child(), depth + 1) for key, item in data.items()}
    record = best_record(data, of_kind(layout, "record"))
    return data if record is None else _record_as_input(data, record, depth)


def json_part(value: Any, layout: Layout) -> Part | None:
    """The ``Json[...]`` that the value stands for, unless another member of its union takes it as it is."""
    texts = of_kind(layout, "json")
    if not texts:
        return None
    others = {part.kind for part in layout} - {"json"}
    if value is None:
        taken = "none" in others
    elif isinstance(value, str | int | float):
        taken = bool(others - {"none", "record", "mapping", "sequence"})
    elif isinstance(value, list | tuple | set | frozenset):
        taken = "sequence" in others
    else:
        taken = bool(others & {"record", "mapping"})
    return None if taken or "any" in others else texts[0]


def json_text(data: Any) -> str:
    return json.dumps(json_view(data)[0], ensure_ascii=False)


def best_record(data: dict[Any, Any], records: list[Part]) -> Part | None:
    """The member of a union that the data is meant for: by its tag, then by how many keys it knows."""

    def fit(record: Part) -> tuple[bool, int, int]:
        found = [(field, _find(data, field, record)) for field in record.fields]
        tags_agree = all(
            value is MISSING or value in field.layout[0].schema["expected"]
            for field, value in found
            if [part.kind for part in field.layout] == ["literal"]
        )
        return tags_agree, sum(value is not MISSING for _, value in found), len(record.keys_read & set(data))

    return max(records, key=fit) if len(records) > 1 else next(iter(records), None)


def _find(data: dict[Any, Any], field: Field, record: Part) -> Any:
    location = _location(data, field, record)
    return MISSING if location is None else lookup(data, location)


def _location(data: dict[Any, Any], field: Field, record: Part) -> Location | None:
    written = [(key,) for key in (field.name, field.serialization_alias) if key not in record.keys_read]
    return next((one for one in (*field.locations, *written) if lookup(data, one) is not MISSING), None)


def _record_as_input(data: dict[Any, Any], record: Part, depth: int) -> Any:
    # Keys that the model ignores stay, since a validator of its own may read them.
    keeps_others = record.extra == "ignore"
    result = {key: item for key, item in data.items() if keeps_others or key not in record.computed_keys}
    for field in record.fields:
        location = _location(data, field, record)
        if location is None:
            continue
        if location not in field.locations and not keeps_others:
            result.pop(location[0], None)
        value = as_input(lookup(data, location), field.layout, depth + 1)
        result = with_value(result, location if location in field.locations else field.locations[0], value)
    return result


def lookup(data: Any, location: Location) -> Any:
    for step in location:
        if isinstance(data, dict):
            data = data.get(step, MISSING)
        elif isinstance(data, list) and isinstance(step, int) and -len(data) <= step < len(data):
            data = data[step]
        else:
            return MISSING
    return data


def with_value(data: Any, location: Location, value: Any) -> Any:
    """A copy of the data with the value at the location. Data of another shape is left as it is."""
    if not location:
        return value
    step, rest = location[0], location[1:]
    if data is MISSING or data is None:
        data = [] if isinstance(step, int) else {}
    if isinstance(data, dict):
        return {**data, step: with_value(data.get(step, MISSING), rest, value)}
    if not (isinstance(data, list) and isinstance(step, int)):
        return data
    items = data + [None] * ((step + 1 if step >= 0 else -step) - len(data))
    items[step] = with_value(items[step], rest, value)
    return items
