"""The keys of ``workhorse_encryption_keys``, and the text into which they turn one value."""

import base64
import binascii
import copy
import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kombu.serialization import dumps, prepare_accept_content

from celery_workhorse.contracts.errors import DecryptionError
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.message import UndecodableError, decode

SETTING = "workhorse_encryption_keys"

# In place of a key id, where every key would do.
ANY_KEY = "of any id"

_KEY = re.compile(r"[A-Za-z0-9+/_-]{43}=?")
_KEY_BYTES = 32
_NONCE_BYTES = 12

# A ciphertext is "FORMAT:KEY ID:SCOPE:DATA". The scope says whether it is bound to a task's id too.
_FORMAT = "v1"
_START = re.compile(f"{_FORMAT}:([0-9a-f]{{8}}):(id|name):")

# A string needs no serializer, and most secrets are strings.
_TEXT = b"text/plain\n"

_CACHE = "_workhorse_keyring"


# What a value belongs to. It is encrypted for the first of the task's names, and decrypts under any of them.
# The task's id is None for an embedded signature, which may get its id only when it is sent.
Owner = tuple[Sequence[str], str | None]


class _Key(NamedTuple):
    """What is made of one key of the setting. Neither shows the key in its repr."""

    cipher: Any
    digester: hmac.HMAC


def new_key() -> str:
    return base64.urlsafe_b64encode(secrets.token_bytes(_KEY_BYTES)).decode()


def key_texts(conf: Any) -> list[str]:
    """What must not be shown of the setting, whether or not it is well formed."""
    return _KEY.findall(repr(conf.get(SETTING)).replace("\\n", " ").replace("\\ufeff", " "))


def key_ids_of(ciphertexts: Iterable[Any]) -> set[str]:
    """Leaves out the ciphertexts that are malformed."""
    return {start[1] for text in ciphertexts if isinstance(text, str) and (start := _START.match(text))}


class Keyring:
    """The first key encrypts, and all decrypt. It is false if the app has no keys."""

    def __init__(self, keys: dict[str, _Key], accept: frozenset[str]) -> None:
        self._ciphers = {key_id: key.cipher for key_id, key in keys.items()}
        self._digesters = [key.digester for key in keys.values()]
        self._accept = accept
        self.ids = tuple(keys)

    def __bool__(self) -> bool:
        return bool(self.ids)

    def __repr__(self) -> str:
        return f"<Keyring {', '.join(self.ids)}>"

    @staticmethod
    def of(app: Any) -> "Keyring":
        """Raises ``ConfigurationError``. It is kept until the setting changes, as reading one is slow."""
        cached: tuple[Callable[[], bool], Keyring] | None = getattr(app, _CACHE, None)
        if cached is None or not cached[0]():
            keyring = read_keyring(app.conf)
            cached = _is_unchanged(app), keyring
            setattr(app, _CACHE, cached)
        return cached[1]

    def first_missing(self, header: Any) -> str | None:
        """Of the key ids in a message's header. With none, its worker needs a key only to encrypt."""
        if self.ids and header == self.ids[0]:
            return None
        listed = re.findall("[0-9a-f]{8}", str(header)[:1000])
        return next(
            (key_id for key_id in listed if key_id not in self._ciphers), None if self.ids else ANY_KEY
        )

    def digests(self, data: bytes) -> list[str]:
        """An HMAC under each key. While keys are rotated, any two processes have one of them in common."""
        copies = [digester.copy() for digester in self._digesters]
        for digester in copies:
            digester.update(data)
        return [digester.hexdigest() for digester in copies]

    def encrypt(self, value: Any, serializer: str, owner: Owner, place: str) -> str:
        (names, task_id), key_id, nonce = owner, self.ids[0], os.urandom(_NONCE_BYTES)
        start = f"{_FORMAT}:{key_id}:{'name' if task_id is None else 'id'}:"
        bound_to = _associated_data(start, names[0], task_id, place)
        data = nonce + self._ciphers[key_id].encrypt(nonce, _serialize(value, serializer), bound_to)
        return start + binascii.b2a_base64(data, newline=False).decode()

    def decrypt(self, ciphertext: Any, owner: Owner, place: str) -> Any:
        # The place is not quoted in an error: the names in it may be data.
        names, task_id = owner
        task = names[0]
        start = _START.match(ciphertext) if isinstance(ciphertext, str) else None
        if start is None:
            raise DecryptionError(task, "It is damaged, or in the format of a later release.")
        key_id, task_id = start[1], task_id if start[2] == "id" else None
        if key_id not in self._ciphers:
            raise DecryptionError(task, f"Its key, {key_id}, is not in {SETTING} here.", key_id)
        for name in names:
            bound_to = _associated_data(start[0], name, task_id, place)
            try:
                data = binascii.a2b_base64(ciphertext[start.end() :])
                data = self._ciphers[key_id].decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], bound_to)
            except Exception:  # ValueError, or the InvalidTag of a package that is imported only when needed.
                continue
            return data[len(_TEXT) :].decode() if data.startswith(_TEXT) else self._deserialize(task, data)
        raise DecryptionError(task, "It has been altered, or moved from another task or argument.")

    def _deserialize(self, task: str, data: bytes) -> Any:
        content_type, _, encoded = data.partition(b"\n")
        try:
            return decode(encoded, content_type.decode(), "binary", None, self._accept)
        except UndecodableError as error:
            reason = str(error)
        raise DecryptionError(task, reason)


def _is_unchanged(app: Any) -> Callable[[], bool]:
    """A function, whose repr shows no key."""
    conf, changes = app.conf, app.conf.changes
    keys = copy.copy(changes.get(SETTING))
    return lambda: app.conf is conf and changes.get(SETTING) == keys


def _associated_data(start: str, name: str, task_id: str | None, place: str) -> bytes:
    return f"{start}{name}\0{task_id or ''}\0{place}".encode("utf-8", "surrogatepass")


def _serialize(value: Any, serializer: str) -> bytes:
    # JSON joins the halves of a surrogate pair, and no surrogate is printable.
    if type(value) is str and (value.isascii() or value.isprintable()):
        return _TEXT + value.encode()
    content_type, _, data = dumps(value, serializer)
    return b"\n".join((content_type.encode(), data.encode() if isinstance(data, str) else data))


def read_keyring(conf: Any) -> Keyring:
    """The error is raised here, where no local variable holds a key for an error tracker to report."""
    ciphers = _ciphers(conf.get(SETTING))
    if isinstance(ciphers, str):
        problem = ciphers
    elif ciphers and conf.task_protocol == 1:
        problem = "needs task_protocol = 2."
    else:
        accepted = [*(conf.accept_content or ()), *(conf.result_accept_content or ()), "json"]
        return Keyring(ciphers, frozenset(prepare_accept_content(accepted) if ciphers else ()))
    del conf
    raise ConfigurationError(f"The setting {SETTING} {problem}")


def _ciphers(setting: Any) -> dict[str, _Key] | str:
    """The cipher for each key id, or else what is wrong with the setting."""
    if setting is None:
        return {}
    if not isinstance(setting, list | tuple):
        return f"must be a list of keys, the newest first, and it is a {type(setting).__name__}."
    keys: dict[str, bytes] = {}
    for number, given in enumerate(setting, 1):
        text = given.decode(errors="replace") if isinstance(given, bytes) else given
        # A key that was read from a file ends in a newline, and may start with a byte order mark.
        text = text.strip().removeprefix("\ufeff") if isinstance(text, str) else ""
        if not _KEY.fullmatch(text):
            return (
                f"has a malformed key in position {number}. A key is {_KEY_BYTES} random bytes in base64, "
                "which is 44 characters. Make one with `celery workhorse keys new`."
            )
        key = base64.urlsafe_b64decode(text[:43] + "=")
        key_id = hashlib.sha256(b"celery-workhorse key id\0" + key).hexdigest()[:8]
        if key_id in keys:
            return f"has the same key in positions {list(keys).index(key_id) + 1} and {number}. Remove one."
        keys[key_id] = key
    if not keys:
        return {}
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError:
        return "needs the cryptography package: pip install 'celery-workhorse[encryption]'"
    return {
        key_id: _Key(
            AESGCM(key), hmac.new(hmac.digest(key, b"celery-workhorse digests", "sha256"), None, "sha256")
        )
        for key_id, key in keys.items()
    }
