"""Real threads in a process whose ``threading`` has been patched to make greenlets."""

import importlib
from typing import Any

from kombu.utils.compat import _detect_environment


def is_green() -> bool:
    return bool(_detect_environment() != "default")


def native(name: str, module: str = "_thread") -> Any:
    """A name of the module as it was before monkey-patching. A busy task would block a greenlet."""
    # The public detect_environment caches its answer for the process, and this may run before the patch.
    environment = _detect_environment()
    if environment == "gevent":
        from gevent.monkey import get_original

        return get_original(module, name)
    if environment == "eventlet":
        from eventlet.patcher import original

        return getattr(original(module), name)
    return getattr(importlib.import_module(module), name)
