"""Reading and writing the five fields of a cron string. They mean what they mean in Celery's ``crontab``."""

import itertools
import re
from typing import Any

from celery import schedules

from celery_workhorse.db.errors import ConfigurationError

# In cron's order, which is not that of crontab's arguments. Each has its lowest and its highest value.
_FIELDS = {
    "minute": (0, 59),
    "hour": (0, 23),
    "day_of_month": (1, 31),
    "month_of_year": (1, 12),
    "day_of_week": (0, 6),
}

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_NUMBERS = {
    "month_of_year": {name: number for number, name in enumerate(_MONTHS, 1)},
    "day_of_week": {name: number for number, name in enumerate(_DAYS)},
}

_SHORT_FORMS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}

# Celery's parser ignores whatever follows the part that it understands, as in "1-5#2".
_PART = re.compile(r"\d{1,2}|(\*|\d{1,2}-\d{1,2})(/[1-9]\d?)?", re.ASCII)

# A list of every value of every field is shorter.
_MAX_CHARACTERS = 500


def parse(text: str, app: Any) -> Any:
    fields = _SHORT_FORMS.get(text.strip(), text).lower().split()
    start = f"The cron string {text[:_MAX_CHARACTERS]!r}"
    if len(fields) != len(_FIELDS) or len(text) > _MAX_CHARACTERS:
        raise ConfigurationError(
            f"{start} must have five fields: minute, hour, day of month, month and day of week, "
            "as in '0 9 * * mon'."
        )
    values = {name: _values(name, field, start) for name, field in zip(_FIELDS, fields, strict=True)}
    # As text, because monitors such as Sentry's report the fields as a crontab was given them.
    plain = {name: _field_as_text(sorted(values[name]), *ends) for name, ends in _FIELDS.items()}
    try:
        return schedules.crontab(**plain, app=app)
    except ValueError:
        raise ConfigurationError(f"{start} never fires: no date matches it.") from None


def _values(name: str, field: str, start: str) -> set[int]:
    (lowest, highest), numbers = _FIELDS[name], _NUMBERS.get(name, {})
    field = re.sub("[a-z]+", lambda word: str(numbers.get(word[0], word[0])), field)
    # Cron also has 7 for Sunday.
    has_seven = name == "day_of_week" and re.search("(?<!/)7", field)
    try:
        if all(map(_PART.fullmatch, field.split(","))):
            found = schedules.crontab_parser(highest - lowest + 1 + bool(has_seven), lowest).parse(field)
            return {value % 7 if has_seven else value for value in found}
    except ValueError:
        pass
    raise ConfigurationError(
        f"{start} has a bad {name.replace('_', ' ')}. That field takes numbers from {lowest} to {highest}, "
        "lists such as 1,3, ranges such as 1-5, *, and steps such as */2."
    )


def as_text(crontab: Any) -> str:
    return " ".join(_field_as_text(sorted(getattr(crontab, name)), *ends) for name, ends in _FIELDS.items())


def _field_as_text(values: list[int], lowest: int, highest: int) -> str:
    if len(values) > 2 and values == list(range(lowest, highest + 1, step := values[1] - values[0])):
        return "*" if step == 1 else f"*/{step}"
    by_run = itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    runs = ([str(value) for _, value in run] for _, run in by_run)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)
