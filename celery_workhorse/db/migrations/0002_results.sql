-- The result backend.

CREATE TABLE workhorse.result (
    task_id text PRIMARY KEY,
    -- Null, with no meta, in a row that only records who waits for a task that has stored nothing yet.
    state text,
    task text,
    attempt integer,
    -- Counts stores, so that a waiter can order what it hears and what it reads.
    revision integer NOT NULL DEFAULT 0,
    stored_at timestamptz,
    expires_at timestamptz,
    -- The notification channels of the processes that wait. With none, a store notifies nobody.
    waiters text[] NOT NULL DEFAULT '{}',
    content_type text,
    -- Celery's result document, as the result serializer wrote it.
    meta bytea
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
CREATE INDEX result_expires_at ON workhorse.result (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE workhorse.result_group (
    group_id text PRIMARY KEY,
    expires_at timestamptz,
    meta bytea NOT NULL
);
CREATE INDEX result_group_expires_at ON workhorse.result_group (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE workhorse.chord (
    group_id text PRIMARY KEY,
    -- open, succeeded or failed. An ended chord stays, so that a redelivered member cannot end it again.
    state text NOT NULL DEFAULT 'open',
    -- Null until the producer reaches the last member.
    size integer,
    added integer NOT NULL DEFAULT 0,
    returned integer NOT NULL DEFAULT 0,
    expires_at timestamptz NOT NULL,
    -- The header's shape, where it nests groups.
    header bytea,
    -- The body's signature, for when the last member is too damaged to carry it. Cleared at the end.
    body bytea
) WITH (fillfactor = 50);
CREATE INDEX chord_expires_at ON workhorse.chord (expires_at);

-- The members' real results, unredacted. Deleted when the chord ends.
CREATE TABLE workhorse.chord_part (
    group_id text NOT NULL,
    task_id text NOT NULL,
    group_index integer,
    arrival integer NOT NULL,
    state text NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (group_id, task_id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);


CREATE FUNCTION workhorse.is_ready(state text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT (state IN ('SUCCESS', 'FAILURE', 'REVOKED')) IS TRUE $$;

CREATE FUNCTION workhorse.store_result(
    id text, new_state text, task_name text, new_attempt integer, seconds float8, new_type text, new_meta bytea
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stored record;
    waiter text;
BEGIN
    INSERT INTO workhorse.result AS r
        (task_id, state, task, attempt, revision, stored_at, expires_at, content_type, meta)
    VALUES (id, new_state, task_name, new_attempt, 1, now(), now() + seconds * interval '1 s', new_type, new_meta)
    ON CONFLICT (task_id) DO UPDATE
    SET state = new_state, task = coalesce(task_name, r.task), attempt = new_attempt,
        revision = r.revision + 1, stored_at = now(), expires_at = excluded.expires_at,
        content_type = new_type, meta = new_meta
    -- A success is final. And Celery publishes a retry before it stores RETRY, so the next
    -- attempt can have ended by then.
    WHERE r.expires_at <= now()
       OR (r.state = 'SUCCESS' OR new_state = 'RETRY' AND new_attempt < r.attempt) IS NOT TRUE
    RETURNING r.revision, r.waiters INTO stored;
    IF FOUND THEN
        FOREACH waiter IN ARRAY stored.waiters LOOP
            -- A notification holds 8,000 bytes. A result that fits saves the waiter a query.
            PERFORM pg_notify(waiter, json_build_array(
                id, stored.revision,
                CASE WHEN octet_length(new_meta) + 5 * octet_length(id) < 5400
                     THEN encode(new_meta, 'base64') END)::text);
        END LOOP;
    END IF;
END $$;

-- Reads results, and asks that `channel` be told of every later store to those that are not ready.
-- The row lock orders this against store_result, so no store falls between the two.
CREATE FUNCTION workhorse.watch_results(ids text[], channel text, only_ready boolean)
RETURNS TABLE (task_id text, revision integer, meta bytea)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    IF channel IS NOT NULL THEN
        SET LOCAL synchronous_commit = off;
        INSERT INTO workhorse.result AS r (task_id, waiters, expires_at)
        SELECT id, ARRAY[channel], now() + interval '1 day' FROM unnest(ids) id
        WHERE (SELECT workhorse.is_ready(state) AND (expires_at <= now()) IS NOT TRUE OR channel = ANY (waiters)
               FROM workhorse.result WHERE task_id = id) IS NOT TRUE
        ORDER BY id
        ON CONFLICT (task_id) DO UPDATE SET waiters = r.waiters || channel;
    END IF;
    RETURN QUERY
    SELECT task_id, revision, meta FROM workhorse.result
    WHERE task_id = ANY (ids) AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE
      AND (workhorse.is_ready(state) OR NOT only_ready);
END $$;

-- Records one member, once however often it returns. True when the chord is open and has all its members.
CREATE FUNCTION workhorse.return_chord_part(
    chord_id text, member text, place integer, new_state text, new_value bytea, seconds float8
) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    tally record;
    deadline timestamptz := now() + seconds * interval '1 s';
BEGIN
    INSERT INTO workhorse.chord (group_id, expires_at) VALUES (chord_id, deadline) ON CONFLICT DO NOTHING;
    SELECT state, size + added AS expected, returned INTO tally
    FROM workhorse.chord WHERE group_id = chord_id FOR NO KEY UPDATE;
    IF tally.state <> 'open' THEN
        RETURN false;
    END IF;
    INSERT INTO workhorse.chord_part VALUES (chord_id, member, place, tally.returned, new_state, new_value)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        tally.returned := tally.returned + 1;
        -- The deadline moves in coarse steps, so that most of these updates touch no index.
        UPDATE workhorse.chord
        SET returned = tally.returned,
            expires_at = CASE WHEN expires_at < deadline THEN deadline + seconds * interval '0.1 s'
                              ELSE expires_at END
        WHERE group_id = chord_id;
    ELSE
        UPDATE workhorse.chord_part SET state = new_state, value = new_value
        WHERE group_id = chord_id AND task_id = member AND state <> 'SUCCESS';
    END IF;
    RETURN (tally.returned >= tally.expected) IS TRUE;
END $$;

-- One small batch of housekeeping. Returns true when there is more to do.
CREATE FUNCTION workhorse.tidy_results(batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    results integer;
    groups integer;
    chords text[];
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.tidy_results', 0)) THEN
        RETURN false;
    END IF;
    DELETE FROM workhorse.result WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM workhorse.result WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS results = ROW_COUNT;
    DELETE FROM workhorse.result_group WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM workhorse.result_group WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS groups = ROW_COUNT;
    chords := ARRAY(
        SELECT group_id FROM workhorse.chord WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED);
    DELETE FROM workhorse.chord_part WHERE group_id = ANY (chords);
    DELETE FROM workhorse.chord WHERE group_id = ANY (chords);
    RETURN greatest(results, groups, cardinality(chords)) = batch;
END $$;
