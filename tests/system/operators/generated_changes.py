"""Tasks in two releases that differ by one random change, and calls that the first release accepts.

The settings ``seed`` and ``release`` ("old" or "new") choose what an app gets. With ``plain_cases``,
it gets only the tasks whose calls no migration changes.
"""

import copy
import dataclasses
import random

from celery_workhorse import Contract, ContractTask, Version, unchanged

MODULE = __name__

CASES = 250
PLAIN_CASES = 120


@dataclasses.dataclass
class Shape:
    name: str
    # For each parameter, in order, whether it has a default.
    parameters: dict
    keyword_only: int
    takes_rest: bool
    takes_options: bool
    maximum: int = 100

    @property
    def positional(self):
        return list(self.parameters)[: len(self.parameters) - self.keyword_only]

    def function(self):
        words = [f"{name}=0" if has_default else name for name, has_default in self.parameters.items()]
        if self.takes_rest or self.keyword_only:
            words.insert(len(self.positional), "*rest" if self.takes_rest else "*")
        scope = {"__name__": MODULE}
        exec(f"def run({', '.join(words + ['**options'] * self.takes_options)}): return locals()", scope)
        return scope["run"]

    def schema(self, lists_required):
        return {
            "properties": {name: {"type": "integer", "maximum": self.maximum} for name in self.parameters},
            "required": [
                name for name, optional in self.parameters.items() if lists_required and not optional
            ],
            **({"additionalProperties": True} if self.takes_options else {}),
        }

    def order(self):
        return self.positional + ["*rest"] * self.takes_rest

    def put_defaults_last(self):
        first = sorted(self.positional, key=self.parameters.get)
        self.parameters = {name: self.parameters[name] for name in (*first, *self.parameters)}


@dataclasses.dataclass
class Case:
    old: Shape
    new: Shape
    change: str
    # None, "same version", "unchanged" or "migrate".
    contract: str | None
    enforce: bool
    lists_required: bool
    renamed: dict
    # Each is (route, args, kwargs).
    calls: list
    new_calls: list


CHANGES = [
    *("nothing", "rename", "add optional", "add required", "remove", "reorder", "drop default"),
    *("drop options", "drop rest", "keyword only", "rename task", "rename task and say so"),
]
CONTRACT_CHANGES = ["tighten", "break migration", "break migration for some"]
ROUTES = ["direct", "direct", "compressed", "whole step", "later step", "callback", "starmap"]


def cases(seed):
    return [_case(random.Random(f"{seed} {number}"), f"case{number}") for number in range(CASES)]


def plain_cases(seed):
    """Each has calls of the new release too."""
    found = [
        _case(random.Random(f"{seed} plain {number}"), f"case{number}", [None, None, None, "same version"])
        for number in range(PLAIN_CASES)
    ]
    return [case for case in found if case.contract in (None, "same version")]


def _case(rng, name, contracts=(None, None, "same version", "unchanged", "migrate", "migrate")):
    parameters = {f"p{n}": rng.random() < 0.5 for n in range(rng.randint(1, 4))}
    old = Shape(name, parameters, rng.randrange(len(parameters)) // 2, rng.random() < 0.2, rng.random() < 0.4)
    old.put_defaults_last()
    contract = rng.choice(contracts)
    change = rng.choice(CHANGES + CONTRACT_CHANGES * 2 if contract else CHANGES)
    if change.startswith("break"):
        contract = "migrate"
    elif contract == "same version" and change not in ("nothing", "drop default", "drop options"):
        contract = "unchanged"
    new, renamed = _changed(rng, old, change)
    if contract == "same version" and new.order() != old.order():
        contract = "unchanged"
    calls = [_call(rng, old) for _ in range(rng.randint(1, 3))]
    enforce, lists_required = rng.random() < 0.85, rng.random() < 0.8
    new_calls = [_call(rng, new) for _ in range(2)]
    return Case(old, new, change, contract, enforce, lists_required, renamed, calls, new_calls)


def _changed(rng, old, change):
    new, renamed = copy.deepcopy(old), {}
    chosen = rng.choice(list(old.parameters))
    if change == "rename":
        renamed = {chosen: "renamed"}
        new.parameters = {renamed.get(name, name): value for name, value in old.parameters.items()}
    elif change.startswith("add"):
        items = list(old.parameters.items())
        items.insert(rng.randint(0, len(old.positional)), ("added", change == "add optional"))
        new.parameters = dict(items)
    elif change == "remove":
        new.keyword_only -= chosen not in old.positional
        del new.parameters[chosen]
    elif change == "reorder":
        new.parameters = dict(rng.sample(list(old.parameters.items()), len(old.parameters)))
    elif change == "drop default":
        new.parameters[chosen] = False
    elif change == "keyword only":
        new.keyword_only += 1
    elif change.startswith("rename task"):
        new.name = f"{old.name}.renamed"
    new.takes_options &= change != "drop options"
    new.takes_rest &= change != "drop rest"
    new.maximum = 70 if change == "tighten" else 100
    new.put_defaults_last()
    return new, renamed


def _call(rng, shape):
    route = rng.choice(ROUTES)
    given = len(shape.positional) if route == "starmap" else rng.randint(0, len(shape.positional))
    route = route if shape.positional else "direct"
    given = max(given, route in ("later step", "callback"))
    given += shape.takes_rest and given == len(shape.positional) and rng.randint(0, 2)
    names = [name for name in shape.parameters if name not in shape.positional[:given]]
    names = [name for name in names if not shape.parameters[name] or rng.random() < 0.4]
    names += ["extra"] * (shape.takes_options and rng.random() < 0.5)
    route = "direct" if route == "starmap" and names else route
    return route, [rng.randint(0, 100) for _ in range(given)], {name: rng.randint(0, 100) for name in names}


def send(app, case):
    """Returns a result for each call."""
    shape, calls = (case.new, case.new_calls) if app.conf.release == "new" else (case.old, case.calls)
    task, echo, results = app.tasks[shape.name], app.tasks["echo"], []
    for route, args, kwargs in calls:
        if route == "whole step":
            results.append((echo.s(0) | task.si(*args, **kwargs)).delay())
        elif route == "later step":
            results.append((echo.s(args[0]) | task.s(*args[1:], **kwargs)).delay())
        elif route == "callback":
            callback = task.s(*args[1:], **kwargs)
            results.append(callback.freeze())
            echo.apply_async(args[:1], link=callback)
        elif route == "starmap":
            results.append(task.starmap([args]).delay())
        else:
            results.append(
                task.apply_async(args, kwargs, compression="gzip" if route == "compressed" else None)
            )
    return results


def _migration(case):
    def migrate(payload):
        if case.change == "break migration":
            raise RuntimeError
        if case.change == "break migration for some":
            payload[list(case.old.parameters)[-1]] += 0
        # It knows of a rename, and of nothing else.
        return {case.renamed.get(name, name): value for name, value in payload.items()}

    return migrate


def _contract(case, is_new):
    versions = [Version(1, payload=case.old.schema(case.lists_required), parameters=case.old.order())]
    if is_new and case.contract != "same version":
        migrate = unchanged if case.contract == "unchanged" else _migration(case)
        versions.append(Version(2, payload=case.new.schema(case.lists_required), migrate=migrate))
    return Contract(*versions, enforce=case.enforce)


def _echo(value):
    return value


def register(app):
    is_new = app.conf.release == "new"
    app.task(name="echo")(_echo)
    for case in (plain_cases if app.conf.get("plain_cases") else cases)(app.conf.seed):
        shape = case.new if is_new else case.old
        options = {"base": ContractTask, "contract": _contract(case, is_new)} if case.contract else {}
        if is_new and case.change == "rename task and say so":
            options["previous_names"] = [case.old.name]
        app.task(name=shape.name, **options)(shape.function())
