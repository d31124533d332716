"""What a row of a table of patches holds, and the ways in which a row is applied."""

import dataclasses
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable
from typing import Any

from celery_workhorse.upstream import models, wrapping

Condition = Callable[..., bool]


@dataclasses.dataclass(frozen=True)
class Patch:
    # What is changed, each as "module:attribute" or "module:Class.attribute".
    targets: list[str]
    # One of the functions below. It gets the target's owner, its name, ``use`` and ``when``.
    how: Callable[[Any, str, Any, Condition], None]
    # Our function or value.
    use: Any
    # A function of conditions.py, or a sentence that says why other apps need no such check.
    when: Condition | str
    reason: str
    # A test that fails without the patch, as "file::function" under tests/.
    test: str
    # Whether a target is skipped if its module has not been imported, or lacks the attribute.
    optional: bool = False

    def apply(self) -> None:
        when = _always if isinstance(self.when, str) else self.when
        for target in self.targets:
            if not self.optional or _exists(target):
                self.how(*locate(target), self.use, when)


_applied: set[int] = set()
_lock = threading.RLock()


def install(patches: list[Patch]) -> None:
    """Apply those of the patches that have not been applied yet."""
    with _lock:
        for patch in patches:
            if id(patch) not in _applied:
                _applied.add(id(patch))
                patch.apply()


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds the target, and the target's name in it."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _exists(target: str) -> bool:
    return target.partition(":")[0] in sys.modules and hasattr(*locate(target))


def _always(*_: Any, **__: Any) -> bool:
    return True


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _either(when: Condition, ours: Callable[..., Any], otherwise: Callable[..., Any]) -> Any:
    def patched(*args: Any, **kwargs: Any) -> Any:
        return (ours if when(*args, **kwargs) else otherwise)(*args, **kwargs)

    return patched


def wrap(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Call ``use`` in the function's place, with that function as its first argument."""
    original = getattr(owner, name)
    patched = _either(when, functools.partial(use, original), original)
    # No attributes are copied: the original may be a class.
    setattr(owner, name, functools.wraps(original, updated=())(patched))


def wrap_with_overrides(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Like ``wrap``, and also in every subclass that overrides the method, whenever it is defined."""

    def wrap_own(cls: Any) -> None:
        if name in vars(cls):
            wrap(cls, name, use, when)

    family = [owner]
    for cls in family:
        family.extend(child for child in cls.__subclasses__() if child not in family)
        wrap_own(cls)
    wrapping.on_subclass(owner, wrap_own)


def after_init(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Call ``use`` with each new instance, once its ``__init__`` has run."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if when(self):
            use(self)

    setattr(owner, name, __init__)


def after_class_method(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Call ``use`` with the class, each time that the class method has returned."""
    original = vars(owner)[name].__func__

    @functools.wraps(original)
    def method(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(cls, *args, **kwargs)
        if when(cls):
            use(cls)
        return result

    setattr(owner, name, classmethod(method))


def after_subclassing(owner: Any, _name: str, use: Any, when: Condition) -> None:
    """Call ``use`` with each class that is derived from the owner from now on."""
    wrapping.on_subclass(owner, _either(when, use, _nothing))


def wrap_task_sender(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Wrap the function that the method returns. ``use`` gets the app, that function and its arguments."""

    def create(original: Any, amqp: Any) -> Any:
        publish = original(amqp)
        send = _either(functools.partial(when, amqp.app), functools.partial(use, amqp.app, publish), publish)
        send.__wrapped__ = publish
        return send

    wrap(owner, name, create, _always)


def convert_returned_model(_owner: Any, _name: str, use: Any, when: Condition) -> None:
    """``use`` gets the app, the task's name and the model that a ``pydantic=True`` task has returned."""
    models.intercept_returned_model(_either(when, use, lambda _app, _task, model, *_: model))


def connect(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Connect ``use`` to the signal."""
    getattr(owner, name).connect(_either(when, use, _nothing), weak=False)


def add_log_filter(owner: Any, name: str, use: Any, when: Condition) -> None:
    """Let ``use`` rewrite the logger's records."""
    getattr(owner, name).addFilter(_either(when, use, _always))


def add_to_set(owner: Any, name: str, use: Any, _when: Condition) -> None:
    getattr(owner, name).add(use)


def assign(owner: Any, name: str, use: Any, _when: Condition) -> None:
    setattr(owner, name, use)


def by_entry_point(*_: Any) -> None:
    """Kombu or the ``celery`` command has made this change already, by importing an entry point."""
