"""Writes contracts for the tasks of an app."""

import difflib
from pathlib import Path
from typing import Any

from celery_workhorse.contracts import scaffold
from celery_workhorse.operations.errors import BadRequest, NotFound
from celery_workhorse.operations.gate import lockfile
from celery_workhorse.operations.versions.contracts import declared_by
from celery_workhorse.task import previous_names
from celery_workhorse.task.strategies import own_strategy


def for_task(app: Any, name: str, lock: Path | None) -> str:
    """With a lock file, the contract also has a version for the parameters that the file records."""
    task = _find(app, name)
    if lock is None:
        return scaffold.first_contract(task.run, _advice(task))
    locked = lockfile.read(lock)
    known_as = next((one for one in (name, *previous_names.names_of(task)) if one in locked.tasks), None)
    if known_as is None:
        raise NotFound(f"{lock} does not have the task {name}. Leave out --lock for a first contract.")
    if known_as in locked.policies:
        raise BadRequest(
            f"{lock} already has a contract for {name}. Add a version to that one: without --lock, this "
            "command prints the function's present payload."
        )
    return scaffold.contract_for_change(locked.tasks[known_as].parameters, task.run, _advice(task))


def for_all(app: Any, folder: Path) -> dict[Path, int]:
    """Returns each module that it wrote, with its number of tasks."""
    contracts = declared_by(app)
    by_module: dict[str, dict[str, Any]] = {}
    for name, task in sorted(app.tasks.items()):
        if not (name.startswith("celery.") or name in contracts or own_strategy(type(task))):
            by_module.setdefault(type(task).__module__, {})[name] = task.run
    if not by_module:
        raise BadRequest("Every task of the app that can have a contract has one.")
    files: dict[Path, str] = {}
    counts = {}
    for module, functions in sorted(by_module.items()):
        taken = ["__init__", *(path.stem for path in files)]
        path = folder / f"{scaffold.unused_name(module, taken)}.py"
        files[path], counts[path] = scaffold.module_of_contracts(module, functions), len(functions)
    files[folder / "__init__.py"] = scaffold.package_of_contracts([path.stem for path in counts])
    if existing := [path for path in files if path.exists()]:
        raise BadRequest(f"{existing[0]} exists, and may have been edited. Give --out a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in files.items():
            path.write_text(source, "utf-8")
    except OSError as error:
        raise BadRequest(f"Cannot write {error.filename}: {error.strerror}.") from None
    return counts


def _find(app: Any, name: str) -> Any:
    app.loader.import_default_modules()
    if name not in app.tasks:
        names = [one for one in app.tasks if not one.startswith("celery.")]
        close = [one for one in names if one.endswith(f".{name}")] or difflib.get_close_matches(name, names)
        hint = f"Did you mean {close[0]}?" if close else "Name the app that has it with `celery -A APP`."
        raise NotFound(f"The app has no task {name}. {hint}")
    return app.tasks[name]


def _advice(task: Any) -> list[str]:
    if not getattr(task, "_decorated", False):
        cls = type(task).__name__
        return [f"For {task.name}. Add ContractTask to the bases of {cls}, and set its contract = CONTRACT."]
    return [
        f"For {task.name}. Write @contract_task(app, contract=CONTRACT) in place of @app.task,",
        "or without the app in place of @shared_task. Keep the other options, base= too.",
    ]
