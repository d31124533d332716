"""The types that one task works with: its versions' payload types, and the models that its function gets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from celery_workhorse.contracts.binding import Parameters, Payload
from celery_workhorse.contracts.definition import Contract
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.instances import Flattener, Parser, paths_of
from celery_workhorse.contracts.model_input import as_input, reads_what_it_writes
from celery_workhorse.contracts.model_layout import Layout, item_layout, layout_of_class, value_layout
from celery_workhorse.contracts.model_writer import FieldError, Place
from celery_workhorse.contracts.pointers import Steps
from celery_workhorse.contracts.redaction import model_keys
from celery_workhorse.contracts.sensitive import Keys, Sensitive


class TaskModels:
    """``parsers`` has the arguments that ``pydantic=True`` turns into models."""

    def __init__(self, contract: Contract, parsers: Mapping[str, Parser] | None = None) -> None:
        self._contract = contract
        self._last = contract.versions[-1].name
        self._celery_parsers = parsers or {}
        self.parsers = {
            name: parser._replace(validate=functools.partial(self._parse, name))
            for name, parser in self._celery_parsers.items()
        }
        self._layouts: dict[VersionName, Layout] = {}
        for version in contract.versions:
            if version.payload_type is not None:
                from celery_workhorse.contracts import typed

                self._layouts[version.name] = typed.layout(version.payload_type)

    @functools.cached_property
    def sensitive(self) -> Sensitive:
        """The keys of all versions, and the other places where their values can be."""
        versions = self._contract.versions
        payload = frozenset().union(*(version.sensitive_payload_keys for version in versions))
        result = frozenset().union(*(version.sensitive_result_keys for version in versions))
        listed = paths_of(frozenset().union(*(version.listed.payload for version in versions)))
        in_payload: set[Steps] = set()
        in_result: set[Steps] = set()
        for layout in self._layouts.values():
            in_payload |= model_keys.secret_places(layout, payload)
            in_payload.update(*(model_keys.other_spellings(path, layout) for path in listed))
        for path in listed:
            in_payload |= self._in_parsed_arguments(path)
        for version in versions:
            # A version's own keys only: in another version the same place may be an ordinary string.
            in_payload |= model_keys.text_places(version.payload, version.listed.payload)
            in_result |= model_keys.text_places(version.result, version.listed.result)
        return Sensitive(
            payload | model_keys.as_keys(in_payload, payload),
            result | model_keys.as_keys(in_result, result),
        )

    def _in_parsed_arguments(self, path: Steps) -> set[Steps]:
        found: set[Steps] = set()
        for name in self.parsers:
            if len(path) > 1 and path[0] in (name, "*"):
                try:
                    tails = model_keys.other_spellings(path[1:], self._parsed_layout(name))
                except (TypeError, RuntimeError, NameError):
                    # The model refers to a class that is not defined yet, so its keys are unknown.
                    tails = {()}
                found |= {(name, *tail) for tail in tails}
        return found

    def _parsed_layout(self, name: str) -> Layout:
        return layout_of_class(self.parsers[name].model)

    @functools.cached_property
    def _respelled(self) -> frozenset[str]:
        return frozenset(name for name in self.parsers if not reads_what_it_writes(self._parsed_layout(name)))

    def _as_input(self, name: str, value: Any) -> Any:
        return as_input(value, self._parsed_layout(name)) if name in self._respelled else value

    def _parse(self, name: str, data: Any) -> Any:
        return self._celery_parsers[name].validate(self._as_input(name, data))

    def for_parsers(
        self, parameters: Parameters, args: Sequence[Any], kwargs: Payload
    ) -> tuple[Any, Payload]:
        """The arguments with each field of a model under the key that the model reads."""
        if not self._respelled:
            return args, kwargs
        named = [self._as_input(name, value) for name, value in zip(parameters, args, strict=False)]
        return [*named, *args[len(named) :]], {name: self._as_input(name, kwargs[name]) for name in kwargs}

    def root(self, version: VersionName, keys: Keys) -> Place:
        return Place((), paths_of(keys), self._layouts.get(version, ()), declared=True)

    def argument(
        self, version: VersionName, keys: Keys, names: Sequence[str], value: Any
    ) -> tuple[Place, Parser | None]:
        """For an argument that has one of the names. ``*name`` stands for an item of that list."""
        root = self.root(version, keys)
        parsed = [name for name in names if name in self.parsers and version == self._last]
        if len(names) > 1:
            parsed = [name for name in parsed if self.parsers[name].takes(value)]
        sensitive: list[Steps] = []
        layout: Layout = ()
        for name in names:
            plain = name.removeprefix("*")
            place = root.below(plain, [plain], value_layout(root.layout, plain))
            if name != plain:
                place = place.below("*", [], item_layout(place.layout, 0))
            sensitive += place.sensitive
            layout += place.layout
        if parsed:
            own = self._parsed_layout(parsed[0])
            typed = [part for part in layout if part.kind in ("record", "json")]
            layout = (*typed, *own) if own[0].kind == "record" else own
        field = tuple(name.removeprefix("*") for name in (parsed or names)[:1])
        return Place(field, sensitive, layout, declared=True), self.parsers[parsed[0]] if parsed else None

    def as_schema_spells(self, version: VersionName, payload: Payload) -> Any:
        """For validation only: a payload whose instances travel as objects, as they do with pickle."""
        if version not in self._layouts:
            return payload
        flattener = Flattener(lambda value: hasattr(value, "__json__"), checks=False)
        try:
            return flattener.flatten(payload, self.root(version, frozenset({"/*"})))
        except FieldError:
            return payload
