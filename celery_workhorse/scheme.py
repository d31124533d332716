"""Teaches Kombu the ``workhorse://`` scheme without an import in the user's code.

Kombu has no entry point for transports, but it loads every ``kombu.serializers`` one while
it is itself being imported. So this module must stay cheap and must not import Celery.
"""

from kombu.transport import TRANSPORT_ALIASES

TRANSPORT_ALIASES["workhorse"] = "celery_workhorse.plugin:Transport"

# What the entry point has to yield: no encoder, no decoder, and a content type that nothing uses.
NO_SERIALIZER = (None, None, "application/x-workhorse-unused")
