"""The class that Celery loads for ``workhorse://``."""

import functools
from typing import Any

from celery import states
from celery.result import result_from_tuple
from kombu.exceptions import EncodeError
from kombu.utils.encoding import ensure_bytes

from celery_workhorse.contracts import tags
from celery_workhorse.contracts.redaction.secrets import add_note
from celery_workhorse.db import endings, housekeeping, results
from celery_workhorse.db import tags as stored_tags
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.options import Options
from celery_workhorse.db.url import is_workhorse_url, login_of, mask
from celery_workhorse.protocols import ResultBackend
from celery_workhorse.results.chords import Chords
from celery_workhorse.results.waiting import Meta, Waiting

# As on Redis. PostgreSQL drops the connection over a statement of twice this.
MAX_RESULT_BYTES = 512 * 1024 * 1024


class Backend(Waiting, Chords, ResultBackend):
    supports_autoexpire = True
    supports_failure_expires = True
    supports_result_compression = True

    def __init__(self, app: Any, url: str | None = None, **kwargs: Any) -> None:
        super().__init__(app=app, url=url, **{**kwargs, "expires_type": float})
        failure_expires = app.conf.get("result_failure_expires")
        self._failure_expires = (
            self.expires if failure_expires is None else self.prepare_expires(failure_expires, float)
        )

    @functools.cached_property
    def database(self) -> Database:  # type: ignore[override]
        """Starts from the broker's options, so that one setting names the schema for both."""
        conf = self.app.conf
        inherited = conf.broker_transport_options if is_workhorse_url(conf.broker_write_url) else None
        inherited = dict(inherited or {})
        if "get_password" in inherited and login_of(self.url) != login_of(conf.broker_write_url):
            # No other server or role may be sent the broker's password.
            del inherited["get_password"]
        options = {**inherited, **(conf.result_backend_transport_options or {})}
        database = Database.at(self.url, Options.parse(options))
        database.is_own = True
        return database

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.url) if include_password else mask(self.url)

    def __reduce__(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
        return super().__reduce__(args, {**(kwargs or {}), "url": self.url, "expires": self.expires})

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        meta = self._get_result_meta(result, state, traceback, request)
        meta["task_id"] = task_id
        add_note(meta, request)
        try:
            encoded = self._encode_meta(meta)
        except EncodeError:
            if state == states.SUCCESS:
                # Celery stores this as the task's failure.
                raise
            # That failure must get through, also if the trouble lay in result_extended's arguments.
            encoded = self._encode_meta({**meta, "args": None, "kwargs": None})
        task = getattr(request, "task", None)
        keep = self._failure_expires if state == states.FAILURE else self.expires
        attempt = getattr(request, "retries", None)
        self._write(
            results.Result(
                str(task_id),
                state,
                task if isinstance(task, str) else None,
                attempt if type(attempt) is int else None,
                keep or None,
                self.content_type,
                encoded,
                tags.to_column(_tags_of(task_id, request)),
            )
        )
        return result

    def _write(self, result: results.Result) -> None:
        ending, writes = endings.current_ending.get(), endings.collected_writes(self.database)
        if writes is not None and writes.ends_message:
            writes.results[result.task_id] = result
        elif (
            ending is not None
            and str(ending.task_id) == result.task_id
            and not ending.is_written
            and is_same_database(ending.database, self.database)
        ):
            claim = ending.claim
            self._retry_through_outage(
                lambda: results.store_if_held(self.database, result, claim.holder, claim.message_id)
            )
        else:
            self._retry_through_outage(lambda: results.store(self.database, result))

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """For ``result_backend_always_retry``."""
        return isinstance(exc, ConnectionLost) and not isinstance(exc, ConnectionRefused)

    def encode_result(self, result: Any, state: str) -> Any:
        # Before 5.7, Celery takes a BaseException, such as asyncio's CancelledError, for a plain value.
        if state in states.EXCEPTION_STATES and isinstance(result, BaseException):
            return self.prepare_exception(result)
        return super().encode_result(result, state)

    def _encode_meta(self, meta: Meta) -> bytes:
        encoded: bytes = ensure_bytes(self.encode(meta))
        if len(encoded) > MAX_RESULT_BYTES:
            raise EncodeError(f"The result has {len(encoded)} bytes; the limit is {MAX_RESULT_BYTES}.")
        return encoded

    def _get_task_meta_for(self, task_id: str) -> Meta:
        if meta := self._collected_meta(task_id):
            return meta
        stored = self._retry_through_outage(lambda: results.read(self.database, [str(task_id)]))
        return self.decode_result(stored[0][2]) if stored else {"status": states.PENDING, "result": None}

    def _forget(self, task_id: str) -> None:
        self._retry_through_outage(lambda: results.forget(self.database, str(task_id)))

    def _save_group(self, group_id: str, result: Any) -> Any:
        meta = ensure_bytes(self.encode({"result": result.as_tuple()}))
        self._retry_through_outage(
            lambda: results.save_group(self.database, str(group_id), self.expires or None, meta)
        )
        return result

    def _restore_group(self, group_id: str) -> Meta | None:
        raw = self._retry_through_outage(lambda: results.read_group(self.database, str(group_id)))
        return {"result": result_from_tuple(self.decode(raw)["result"], self.app)} if raw else None

    def _delete_group(self, group_id: str) -> None:
        self._retry_through_outage(lambda: results.delete_group(self.database, str(group_id)))

    def cleanup(self) -> None:
        while housekeeping.prune_results(self.database):
            pass


def _tags_of(task_id: Any, request: Any) -> tags.Tags | None:
    """The steps that fail with a task have its error, and so its tags."""
    ending, collector = endings.current_ending.get(), endings.collector.get()
    if (ending is not None and ending.task_id == task_id) or (collector and collector.open):
        return stored_tags.passed_on()
    return tags.of_request(getattr(request, "__dict__", {}))
