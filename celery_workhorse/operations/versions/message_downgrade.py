"""One stored message, with every call of a task in it brought down to an older version."""

from typing import Any

from celery_workhorse.beat import stored_calls
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Payload
from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.json_values import copy_containers
from celery_workhorse.contracts.partial_calls import PendingValue, ValueNeeded
from celery_workhorse.contracts.redaction.calls import redact_call
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.encryption import messages
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.message import accepted_by
from celery_workhorse.operations import message_calls
from celery_workhorse.operations.errors import Refused
from celery_workhorse.operations.stored_rows import StoredMessage
from celery_workhorse.task import reprs
from celery_workhorse.task.registry import ContractRegistry

_NEEDS_RESULT = "It holds a later step whose downgrade needs the result of a task that has not run."


class MessageDowngrader:
    def __init__(self, app: Any, contract: TaskContract, target: VersionName) -> None:
        self._app = app
        self._contract = contract
        self._target = target
        self._accept = accepted_by(app)
        self.has_met_signatures = False

    def is_newer(self, task: str, version: VersionName | None) -> bool:
        names = self._contract.names
        if task != self._contract.task or version is None:
            return False
        if version not in names:
            return self._contract.is_newer(ContractHeaders(task, version)) is not False
        return names.index(version) > names.index(self._target)

    def rewrite(self, row: StoredMessage) -> StoredMessage | None:
        """Returns None if it holds no newer call. An error that it raises says what is in the way."""
        message = message_calls.decode_message(row, self._accept)
        newer = [inner for inner in message_calls.embedded(message) if self._concerns(inner.call)]
        if not (newer or self._concerns(message.call)):
            return None
        message, errors = message_calls.decrypt_message(self._app, message)
        call, headers = message.call, {}
        if errors and (call.contract_headers.task == self._contract.task or self._still_encrypted(message)):
            raise errors[0]
        self.has_met_signatures |= bool(newer)
        if message.stored.is_protocol_1:
            raise Refused("It is in Celery's first message protocol.")
        embed = signatures.rewrite_embedded(message.embed, self._signature)
        if call.contract_headers.task == "celery.chord_unlock":
            call = call._replace(
                args=[call.args[0], signatures.rewrite(call.args[1], self._signature, 1), *call.args[2:]]
            )
        self._refuse_maps(call)
        if self._concerns(call):
            registry = ContractRegistry.of(self._app)
            own = reprs.are_own(
                self._app, message.stored.headers, registry.resolve(call.contract_headers), *call[1:3]
            )
            call = self._whole(call)
            shown = redact_call(
                row.task, call.contract_headers.fields, call.args, call.kwargs, registry.with_names
            )
            headers = {**call.contract_headers.fields, **reprs.rewritten(self._app, shown, own=own)}
            row = row._replace(version=str(call.contract_headers.version))
        resolve = ContractRegistry.of(self._app).resolve
        content = messages.Content(call, embed)
        envelope, body = messages.encode(Keyring.of(self._app), message.stored, content, headers, resolve)
        return row._replace(envelope=envelope, body=body)

    def rewrite_schedule(self, stored: stored_calls.Encoded) -> tuple[list[str], stored_calls.Encoded]:
        """Its new versions and its new call. An error that it raises says what is in the way."""
        signature = signatures.rewrite(stored_calls.plain(self._app, stored), self._signature, 0)
        return stored_calls.versions_in(signature), stored_calls.encode(
            self._app, signature, stored.serializer
        )

    def _still_encrypted(self, message: message_calls.DecodedMessage) -> bool:
        return any(one.call.encrypted and self._concerns(one.call) for one in message_calls.embedded(message))

    def _concerns(self, call: Call) -> bool:
        return self.is_newer(call.contract_headers.task, call.contract_headers.version)

    def _whole(self, call: Call) -> Call:
        written = self._contract.write(call, self._target)
        if written.contract_headers.version != self._target:
            raise self._contract.unavailable(
                call.contract_headers.version or "", "Downgrade it with code that has it."
            )
        contract_headers = written.contract_headers.replace(continues=call.contract_headers.continues)
        # The newest shape that it ever had, for a worker that knows it.
        return written._replace(contract_headers=contract_headers, original=call.original or written.original)

    def _signature(
        self, signature: signatures.Signature, supplied: signatures.Supplied
    ) -> signatures.Signature:
        call = signatures.call_of(signature)
        self._refuse_maps(call)
        if not self._concerns(call):
            return signature
        if supplied is None:
            raise Refused("It holds an errback, or a step whose first arguments are not known yet.")
        call = self._partial(call) if supplied else self._whole(call)
        return signatures.with_call(signature, call)

    def _refuse_maps(self, call: Call) -> None:
        if any(self._concerns(inner.call) for inner in message_calls.mapped(call)):
            raise Refused("It holds a map, starmap or chunks of the task.")

    def _partial(self, call: Call) -> Call:
        """A step that waits for its parent's result, which becomes its first argument."""
        contract, pending = self._contract, PendingValue()
        contract_headers = contract.complete(call.contract_headers)
        payload = contract.bind(contract_headers, [pending, *call.args], call.kwargs)
        if payload is None or contract_headers.version not in contract.specs:
            raise Refused("It holds a later step in a shape that this code does not know.")
        payload, converted = self._steps(payload, contract.names.index(contract_headers.version))
        first = [name for name, value in payload.items() if value is pending]
        if len(first) != 1:
            raise Refused(_NEEDS_RESULT)
        spec = contract.specs[self._target]
        taken = {*spec.payload.names_under("properties"), *(spec.parameters or ())}
        if not (converted or spec.payload.invites_other_keys or payload.keys() <= taken):
            raise Refused(
                f"It holds a later step with an argument that version {self._target} does not take."
            )
        contract_headers = (
            contract.version_headers[self._target]
            .with_sensitive(contract_headers.sensitive)
            .replace(parameters=(first[0],))
        )
        kwargs = {name: value for name, value in payload.items() if value is not pending}
        contract.check_partial(Call(contract_headers, (), kwargs), 1)
        return Call(contract_headers.replace(continues=call.contract_headers.continues), (), kwargs)

    def _steps(self, payload: Payload, start: int) -> tuple[Payload, bool]:
        """The payload after each downgrade, and whether the last of them was more than ``unchanged``."""
        names, step = self._contract.names, None
        for name in names[start : names.index(self._target) : -1]:
            step = self._contract.versions[name].downgrade
            try:
                payload = dict(step(copy_containers(payload))) if step else payload
            except ValueNeeded:
                raise Refused(_NEEDS_RESULT) from None
            except Exception as error:
                raise Refused(
                    f"It holds a later step whose downgrade from version {name} raised "
                    f"{type(error).__name__}. It may need the result of a task that has not run."
                ) from None
        return payload, step not in (None, unchanged)
