"""``ContractTask``: the base class that gives a task's ``contract`` its effect."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from celery import Task
from celery.exceptions import MaxRetriesExceededError, Retry

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.definition import Contract
from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.flow_options import (
    Concurrency,
    Debounce,
    Ordered,
    Rate,
    Unique,
    flow_option_of,
)
from celery_workhorse.contracts.headers import ENCRYPTED, ORIGINAL, VERSION
from celery_workhorse.contracts.redaction.by_key import remove_from_progress
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.contracts.task_models import TaskModels
from celery_workhorse.db import settings
from celery_workhorse.encryption.keyring import read_keyring
from celery_workhorse.task import (
    awaiting,
    checkpoints,
    decryption,
    eager_checks,
    execution,
    flow_control,
    instances,
    reprs,
    sending,
    tag_options,
)
from celery_workhorse.task.previous_names import names_of, renamed_fields
from celery_workhorse.task.requests import ContractCall, call_of, sensitive_of
from celery_workhorse.task.task_errors import RedactedAndExpected, replace_error
from celery_workhorse.upstream.opt_in import opt_in
from celery_workhorse.upstream.sending import renew_sender


class ContractTask(Task):
    """With no ``contract`` it is a plain task, so it can be the app's ``task_cls``.

    A class may have its own ``Strategy`` or ``start_strategy`` if that code calls
    ``celery.worker.strategy.default``, and passes every message on to the handler that it gets. If it does
    not, as with celery-batches, a task with a contract, ``unique`` or ``limits`` stops the worker at its
    start.
    """

    contract: ClassVar[Contract | None] = None
    previous_names: ClassVar[Sequence[str]] = ()
    unique: ClassVar[Unique | Debounce | None] = None
    limits: ClassVar[Sequence[Concurrency | Rate | Ordered]] = ()
    tags: ClassVar[Sequence[str] | None]
    typing: ClassVar[bool | None]
    throws: ClassVar[Any]

    checkpoint = checkpoints.checkpoint
    stopping = checkpoints.StoppingAttribute()

    _declared_contract: ClassVar[TaskContract | None] = None
    _flow_control: ClassVar[flow_control.FlowControl | None] = None
    _checks_function: ClassVar[bool | None] = None

    @classmethod
    def bind(cls, app: Any) -> Any:
        super().bind(app)
        awaiting.prepare_class(cls)
        names_of(cls)
        if cls.contract is None:
            cls._declared_contract = None
        elif (name := cls._registered_name(app)) and vars(cls).get("_declared_contract") is None:
            cls._declare(name, cls.contract)
        if cls.unique is None and cls.limits in ((), [], None):
            cls._flow_control = None
        elif name := cls._registered_name(app):
            run, declared = cls._function(), cls._declared_contract
            function = declared.function if declared else Function(run)
            cls._flow_control = flow_control.declare(cls, app, name, run, function)
        if getattr(cls, "tags", None) is not None and cls._registered_name(app):
            tag_options.check_class(cls)
        # A malformed key or pattern stops any process as it loads its tasks.
        read_keyring(app.conf)
        settings.sensitive_keys(app.conf)
        opt_in(app)
        renew_sender(app)
        return app

    @classmethod
    def _registered_name(cls, app: Any) -> str | None:
        """A class-based task may have its name only as an instance, and has none until it is registered."""
        if "__wrapped__" in vars(cls) or not app.finalized:
            names = [cls.name]
        else:
            names = [name for name, task in app.tasks.items() if type(task) is cls] or [cls.name]
        if len(names) > 1:
            raise ContractDefinitionError(
                f"{cls.__name__} has a contract, unique or limits, and is registered as {names}. "
                "Give each its own class."
            )
        return str(names[0]) if names[0] else None

    @classmethod
    def _function(cls) -> Any:
        run = inspect.getattr_static(cls, "run")
        return run.__get__(cls, cls) if hasattr(run, "__get__") else run

    @classmethod
    def _declare(cls, name: str, contract: Contract) -> None:
        if not isinstance(contract, Contract):
            raise ContractDefinitionError(f"The contract of {name} must be a Contract, not {contract!r}.")
        if cls._checks_function is None:
            cls._checks_function = bool(cls.typing)
        run = cls._function()
        models = TaskModels(contract, instances.parsers_of(run))
        declared = TaskContract(name, contract, Function(run), typing=cls._checks_function, models=models)
        declared.check_sensitive_keys()
        cls._declared_contract = declared
        # Celery would hold every call to today's function, whatever its version.
        cls.typing = False
        if cls.throws:
            cls.throws = (
                *(cls.throws if isinstance(cls.throws, tuple) else [cls.throws]),
                RedactedAndExpected,
            )
        execution.enforce_on(cls)

    def signature(self, args: Any = None, *starargs: Any, **starkwargs: Any) -> Any:
        signature = super().signature(args, *starargs, **starkwargs)
        contract = self._declared_contract
        if contract is not None:
            signature["args"], signature["kwargs"] = instances.flat_call(
                self, signature.args, signature.kwargs, signature.options, partial=not signature.immutable
            )
            contract_headers = signatures.stated_headers(self.name, signature.options)
            if contract_headers.version in (None, contract.last) and not contract_headers.continues:
                contract_headers = contract.complete(contract_headers)
            # An older version's parameters are added at the publish, when the stored order is at hand.
            signature.options.update(contract_headers.with_sensitive(contract.sensitive).fields)
        return signature

    subtask = signature

    def apply_async(self, args: Any = None, kwargs: Any = None, *starargs: Any, **options: Any) -> Any:
        contract = self._declared_contract
        if self.previous_names:
            options.update(renamed_fields(self, options))
        if contract is not None and contract.sensitive.payload:
            options = {
                "argsrepr": reprs.PLACEHOLDER,
                "kwargsrepr": reprs.PLACEHOLDER,
                **options,
            }
        if contract is not None and not instances.only_scalars(args, kwargs):
            args, kwargs = instances.flat_call(self, args, kwargs, options)
            if self.app.conf.task_always_eager:
                # Celery serializes an eager call before ``apply``, and so merges 1 and "1" as keys.
                eager_checks.checked_call(self, args, kwargs, options)
        return super().apply_async(args, kwargs, *starargs, **options)

    def apply(self, args: Any = None, kwargs: Any = None, *starargs: Any, **options: Any) -> Any:
        if ENCRYPTED in options:
            plain = decryption.decrypted_arguments(self, args, kwargs, options)
            args, kwargs, options = plain["args"], plain["kwargs"], plain["options"]
        if self._declared_contract is not None:
            if self.previous_names:
                options.update(renamed_fields(self, options))
            args, kwargs = instances.flat_call(self, args, kwargs, options)
            call = eager_checks.checked_call(self, args, kwargs, options)
            args, kwargs = call.args, call.kwargs
            options["headers"] = {
                **sending.without_own_fields(options.get("headers")),
                **call.contract_headers.fields,
            }
            if call.original is not None:
                options["headers"][ORIGINAL] = call.original
        return super().apply(args, kwargs, *starargs, **options)

    def retry(self, args: Any = None, kwargs: Any = None, *starargs: Any, **options: Any) -> Any:
        attempt: ContractCall | None = self.request.workhorse_attempt
        if attempt is None:
            return super().retry(args, kwargs, *starargs, **options)
        if args is not None or kwargs is not None:
            checkpoints.before_retry(self)
            # Checked here, because Celery turns an error in the publish of a retry into a rejection.
            args, kwargs = instances.flat_call(self, args, kwargs, options)
            stated = signatures.stated_headers(self.name, {VERSION: options.pop(VERSION, None)})
            call = attempt.contract.rewrite(attempt.call, attempt.accepted, stated, args, kwargs)
            args, kwargs = call.args, call.kwargs
            options.update(call.contract_headers.replace(continues=True).fields)
        try:
            attempt.retry = super().retry(args, kwargs, *starargs, **options)
        except Retry as retry:
            attempt.retry = retry
            raise
        except MaxRetriesExceededError as error:
            if attempt.call.contract_headers.sensitive:
                # Celery's text and fields hold the arguments.
                error.args = (f"Can't retry {self.name}[{self.request.id}]",)
                error.task_args, error.task_kwargs = (), {}
            raise
        return attempt.retry

    def signature_from_request(
        self, request: Any = None, args: Any = None, kwargs: Any = None, *starargs: Any, **options: Any
    ) -> Any:
        request = self.request if request is None else request
        if self._declared_contract is None or request.id is None:
            return super().signature_from_request(request, args, kwargs, *starargs, **options)
        contract = execution.contract_of(self)
        if args is None and kwargs is None:
            call = call_of(self.name, request)
            args, kwargs = call.args, call.kwargs
            options.update(contract.as_sent(call.contract_headers).replace(continues=True).fields)
            if call.original is not None:
                options[ORIGINAL] = call.original
        if request.contract_encrypted:
            # It could not be decrypted, and a hook sends it again.
            options[ENCRYPTED] = request.contract_encrypted
        options["headers"] = sending.without_own_fields(
            options["headers"] if "headers" in options else request.as_execution_options()["headers"]
        )
        return super().signature_from_request(request, args, kwargs, *starargs, **options)

    subtask_from_request = signature_from_request

    def update_state(self, task_id: Any = None, state: Any = None, meta: Any = None, **options: Any) -> None:
        with self._request_with_headers():
            if isinstance(meta, BaseException) and sensitive_of(self.app, self.request):
                meta = replace_error(meta)
            super().update_state(task_id, state, meta, **options)

    def send_event(self, type_: str, retry: bool = True, retry_policy: Any = None, **fields: Any) -> Any:
        with self._request_with_headers():
            if sensitive := sensitive_of(self.app, self.request):
                fields = remove_from_progress(sensitive, fields)
        return super().send_event(type_, retry, retry_policy, **fields)

    @contextlib.contextmanager
    def _request_with_headers(self) -> Iterator[None]:
        """The request of a direct call, as ``map`` makes one, does not even say which task it is for."""
        if self._declared_contract is None or not self.request.called_directly:
            yield
            return
        contract = execution.contract_of(self)
        self.push_request(task=self.name, **contract.version_headers[contract.last].fields)
        try:
            yield
        finally:
            self.pop_request()


def refuse_contract_without_base(cls: Any) -> None:
    """Celery takes any option as an attribute, so a forgotten base class would go unnoticed."""
    if not issubclass(cls, ContractTask):
        has_contract = isinstance(getattr(cls, "contract", None), Contract)
        option = "a contract" if has_contract else f"the option {flow_option_of(cls)}"
        raise ContractDefinitionError(
            f"{cls.name or cls.__name__} has {option} but is no ContractTask. "
            "Declare it with @contract_task, or add ContractTask to the bases of its class."
        )
