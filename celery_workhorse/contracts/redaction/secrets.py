"""What a call makes secret in all that comes of it: its result, its error and the calls that it makes."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from celery_workhorse.contracts.headers import ARGUMENT_NAMES, ContractHeaders
from celery_workhorse.contracts.redaction import by_key, by_name
from celery_workhorse.contracts.redaction.calls import HeaderResolver, named_secrets, redact_with_headers
from celery_workhorse.contracts.redaction.texts import NO_TEXTS, Texts, strings_in
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive
from celery_workhorse.contracts.sensitive_names import (
    DEFAULT_PATTERNS,
    EVERY_NAME,
    Patterns,
    names_matching,
    pattern_problem,
)
from celery_workhorse.contracts.signatures import MAPS

# The field of a stored result, and of its request, that says what its readers must hide.
NOTE = "workhorse_hidden"


class Secrets(NamedTuple):
    # Only its names and its inherited keys count here.
    sensitive: Sensitive = NOTHING
    texts: Texts = NO_TEXTS
    # Whether the app keeps all the arguments out of sight.
    hides_arguments: bool = False
    # Whether the name of an argument, or of a key in one, has matched.
    has_match: bool = False

    @classmethod
    def of_call(
        cls,
        headers: ContractHeaders,
        args: Any,
        kwargs: Any,
        resolve: HeaderResolver,
        *,
        hidden: bool = False,
    ) -> "Secrets":
        """With ``hidden``, every argument is a secret."""
        matches = named_secrets(headers, args, kwargs, resolve)
        strings = set(strings_in([args, kwargs] if hidden else matches)) if hidden or matches else set()
        if (keys := headers.sensitive.inherited) and isinstance(kwargs, dict):
            given = [args, *kwargs.values()]
            strings |= set(strings_in(given)) - set(strings_in(by_key.remove_inherited(keys, given)))
        return cls(headers.sensitive, Texts.of(strings) if strings else NO_TEXTS, hidden, bool(matches))

    def joined(self, other: "Secrets") -> "Secrets":
        return Secrets(
            self.sensitive | other.sensitive,
            self.texts | other.texts,
            self.hides_arguments or other.hides_arguments,
            self.has_match or other.has_match,
        )

    @property
    def _result_patterns(self) -> Patterns:
        """A pattern for every argument does not also empty every result."""
        patterns = self.sensitive.names
        return (patterns - EVERY_NAME) | DEFAULT_PATTERNS if patterns >= EVERY_NAME else patterns

    def redact(self, result: Any) -> Any:
        """What may be shown of a result, or of a report of progress."""
        if self.sensitive.inherited:
            result = by_key.remove_inherited(self.sensitive.inherited, result)
        names = names_matching(self._result_patterns)
        if not ((own := by_name.secrets_in(names, result)) or self.texts):
            return result
        return by_name.Remover(names, self.texts | Texts.of(strings_in(own))).value(result)

    def cut(self, text: str | None) -> str | None:
        return text and self.texts.cut(text)

    def cut_error(self, error: str) -> str:
        """The name of its class stays, since operators group by it."""
        kind = re.match(r"\w*(?=[(;])|", error)
        end = kind.end() if kind else 0
        return error[:end] + self.texts.cut(error[end:])

    def passed_to(
        self, headers: ContractHeaders, args: Any, kwargs: Any, resolve: HeaderResolver
    ) -> Sensitive:
        """What another call must hide as well, because it has been given some of these secrets."""
        inherited = self.sensitive.inherited
        given = [args, *kwargs.values()]
        if inherited and set(strings_in(by_key.remove_inherited(inherited, given))) == set(strings_in(given)):
            inherited = frozenset()
        headers = headers.with_sensitive(Sensitive(inherited=inherited))
        args, kwargs = redact_with_headers(headers, args, kwargs, resolve)
        remover, names = by_name.Remover(names_matching(frozenset()), self.texts), set()
        for argument, value in (*by_name.named_arguments(headers.positional_names, args), *kwargs.items()):
            for _, nearest in remover.places(argument, value, ()):
                names.add(next(filter(_is_literal, (nearest, argument)), None) or "*")
        # The arguments of a map are not those of its task.
        patterns = EVERY_NAME if names and headers.task in MAPS else frozenset(names)
        return Sensitive(inherited=inherited, names=patterns)

    def note_on(self, stored: Iterable[Any]) -> dict[str, Any] | None:
        """For the readers of a result, who may not have its call. It repeats only strings that it holds."""
        found = self.texts.found_in("\0".join(strings_in(list(stored), with_keys=True))) if self.texts else ()
        note: dict[str, Any] = Sensitive(
            inherited=self.sensitive.inherited, names=self.sensitive.names
        ).to_json()
        if found:
            note["texts"] = sorted(found)
        if self.hides_arguments:
            note["arguments"] = True
        return note or None

    @classmethod
    def from_note(cls, note: Any) -> "Secrets":
        """Raises ValueError."""
        if note is None:
            return NO_SECRETS
        sensitive, texts = Sensitive.from_json(note), note.get("texts", [])
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise ValueError("hidden texts must be a list of strings")
        return cls(sensitive, Texts.of(texts), "arguments" in note)


NO_SECRETS = Secrets()


def add_note(meta: dict[str, Any], request: Any) -> None:
    """Gives a result that is about to be stored what its readers need in order to redact it."""
    if note := getattr(request, NOTE, None):
        meta[NOTE] = note
    if meta.get("args") and (names := getattr(request, ARGUMENT_NAMES, None)):
        meta[ARGUMENT_NAMES] = names


def _is_literal(name: str | None) -> bool:
    """Whether a name can stand as a pattern for itself, and is unlikely to be data."""
    return name is not None and name.isidentifier() and not pattern_problem(name)
