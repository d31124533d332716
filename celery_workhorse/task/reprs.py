"""``argsrepr`` and ``kwargsrepr``: writing them, and telling whether an app has written its own.

An app writes its own to keep the arguments out of sight. It can do so after the message has left this
package, in a receiver of ``before_task_publish``, so a header has the checksum of those that we saw.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Any

from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction import by_key
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS
from celery_workhorse.upstream.sending import may_build_own_reprs, represent, usual_reprs

CHECKSUM = "workhorse_reprs"

# In place of a checksum, for reprs that the producer knows to be the app's.
OWN = -1

# Given as a repr, it spares Celery the one that would be thrown away here.
PLACEHOLDER = "..."

FIELDS = ("argsrepr", "kwargsrepr")
BLANK: Mapping[str, Any] = {"argsrepr": "(...)", "kwargsrepr": "{...}", CHECKSUM: OWN}

# A repr is cut at 1,024 characters, and at another place when its values have been through a serializer.
_COMPARED = 500
_WORD = re.compile("[A-Za-z0-9]+")
_ISO_TIME = re.compile(r"'(\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d)[\d:.T+-]*'")


def checksum(headers: Mapping[str, Any]) -> int:
    return zlib.crc32(f"{headers.get('argsrepr')}{headers.get('kwargsrepr')}".encode("utf-8", "replace"))


def headers_for(app: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    headers: dict[str, Any] = dict(zip(FIELDS, represent(app, args, kwargs), strict=True))
    return {**headers, CHECKSUM: checksum(headers)}


def for_sending(app: Any, message: Any, options: Mapping[str, Any], shown: Any = None) -> Mapping[str, Any]:
    """The headers that a new message gets. ``shown`` is its redacted call, if its reprs must be made anew."""
    given = {}
    for field in FIELDS:
        if (text := options.get(field)) is not None and text is not PLACEHOLDER:
            # Given an empty one, Celery would fall back on the values.
            given[field] = text or BLANK[field]
    if may_build_own_reprs(app.amqp):
        for field, usual in zip(FIELDS, usual_reprs(app, *message.body[:2]), strict=True):
            if field not in given and message.headers.get(field) not in (usual, PLACEHOLDER):
                return {CHECKSUM: OWN} if shown is None else BLANK
    headers = {CHECKSUM: checksum(message.headers)} if shown is None else headers_for(app, *shown)
    return {**headers, **given, CHECKSUM: OWN} if given else headers


def are_own(
    app: Any, headers: Mapping[str, Any], contract_headers: ContractHeaders, args: Any, kwargs: Any
) -> bool:
    """``headers`` may also be the fields of a request."""
    if (stated := headers.get(CHECKSUM)) is not None:
        return bool(stated != checksum(headers))
    # The rest is for a producer that lacks this package, or has an older release.
    if all(headers.get(field) is None for field in FIELDS) or str(headers.get("origin")).startswith("sql@"):
        return False
    if contract_headers.task in WRAPPER_TASKS or not (
        isinstance(args, list | tuple) and isinstance(kwargs, Mapping)
    ):
        return False
    shown = by_key.remove_from_call(contract_headers.sensitive, contract_headers.parameters, args, kwargs)
    written = "".join(str(headers.get(field)) for field in FIELDS).replace("-", "")
    # Celery's own have every word of the values, though a serializer may have changed their types since.
    words = (_WORD.findall(_ISO_TIME.sub("", text[:_COMPARED])) for text in usual_reprs(app, *shown))
    return not all(word in written for some in words for word in some)


def are_own_in_worker(request: Any) -> bool:
    """For a worker's ``Request``, whose class may have reprs of its own. It has a checksum by now."""
    fields = request.request_dict
    written = (fields.get("argsrepr", ""), fields.get("kwargsrepr", ""))
    return bool(fields.get(CHECKSUM) != checksum(fields) or (request.argsrepr, request.kwargsrepr) != written)


def rewritten(app: Any, shown: tuple[Any, Any], *, own: bool) -> Mapping[str, Any]:
    """The headers for a message whose reprs may hold a secret. What the app has hidden stays so."""
    return BLANK if own else headers_for(app, *shown)
