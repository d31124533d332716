"""Stored contracts: a document for each version, the task's policy, and what a sync makes of them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from celery_workhorse.contracts.binding import BindingError, Parameters, bind
from celery_workhorse.contracts.definition import Version, unchanged
from celery_workhorse.contracts.errors import ContractConflictError, VersionName
from celery_workhorse.contracts.resolved_contract import Call, Limits, ResolvedContract, VersionSpec, logger
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.keywords import same_meaning
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive, as_pointer

Document = dict[str, Any]


def document_of(
    version: Version, parameters: Parameters | None, *, inferred: bool, enforce: bool
) -> Document:
    return {
        "payload": version.payload.document,
        "result": version.result.document,
        "parameters": None if parameters is None else list(parameters),
        # True where they are only the order of the schema's properties.
        "parameters_inferred": inferred,
        "sensitive": Sensitive(version.sensitive_payload_keys, version.sensitive_result_keys).to_json(),
        "max_payload_bytes": version.max_payload_bytes,
        "max_result_bytes": version.max_result_bytes,
        # Whether a payload of the version before can change on its way here.
        "migrates": version.migrate not in (None, unchanged),
        # False marks a draft, which a later sync may replace.
        "enforce": enforce,
    }


def to_stored(document: Document) -> str:
    return json.dumps(document)


def from_stored(text: str) -> Document:
    """Release 0.2 stored some schemas under ``full_payload`` or ``full_result``, beside an outline."""
    document: Document = json.loads(text)
    for kind in ("payload", "result"):
        document[kind] = document.pop(f"full_{kind}", document[kind])
    return document


@dataclasses.dataclass(frozen=True)
class Policy:
    """All that is stored about one task."""

    task: str
    # Oldest first.
    documents: Mapping[VersionName, Document]
    deployed: VersionName
    # Every key that any release has marked.
    sensitive: Sensitive = NOTHING
    pinned: VersionName | None = None
    revision: int = 0

    @property
    def selected(self) -> VersionName:
        return self.deployed if self.pinned is None else self.pinned


def changes(stored: Document, declared: Document, sensitive: Sensitive | None = None) -> list[str]:
    """The fields in which two documents differ in meaning. ``sensitive``: all that the code marks."""
    found = [kind for kind in ("payload", "result") if not same_meaning(stored[kind], declared[kind])]
    if not (stored["parameters_inferred"] or declared["parameters_inferred"]) and (
        stored["parameters"] != declared["parameters"]
    ):
        found.append("parameters")
    found += [
        limit for limit in ("max_payload_bytes", "max_result_bytes") if stored[limit] != declared[limit]
    ]
    before = Sensitive.from_json(stored["sensitive"])
    after = Sensitive.from_json(declared["sensitive"]) | (sensitive or NOTHING)
    for kind in ("payload", "result"):
        if not set(map(as_pointer, getattr(before, kind))) <= set(map(as_pointer, getattr(after, kind))):
            found.append(f"sensitive_{kind}_keys")
    return found


def check_against(stored: Policy, declared: Policy) -> None:
    """Raise ``ContractConflictError`` if the code has changed a stored version that is no draft."""
    for name, document in declared.documents.items():
        before = stored.documents.get(name)
        if before and before["enforce"] and (found := changes(before, document, declared.sensitive)):
            conflict = ContractConflictError(declared.task, name, found)
            if document["enforce"]:
                raise conflict
            logger.warning("Let through, because the contract is not enforced: %s", conflict)


def synced(stored: Policy | None, declared: Policy, *, may_go_back: bool) -> Policy:
    """What is to be stored once the code's contract has been synced."""
    if stored is None:
        return declared
    check_against(stored, declared)
    documents = {**declared.documents, **stored.documents}
    for name, document in declared.documents.items():
        if not documents[name]["enforce"]:
            documents[name] = _keeping_order(document, documents[name])
        else:
            documents[name] = _keeping_order(documents[name], document)
    order = _merge(list(stored.documents), list(declared.documents))
    advances = order.index(declared.deployed) > order.index(stored.deployed)
    return dataclasses.replace(
        stored,
        documents={name: documents[name] for name in order},
        deployed=declared.deployed if advances or may_go_back else stored.deployed,
        sensitive=stored.sensitive | declared.sensitive,
    )


def _keeping_order(document: Document, other: Document) -> Document:
    """An order of parameters that was only inferred gives way to one that is known."""
    if document["parameters_inferred"] and not other["parameters_inferred"]:
        return {**document, "parameters": other["parameters"], "parameters_inferred": False}
    return document


def _merge(stored: list[VersionName], declared: Sequence[VersionName]) -> list[VersionName]:
    order = list(stored)
    for index, name in enumerate(declared):
        if name not in order:
            later = [other for other in declared[index + 1 :] if other in order]
            if isinstance(name, int):
                later += [other for other in order if isinstance(other, int) and other > name]
            order.insert(min(map(order.index, later), default=len(order)), name)
    return order


class StoredContract(ResolvedContract):
    """For a process that has the documents but not the task, and so cannot run a step."""

    def __init__(self, policy: Policy, limits: Limits) -> None:
        specs = [
            VersionSpec(
                name,
                CompiledSchema.of(document["payload"]),
                CompiledSchema.of(document["result"]),
                None if document["parameters"] is None else tuple(document["parameters"]),
                document["max_payload_bytes"],
                document["max_result_bytes"],
            )
            for name, document in policy.documents.items()
        ]
        enforce = policy.documents[policy.selected]["enforce"]
        super().__init__(
            policy.task, specs, policy.sensitive, default=policy.selected, enforce=enforce, limits=limits
        )
        self._documents = policy.documents

    def write(self, call: Call) -> Call:
        self.check_partial(call, 0)
        return Call(self.complete(call.contract_headers), call.args, call.kwargs)

    def readings(self, call: Call) -> dict[VersionName, Any]:
        readings = {}
        steps = 0
        for name, spec in self.specs.items():
            steps += self._documents[name]["migrates"]
            try:
                payload = bind(spec.parameters, call.args, call.kwargs)
            except BindingError:
                continue
            if self.payload_error(spec, payload) is None:
                readings[name] = (steps, payload)
        return readings
