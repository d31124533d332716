"""``contract_task``, and the types that it gives a task."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar, overload

from celery import Celery, shared_task

from celery_workhorse.task.base import ContractTask

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
_Async = Coroutine[Any, Any, R]
G = TypeVar("G", bound=Callable[..., _Async[Any]])
F_co = TypeVar("F_co", bound=Callable[..., Any], covariant=True)

# Only type checkers see these classes. The objects are Celery's own.
if TYPE_CHECKING:
    from celery.canvas import Signature
    from celery.result import AsyncResult

    class TaskResult(AsyncResult[R], Generic[R]):
        duplicate: bool

        def get(self, *args: Any, **kwargs: Any) -> R: ...

    class TypedTask(ContractTask, Generic[F_co]):
        """``F_co`` is the task's function as its callers see it."""

        def __call__(self: "TypedTask[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> R: ...

        def delay(self: "TypedTask[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> TaskResult[R]: ...

        # Celery adds this in a Django project.
        def delay_on_commit(self: "TypedTask[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> None: ...

        def apply_async(self: "TypedTask[Callable[..., R]]", *args: Any, **kwargs: Any) -> TaskResult[R]: ...

        def si(self: "TypedTask[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> Signature[R]: ...

        @overload
        def s(self: "TypedTask[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> Signature[R]: ...

        # A step of a canvas, which gets an earlier task's result first.
        @overload
        def s(
            self: "TypedTask[Callable[Concatenate[Any, P], R]]", *args: P.args, **kwargs: P.kwargs
        ) -> Signature[R]: ...

        # An errback, which gets the request, the error and the traceback first.
        @overload
        def s(
            self: "TypedTask[Callable[Concatenate[Any, Exception, Any, P], R]]",
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Signature[R]: ...

        def s(self, *args: Any, **kwargs: Any) -> Any: ...

    class AsyncTask(TypedTask[F_co]):
        """That of an ``async def`` function. All but a direct call give the awaited result."""

        def delay(
            self: "AsyncTask[Callable[P, _Async[R]]]", *args: P.args, **kwargs: P.kwargs
        ) -> TaskResult[R]: ...

        def apply_async(
            self: "AsyncTask[Callable[..., _Async[R]]]", *args: Any, **kwargs: Any
        ) -> TaskResult[R]: ...

        def si(
            self: "AsyncTask[Callable[P, _Async[R]]]", *args: P.args, **kwargs: P.kwargs
        ) -> Signature[R]: ...

        @overload
        def s(
            self: "AsyncTask[Callable[P, _Async[R]]]", *args: P.args, **kwargs: P.kwargs
        ) -> Signature[R]: ...

        @overload
        def s(
            self: "AsyncTask[Callable[Concatenate[Any, P], _Async[R]]]", *args: P.args, **kwargs: P.kwargs
        ) -> Signature[R]: ...

        @overload
        def s(
            self: "AsyncTask[Callable[Concatenate[Any, Exception, Any, P], _Async[R]]]",
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Signature[R]: ...

        def s(self, *args: Any, **kwargs: Any) -> Any: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, function: G, /) -> "AsyncTask[G]": ...

    @overload
    def __call__(self, function: F, /) -> "TypedTask[F]": ...


class _BindingDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], _Async[R]], /
    ) -> "AsyncTask[Callable[P, _Async[R]]]": ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> "TypedTask[Callable[P, R]]": ...


class _App(Protocol):
    def send_task(self, *args: Any, **kwargs: Any) -> Any: ...


# Without celery-types an app is Any. Only if both overloads take a variable does mypy then choose the first.
A = TypeVar("A", bound=_App | None)


@overload
def contract_task(
    app: _App | None = None, /, *, bind: Literal[True], **options: Any
) -> _BindingDecorator: ...


@overload
def contract_task(app: A, /, *, bind: Literal[False] = ..., **options: Any) -> _Decorator: ...


@overload
def contract_task(*, bind: Literal[False] = ..., **options: Any) -> _Decorator: ...


@overload
def contract_task(app: G, /) -> "AsyncTask[G]": ...


@overload
def contract_task(app: F, /) -> "TypedTask[F]": ...


def contract_task(app: Any = None, /, **options: Any) -> Any:
    """Like ``app.task``, or like ``shared_task`` without an app, for a task that is a ``ContractTask``.

    The task keeps its ``base=``, or else the app's task class.

    With ``bind=True``, annotate ``self`` as ``ContractTask``. For type checkers, ``s`` may leave out the
    first argument, or the first three of an errback.

    Eager mode refuses the calls that a real send refuses, but reads no database, so pins and stored versions
    have no effect on it.

    With ``pydantic=True``, every annotation with a model, dataclass, secret, enum or tuple in it is parsed. A
    call is refused if a value would come back as another member of its union, or is a set or a tuple in a
    field of type ``Any``. A computed field is sent only to a handler without that option, and not under
    ``extra="forbid"``. With pickle, objects travel as they are.
    """
    if isinstance(app, Celery):
        return app.task(**options, _mixin=_Mixin())
    if app is None:
        return shared_task(**options, _mixin=_Mixin())
    if callable(app):
        return contract_task(**options)(app)
    raise TypeError(f"contract_task takes a Celery app, not {app!r}. Give options by keyword, as in name=...")


class _Mixin:
    """An option becomes an attribute, so this sees the task's class once Celery has chosen its base."""

    def __set_name__(self, cls: type, _name: str) -> None:
        mix_in(cls)


def mix_in(cls: type) -> None:
    """Make a task class a ``ContractTask``. What its own bases define comes first."""
    if not issubclass(cls, ContractTask):
        own = [base for base in cls.__bases__ if not issubclass(ContractTask, base)]
        cls.__bases__ = (*own, ContractTask)


def bind_annotated(cls: Any) -> None:
    """For a class that ``task_annotations`` has given a contract, ``unique`` or ``limits``."""
    if not issubclass(cls, ContractTask):
        mix_in(cls)
        cls.bind(cls.app)
