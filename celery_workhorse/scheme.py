"""Teaches Kombu the ``workhorse://`` scheme without an import in the user's code.

Kombu has no entry point for transports, but it loads every ``kombu.serializers`` one while
it is itself being imported. So this module must stay cheap and must not import Celery.
"""

from typing import Any
from urllib.parse import urlparse

import kombu.connection
from kombu.transport import TRANSPORT_ALIASES

_SCHEME = "workhorse://"


def _parse_url(url: Any, *args: Any, **kwargs: Any) -> Any:
    """Kombu wants only the scheme. Python refuses a password with brackets, and quotes it in its error."""
    return urlparse(_SCHEME if isinstance(url, str) and url.startswith(_SCHEME) else url, *args, **kwargs)


TRANSPORT_ALIASES["workhorse"] = "celery_workhorse.plugin:Transport"
kombu.connection.urlparse = _parse_url

# What the entry point has to yield: no encoder, no decoder, and a content type that nothing uses.
NO_SERIALIZER = (None, None, "application/x-workhorse-unused")
