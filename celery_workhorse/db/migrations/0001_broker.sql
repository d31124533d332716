-- The broker. Its statements are functions for two reasons: their plans stay cached behind a
-- transaction pooler, and they can forbid the sequential scan that the planner would choose, and
-- then keep, for a table that was empty when it was last analyzed.

CREATE TABLE workhorse.queue (
    name text PRIMARY KEY,
    paused boolean NOT NULL DEFAULT false,
    message_ttl interval,
    -- A temporary queue is removed once it has had no consumer for this long.
    idle_limit interval,
    used_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE workhorse.exchange (
    name text PRIMARY KEY,
    type text NOT NULL
);

CREATE TABLE workhorse.binding (
    exchange text NOT NULL,
    routing_key text NOT NULL,
    queue text NOT NULL REFERENCES workhorse.queue ON DELETE CASCADE,
    -- The routing key as a topic: a regular expression over '.' || the message's key.
    pattern text NOT NULL,
    PRIMARY KEY (exchange, routing_key, queue)
);
CREATE INDEX binding_queue ON workhorse.binding (queue);

-- One row for each lease. A worker that reconnects takes a new id, which fences its old claims.
CREATE TABLE workhorse.consumer (
    id uuid PRIMARY KEY,
    hostname text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    -- {task name: [contract versions] or null}; null for a consumer that is no Celery worker.
    tasks json,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

-- Live messages only. A row is claimed (consumer is set), else scheduled (due_at is set), else ready.
CREATE TABLE workhorse.message (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    enqueued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    due_at timestamptz,
    claimed_at timestamptz,
    first_deferred_at timestamptz,
    consumer uuid,
    priority smallint NOT NULL DEFAULT 0,
    -- Deliveries that ended with the death of the process that held the message.
    losses integer NOT NULL DEFAULT 0,
    deferrals integer NOT NULL DEFAULT 0,
    redelivered boolean NOT NULL DEFAULT false,
    -- Set while the message runs apart from others, so that one more loss is surely its own doing.
    isolated boolean NOT NULL DEFAULT false,
    queue text NOT NULL,
    -- These three copy headers, and are null for messages that are not tasks.
    task text,
    task_id text,
    contract_version text,
    -- JSON: content_type, content_encoding, headers, properties, exchange, routing_key.
    -- Text, because json and jsonb refuse values that Celery allows in a header.
    envelope text NOT NULL,
    body bytea NOT NULL
) WITH (
    -- Every row dies within moments, so vacuum by count, whatever the backlog.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 2000,
    autovacuum_vacuum_cost_delay = 1,
    vacuum_index_cleanup = on,
    -- Truncation takes a lock that stalls every claim, for space that is about to be reused.
    vacuum_truncate = false,
    toast_tuple_target = 4080,
    toast.autovacuum_vacuum_scale_factor = 0,
    toast.autovacuum_vacuum_threshold = 2000,
    toast.vacuum_truncate = false
);
-- A body is read once: compressing it costs more than it saves.
ALTER TABLE workhorse.message ALTER body SET STORAGE EXTERNAL, ALTER envelope SET STORAGE EXTERNAL;

-- A row is in exactly one of these three, so that no state slows the scan of another.
CREATE INDEX message_ready ON workhorse.message (queue, priority, id)
    WHERE consumer IS NULL AND due_at IS NULL;
CREATE INDEX message_scheduled ON workhorse.message (queue, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX message_claimed ON workhorse.message (consumer) WHERE consumer IS NOT NULL;
CREATE INDEX message_task_id ON workhorse.message (task_id) WHERE task_id IS NOT NULL;

CREATE TABLE workhorse.dead_letter (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    died_at timestamptz NOT NULL DEFAULT now(),
    enqueued_at timestamptz NOT NULL,
    priority smallint NOT NULL,
    queue text NOT NULL,
    task text,
    task_id text,
    contract_version text,
    -- failed, rejected, undecodable, unknown_task, killed_worker or unroutable.
    reason text NOT NULL,
    error text,
    traceback text,
    envelope text NOT NULL,
    body bytea NOT NULL
);
CREATE INDEX dead_letter_task_id ON workhorse.dead_letter (task_id);
CREATE INDEX dead_letter_died_at ON workhorse.dead_letter (died_at);

CREATE TABLE workhorse.revocation (
    task_id text PRIMARY KEY,
    revoked_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX revocation_revoked_at ON workhorse.revocation (revoked_at);


-- A queue's notification channel. Hashed, because a channel's name holds only 63 bytes.
CREATE FUNCTION workhorse.channel(queue text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT 'workhorse_' || hashtextextended('workhorse.' || queue, 0)::text
$$;

CREATE FUNCTION workhorse.listen(queues text[]) RETURNS TABLE (queue text, channel text)
LANGUAGE plpgsql AS $$
BEGIN
    UNLISTEN *;
    FOREACH queue IN ARRAY queues LOOP
        channel := workhorse.channel(queue);
        EXECUTE format('LISTEN %I', channel);
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION workhorse.route(exchange text, routing_key text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT b.queue
        FROM workhorse.binding b LEFT JOIN workhorse.exchange e ON e.name = b.exchange
        WHERE b.exchange = route.exchange AND CASE e.type
            WHEN 'fanout' THEN true
            WHEN 'topic' THEN '.' || route.routing_key ~ b.pattern
            ELSE b.routing_key = route.routing_key END);
END $$;

-- Returns the number of copies written, or -1 when the producer's contract selection is stale.
-- `wake` is 'always', 'coalesced' or null. `doubtful` marks a repeat of a publish whose reply was lost.
CREATE FUNCTION workhorse.publish(
    exchange text, routing_key text, priority smallint, due_at timestamptz,
    task text, task_id text, contract_version text, envelope text, body bytea,
    selection bigint, wake text, doubtful boolean
) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    queues text[] := ARRAY[routing_key];
    target text;
    hint text;
BEGIN
    -- Nested, so that the common case runs no query at all.
    IF doubtful THEN
        IF EXISTS (SELECT FROM workhorse.message m
                   WHERE m.task_id = publish.task_id AND m.envelope = publish.envelope) THEN
            RETURN 1;
        END IF;
    END IF;
    IF selection IS NOT NULL THEN
        IF selection <> coalesce(
            (SELECT p.revision FROM workhorse.contract_policy p WHERE p.task = publish.task), 0
        ) THEN
            RETURN -1;
        END IF;
    END IF;
    IF exchange <> '' THEN
        queues := workhorse.route(exchange, routing_key);
        -- A broadcast that nobody hears is normal; any other task must not vanish.
        IF queues = '{}' AND task IS NOT NULL AND NOT EXISTS (
            SELECT FROM workhorse.exchange e WHERE e.name = exchange AND e.type = 'fanout'
        ) THEN
            INSERT INTO workhorse.dead_letter
                (enqueued_at, priority, queue, task, task_id, contract_version, reason, error, envelope, body)
            VALUES (now(), priority, routing_key, task, task_id, contract_version, 'unroutable',
                    format('No queue is bound to exchange %L for key %L', exchange, routing_key),
                    envelope, body);
        END IF;
    END IF;
    IF due_at <= clock_timestamp() THEN
        due_at := NULL;
    END IF;
    hint := CASE WHEN due_at IS NULL THEN 'ready' ELSE 'scheduled' END;
    FOREACH target IN ARRAY queues LOOP
        INSERT INTO workhorse.message (queue, priority, due_at, task, task_id, contract_version, envelope, body)
        VALUES (target, priority, due_at, task, task_id, contract_version, envelope, body);
        -- Transactions that notify commit one at a time. So while one is on its way to announce a
        -- queue, the others stay quiet; a consumer looks again shortly after each coalesced hint.
        IF wake = 'coalesced' THEN
            IF pg_try_advisory_xact_lock(hashtextextended('workhorse.' || hint || target, 0)) THEN
                PERFORM pg_notify(workhorse.channel(target), hint || ' coalesced');
            END IF;
        ELSIF wake = 'always' THEN
            PERFORM pg_notify(workhorse.channel(target), hint);
        END IF;
    END LOOP;
    RETURN cardinality(queues);
END $$;

-- Acks what has finished, then claims up to `wanted` messages of one queue: by priority, then FIFO.
-- With a null `claimant` the messages are deleted as they are read (Kombu's no_ack).
-- Claimed rows stay at the head of the index until vacuum; (skip_priority, skip_id) jumps over them.
CREATE FUNCTION workhorse.claim(
    holder uuid, acks bigint[], claimant uuid, source text, wanted integer, low_first boolean,
    skip_priority smallint, skip_id bigint
) RETURNS TABLE (
    id bigint, priority smallint, redelivered boolean, losses integer, isolated boolean,
    deferrals integer, deferred_for float8, age float8, expired boolean, revoked boolean,
    envelope text, body bytea
)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    is_paused boolean;
    ttl interval;
    level smallint := 32767;
    levels smallint[] := '{}';
    picked bigint[];
BEGIN
    -- A claim or an ack that a crash forgets only makes a message come again.
    SET LOCAL synchronous_commit = off;
    IF acks <> '{}' THEN
        -- The expression keeps the planner off message_claimed, which is full of dead entries.
        DELETE FROM workhorse.message WHERE id = ANY (acks) AND (consumer = holder) IS TRUE;
    END IF;
    IF wanted = 0 THEN
        RETURN;
    END IF;
    SELECT paused, message_ttl INTO is_paused, ttl FROM workhorse.queue WHERE name = source;
    IF is_paused THEN
        RETURN;
    END IF;
    -- One index serves both priority orders: list the priorities in use, then read each forwards.
    LOOP
        SELECT priority INTO level FROM workhorse.message
        WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority < level
        ORDER BY priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        levels := CASE WHEN low_first THEN level || levels ELSE levels || level END;
    END LOOP;
    FOREACH level IN ARRAY levels LOOP
        -- A range, not `priority = level`, so that the primary key cannot give this order.
        picked := ARRAY(
            SELECT id FROM workhorse.message
            WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority <= level
              AND (priority, id) > (level, CASE WHEN level = skip_priority THEN skip_id ELSE 0 END)
            ORDER BY priority, id LIMIT wanted FOR UPDATE SKIP LOCKED);
        IF claimant IS NULL THEN
            RETURN QUERY
            DELETE FROM workhorse.message WHERE id = ANY (picked)
            RETURNING id, priority, redelivered, 0, false, 0, 0::float8,
                date_part('epoch', now() - enqueued_at), (now() - enqueued_at > ttl) IS TRUE, false,
                envelope, body;
        ELSE
            RETURN QUERY
            UPDATE workhorse.message m SET consumer = claimant, claimed_at = now() WHERE id = ANY (picked)
            RETURNING id, priority, redelivered, losses, isolated, deferrals,
                coalesce(date_part('epoch', now() - first_deferred_at), 0),
                date_part('epoch', now() - enqueued_at), (now() - enqueued_at > ttl) IS TRUE,
                (SELECT true FROM workhorse.revocation r WHERE r.task_id = m.task_id) IS TRUE,
                envelope, body;
        END IF;
        wanted := wanted - cardinality(picked);
        EXIT WHEN wanted = 0;
    END LOOP;
END $$;

-- The poll. Makes due messages ready, and tells of each queue whether it is worth a claim.
CREATE FUNCTION workhorse.peek(queues text[])
RETURNS TABLE (source text, declared boolean, ready boolean, due_in float8)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    settings workhorse.queue;
    next_due timestamptz;
BEGIN
    SET LOCAL synchronous_commit = off;
    FOREACH source IN ARRAY queues LOOP
        SELECT * INTO settings FROM workhorse.queue WHERE name = source;
        declared := FOUND;
        IF settings.used_at + settings.idle_limit / 3 < now() THEN
            UPDATE workhorse.queue SET used_at = now() WHERE name = (
                SELECT name FROM workhorse.queue WHERE name = source FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
        SELECT min(due_at) INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL;
        IF next_due <= now() THEN
            -- In batches: a million tasks for midnight must not stall the worker that sees them first.
            UPDATE workhorse.message SET due_at = NULL, enqueued_at = greatest(due_at, enqueued_at)
            WHERE id = ANY (ARRAY(
                SELECT id FROM workhorse.message WHERE queue = source AND due_at <= now()
                ORDER BY due_at LIMIT 500 FOR UPDATE SKIP LOCKED));
            SELECT min(due_at) INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL;
        END IF;
        due_in := date_part('epoch', next_due) - date_part('epoch', clock_timestamp());
        PERFORM FROM workhorse.message WHERE queue = source AND consumer IS NULL AND due_at IS NULL
        ORDER BY priority DESC LIMIT 1;
        ready := FOUND AND settings.paused IS NOT TRUE;
        RETURN NEXT;
    END LOOP;
END $$;

-- Hands back claims of `holder`: those in `ids`, or with `except_ids` all the others.
CREATE FUNCTION workhorse.release(holder uuid, ids bigint[], except_ids boolean, lost boolean, wake boolean)
RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    IF except_ids THEN
        -- A dead holder's last statement may still lock some. Housekeeping comes back for those.
        ids := ARRAY(
            SELECT id FROM workhorse.message WHERE consumer = holder AND id <> ALL (ids) FOR UPDATE SKIP LOCKED);
    END IF;
    DECLARE
        target text;
    BEGIN
        FOR target IN
            UPDATE workhorse.message
            SET consumer = NULL, claimed_at = NULL, redelivered = true,
                losses = losses + lost::integer, isolated = isolated AND lost
            WHERE id = ANY (ids) AND (consumer = holder) IS TRUE
            RETURNING queue
        LOOP
            IF wake THEN
                PERFORM pg_notify(workhorse.channel(target), 'ready');
            END IF;
        END LOOP;
    END;
END $$;

-- The heartbeat. Renews one lease and, with `reap`, takes back the claims of those that ran out.
-- Says whether the lease still stood, and how soon another one runs out.
CREATE FUNCTION workhorse.renew(
    holder uuid, seconds float8, consumed text[], reap boolean, wake boolean,
    OUT held boolean, OUT next_expiry_in float8
)
LANGUAGE plpgsql AS $$
DECLARE
    dead uuid;
BEGIN
    -- Not waiting for the disk keeps a lease alive through a stall of the disk or of a standby.
    SET LOCAL synchronous_commit = off;
    UPDATE workhorse.consumer SET expires_at = now() + seconds * interval '1 s', queues = consumed
    WHERE id = holder;
    held := FOUND;
    -- After a restart every lease looks overdue: give their holders time to come back.
    IF reap AND now() - pg_postmaster_start_time() > seconds * interval '0.5 s' THEN
        FOR dead IN
            DELETE FROM workhorse.consumer WHERE id = ANY (ARRAY(
                SELECT id FROM workhorse.consumer WHERE expires_at <= now() FOR UPDATE SKIP LOCKED))
            RETURNING id
        LOOP
            PERFORM workhorse.release(dead, '{}', true, true, wake);
        END LOOP;
    END IF;
    SELECT date_part('epoch', min(expires_at) - now()) INTO next_expiry_in FROM workhorse.consumer;
END $$;

-- Removes a temporary queue. Tasks that were addressed to it stay, for its next consumer.
CREATE FUNCTION workhorse.retire_queue(target text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    broadcast boolean := EXISTS (
        SELECT FROM workhorse.binding b JOIN workhorse.exchange e ON e.name = b.exchange
        WHERE b.queue = target AND e.type = 'fanout');
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM workhorse.queue WHERE name = target AND NOT EXISTS (
        SELECT FROM workhorse.consumer WHERE target = ANY (queues));
    IF FOUND THEN
        DELETE FROM workhorse.message
        WHERE (queue = target AND consumer IS NULL AND due_at IS NULL OR queue = target AND due_at IS NOT NULL)
          AND (task IS NULL OR broadcast);
    END IF;
END $$;

-- One small batch of housekeeping. Returns true when there is more to do.
CREATE FUNCTION workhorse.tidy_broker(dead_letter_days float8, batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    removed integer;
    most integer := 0;
    temporary workhorse.queue;
    holder uuid := '00000000-0000-0000-0000-000000000000';
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.tidy_broker', 0)) THEN
        RETURN false;
    END IF;

    DELETE FROM workhorse.dead_letter WHERE id = ANY (ARRAY(
        SELECT id FROM workhorse.dead_letter WHERE died_at < now() - dead_letter_days * interval '1 day'
        ORDER BY died_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS most = ROW_COUNT;

    -- Three hours, as Celery's workers keep them, so that an id can be used again;
    -- but never while the revoked message is still waiting.
    DELETE FROM workhorse.revocation WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM workhorse.revocation r WHERE revoked_at < now() - interval '3 hours'
          AND NOT EXISTS (SELECT FROM workhorse.message m WHERE m.task_id = r.task_id)
        LIMIT batch));
    GET DIAGNOSTICS removed = ROW_COUNT;
    most := greatest(most, removed);

    FOR temporary IN SELECT * FROM workhorse.queue WHERE idle_limit IS NOT NULL OR message_ttl IS NOT NULL LOOP
        IF EXISTS (SELECT FROM workhorse.consumer WHERE temporary.name = ANY (queues)) THEN
            UPDATE workhorse.queue SET used_at = now() WHERE name = temporary.name AND idle_limit IS NOT NULL;
        ELSIF temporary.used_at + temporary.idle_limit < now() THEN
            PERFORM workhorse.retire_queue(temporary.name);
        END IF;
        -- An expired task is delivered all the same, so that its result and its chord can end.
        DELETE FROM workhorse.message WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.message
            WHERE temporary.message_ttl IS NOT NULL
              AND queue = temporary.name AND consumer IS NULL AND due_at IS NULL
            ORDER BY priority, id LIMIT batch))
          AND task IS NULL AND consumer IS NULL AND enqueued_at < now() - temporary.message_ttl;
        GET DIAGNOSTICS removed = ROW_COUNT;
        most := greatest(most, removed);
    END LOOP;

    -- A claim can commit after its lease has ended, when the reply to it was lost.
    LOOP
        SELECT consumer INTO holder FROM workhorse.message WHERE consumer > holder ORDER BY consumer LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF NOT EXISTS (SELECT FROM workhorse.consumer WHERE id = holder) THEN
            PERFORM workhorse.release(holder, '{}', true, false, false);
        END IF;
    END LOOP;
    RETURN most = batch;
END $$;
