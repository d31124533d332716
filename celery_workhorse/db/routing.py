"""Queues, exchanges and bindings."""

import re

from celery_workhorse.db.database import Database

# Counting a backlog costs as much as the backlog, and every new producer declares its queue.
DECLARE_COUNT_LIMIT = 1000

_DECLARE_QUEUE = """
WITH declared AS (
    INSERT INTO workhorse.queue AS q (name, message_ttl, idle_limit)
    VALUES ($1, $2::float8 * interval '1 s', $3::float8 * interval '1 s')
    ON CONFLICT (name) DO UPDATE
    SET message_ttl = excluded.message_ttl, idle_limit = excluded.idle_limit, used_at = now()
    WHERE q.idle_limit IS NOT NULL OR excluded.idle_limit IS NOT NULL
       OR q.message_ttl IS DISTINCT FROM excluded.message_ttl
)
SELECT count(*), set_config('synchronous_commit', 'off', true) FROM (
    SELECT FROM workhorse.message WHERE queue = $1 AND consumer IS NULL AND due_at IS NULL
    ORDER BY priority DESC, id DESC LIMIT $4
) ready
"""

_INSPECT_QUEUE = """
SELECT EXISTS (SELECT FROM workhorse.queue WHERE name = $1),
       (SELECT count(*) FROM workhorse.message WHERE queue = $1 AND consumer IS NULL AND due_at IS NULL),
       (SELECT count(*) FROM workhorse.consumer WHERE $1 = ANY (queues) AND expires_at > now())
"""


def declare_exchange(database: Database, name: str, kind: str) -> None:
    database.run(
        """
        INSERT INTO workhorse.exchange AS e
        SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM workhorse.exchange WHERE name = $1 AND type = $2)
        ON CONFLICT (name) DO UPDATE SET type = excluded.type
        """,
        name,
        kind,
    )


def has_exchange(database: Database, name: str) -> bool:
    return bool(database.run("SELECT FROM workhorse.exchange WHERE name = $1", name))


def delete_exchange(database: Database, name: str) -> None:
    database.run(
        "WITH unbound AS (DELETE FROM workhorse.binding WHERE exchange = $1) "
        "DELETE FROM workhorse.exchange WHERE name = $1",
        name,
    )


def declare_queue(database: Database, name: str, message_ttl: float | None, idle_limit: float | None) -> int:
    """Returns the number of ready messages, counted up to ``DECLARE_COUNT_LIMIT``."""
    return int(database.run(_DECLARE_QUEUE, name, message_ttl, idle_limit, DECLARE_COUNT_LIMIT)[0][0])


def inspect_queue(database: Database, name: str) -> tuple[bool, int, int]:
    """Whether the queue is declared, its ready messages, and its consumers."""
    declared, messages, consumers = database.run(_INSPECT_QUEUE, name)[0]
    return declared, messages, consumers


def delete_queue(database: Database, name: str) -> None:
    """Its messages stay."""
    database.run("DELETE FROM workhorse.queue WHERE name = $1", name)


def retire_queue(database: Database, name: str) -> None:
    """Remove a temporary queue, unless a lease still names it."""
    database.run("SELECT workhorse.retire_queue($1)", name)


def bind(database: Database, queue: str, exchange: str, routing_key: str) -> None:
    database.run(
        """
        WITH declared AS (INSERT INTO workhorse.queue (name) VALUES ($3) ON CONFLICT DO NOTHING)
        INSERT INTO workhorse.binding VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING
        """,
        exchange,
        routing_key,
        queue,
        topic_pattern(routing_key),
    )


def unbind(database: Database, queue: str, exchange: str, routing_key: str) -> None:
    database.run(
        "DELETE FROM workhorse.binding WHERE exchange = $1 AND routing_key = $2 AND queue = $3",
        exchange,
        routing_key,
        queue,
    )


def bindings(database: Database) -> list[tuple[str, str, str]]:
    rows = database.run("SELECT queue, exchange, routing_key FROM workhorse.binding ORDER BY 1, 2, 3")
    return [(queue, exchange, routing_key) for queue, exchange, routing_key in rows]


def topic_pattern(routing_key: str) -> str:
    """AMQP's topic rules, for a key with a dot put in front: ``*`` is one word, ``#`` any number."""
    wildcards = {"*": r"\.[^.]*", "#": r"(?:\.[^.]*)*"}
    words = (wildcards.get(word) or r"\." + re.escape(word) for word in routing_key.split("."))
    return f"^{''.join(words)}$"
