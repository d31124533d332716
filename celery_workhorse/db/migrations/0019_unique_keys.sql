-- Unique and debounced tasks. Nothing here locks a table that workers use.

-- A row alone holds no key: holds_key_v3 decides, by the task's messages. So no ending can leave one held.
CREATE TABLE workhorse.unique_key (
    taken_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The option `seconds`.
    keep_until timestamptz,
    -- The call's `expires`. A task that has not started by then never will.
    expires_at timestamptz,
    -- When housekeeping looks whether the row is still of use.
    check_at timestamptz NOT NULL,
    debounced boolean NOT NULL,
    -- Set only for a task with until="started".
    started boolean NOT NULL DEFAULT false,
    succeeded boolean NOT NULL DEFAULT false,
    -- A digest.
    key text COLLATE "C" PRIMARY KEY,
    task_id text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX unique_key_check_at ON workhorse.unique_key (check_at);

-- Whether a call with this key would be a repeat. A retry has the id of its task, so it holds the key too.
CREATE FUNCTION workhorse.holds_key_v3(held workhorse.unique_key) RETURNS boolean
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_kept boolean := (held.keep_until > statement_timestamp()) IS TRUE;
BEGIN
    IF held.succeeded OR held.started AND NOT is_kept THEN
        RETURN is_kept;
    END IF;
    RETURN EXISTS (
        SELECT FROM workhorse.message m
        WHERE task_id = held.task_id
          AND (NOT held.debounced OR consumer IS NULL AND unique_keys IS NOT NULL AND started_at IS NULL)
          AND (workhorse.awaits_ending(blocked_on) AND blocked_on <> 'finish_on') IS NOT TRUE
          AND (started_at IS NOT NULL OR (held.expires_at <= statement_timestamp()) IS NOT TRUE AND NOT EXISTS (
              -- A revoke also reaches a retry that was sent after it.
              SELECT FROM workhorse.revocation r
              WHERE r.task_id = m.task_id AND r.revoked_at >= least(m.enqueued_at, held.taken_at))));
END $$;

-- For a key that has a row. Takes it over and returns null, or returns the id of the task that holds it.
-- It returns '' if the row has changed meanwhile.
CREATE FUNCTION workhorse.take_over_key_v3(
    wanted text, taker text, kept_until timestamptz, expires timestamptz, check_time timestamptz, is_debounced boolean
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    held workhorse.unique_key;
BEGIN
    -- A task with until="started" waits for this lock, and so sees what this transaction has written.
    SELECT * INTO held FROM workhorse.unique_key WHERE key = wanted COLLATE "C" FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN '';
    ELSIF workhorse.holds_key_v3(held) THEN
        RETURN held.task_id;
    END IF;
    UPDATE workhorse.unique_key
    SET task_id = taker, taken_at = clock_timestamp(), keep_until = kept_until, check_at = check_time,
        expires_at = expires, debounced = is_debounced, started = false, succeeded = false
    WHERE key = wanted COLLATE "C" AND taken_at = held.taken_at AND succeeded = held.succeeded;
    RETURN CASE WHEN NOT FOUND THEN '' END;
END $$;

-- Takes the keys for a task, and returns null; or returns the id of the task that holds one of them.
-- It waits for an open transaction that has taken one. A new key needs no plan, and so no costly settings.
CREATE FUNCTION workhorse.take_keys_v3(
    keys text[], taker text, seconds float8, expires timestamptz, is_debounced boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    wanted text;
    holder text;
    kept_until timestamptz := clock_timestamp() + seconds * interval '1 s';
    check_time timestamptz := coalesce(kept_until, clock_timestamp() + interval '10 minutes');
BEGIN
    FOREACH wanted IN ARRAY keys LOOP
        LOOP
            INSERT INTO workhorse.unique_key (key, task_id, keep_until, expires_at, check_at, debounced)
            VALUES (wanted, taker, kept_until, expires, check_time, is_debounced) ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
            holder := workhorse.take_over_key_v3(wanted, taker, kept_until, expires, check_time, is_debounced);
            EXIT WHEN holder IS NULL;
            CONTINUE WHEN holder = '';
            RETURN holder;
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$;

-- For a task with until="started", just before it runs. Returns false if an open transaction has taken it for
-- a repeat, and then frees the keys only with `anyway`. With `brief` it fails rather than wait long for a lock.
CREATE FUNCTION workhorse.start_unique_v3(message_id bigint, anyway boolean, brief boolean) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    own record;
    keys text[] COLLATE "C";
    is_alone boolean;
BEGIN
    IF brief THEN
        SET LOCAL lock_timeout = '200ms';
    END IF;
    SELECT task_id, unique_keys INTO own FROM workhorse.message WHERE id = message_id;
    keys := ARRAY(
        SELECT key FROM workhorse.unique_key WHERE key = ANY (own.unique_keys COLLATE "C") AND task_id = own.task_id);
    -- It must not wait here: shared locks that overlap keep overtaking whoever waits for a row.
    SELECT count(*) = cardinality(keys) INTO is_alone
    FROM (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED) locked;
    IF is_alone OR anyway THEN
        UPDATE workhorse.unique_key SET started = true WHERE key = ANY (keys) AND task_id = own.task_id;
    END IF;
    RETURN is_alone;
END $$;

-- The open transactions that may have a lock on a message's keys: all of them, or those `among` an earlier answer.
CREATE FUNCTION workhorse.open_repeats_v3(message_id bigint, among text[]) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    keys text[] COLLATE "C" := (SELECT unique_keys FROM workhorse.message WHERE id = message_id);
BEGIN
    SET LOCAL synchronous_commit = off;
    IF (SELECT count(*) FROM workhorse.unique_key WHERE key = ANY (keys)) = (
        SELECT count(*) FROM (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED) locked
    ) THEN
        RETURN '{}';
    END IF;
    -- PostgreSQL does not list the locks on rows, so these are all that have used any key.
    RETURN ARRAY(
        SELECT virtualtransaction FROM pg_locks
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relation = 'workhorse.unique_key'::regclass AND mode = 'RowExclusiveLock'
          AND pid IS DISTINCT FROM pg_backend_pid() AND (among IS NULL OR virtualtransaction = ANY (among)));
END $$;

-- Gives a debounced task that still waits the content of a later call. Returns false if it no longer waits.
CREATE FUNCTION workhorse.debounce_v3(
    keys text[], waiting_id text, seconds float8, max_wait float8, new_priority smallint, not_before timestamptz,
    new_version text, new_envelope text, new_body bytea, new_limit_keys text, wake boolean,
    brief boolean) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    held workhorse.unique_key;
    waiting record;
    new_due_at timestamptz;
BEGIN
    IF brief THEN
        SET LOCAL lock_timeout = '200ms';
    END IF;
    SELECT * INTO held FROM workhorse.unique_key WHERE key = ANY (keys COLLATE "C") AND task_id = waiting_id;
    IF NOT FOUND OR NOT workhorse.holds_key_v3(held) THEN
        RETURN false;
    END IF;
    new_due_at := greatest(not_before, least(
        clock_timestamp() + seconds * interval '1 s', held.taken_at + max_wait * interval '1 s'));
    FOR waiting IN
        SELECT id, queue, due_at FROM workhorse.message
        WHERE task_id = waiting_id AND (consumer IS NULL AND started_at IS NULL) IS TRUE FOR NO KEY UPDATE
    LOOP
        UPDATE workhorse.message
        SET due_at = new_due_at, blocked_on = NULL, priority = new_priority, contract_version = new_version,
            envelope = new_envelope, body = new_body, limit_keys = new_limit_keys
        WHERE id = waiting.id;
        -- Workers already expect a message that was scheduled for an earlier time.
        IF wake AND (waiting.due_at <= new_due_at) IS NOT TRUE THEN
            PERFORM pg_notify(workhorse.channel(waiting.queue), 'scheduled');
        END IF;
    END LOOP;
    RETURN FOUND;
END $$;

-- Removes the rows of a task's keys as its last message goes. It never waits; housekeeping gets what it skips.
CREATE FUNCTION workhorse.free_unique_keys() RETURNS trigger
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    keys text[] COLLATE "C" := OLD.unique_keys;
    next_id bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) AND debounced) THEN
        SELECT id INTO next_id FROM workhorse.message WHERE task_id = OLD.task_id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF next_id IS NOT NULL THEN
        UPDATE workhorse.message SET unique_keys = OLD.unique_keys WHERE id = next_id AND unique_keys IS NULL;
    ELSE
        DELETE FROM workhorse.unique_key WHERE key = ANY (ARRAY(
            SELECT key FROM workhorse.unique_key
            WHERE key = ANY (keys) AND task_id = OLD.task_id AND (keep_until > now()) IS NOT TRUE FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN NULL;
END $$;

-- Removes one batch of rows that hold no key. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_unique_keys_v3(batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    keys text[] COLLATE "C";
BEGIN
    SET LOCAL synchronous_commit = off;
    keys := ARRAY(
        SELECT key FROM workhorse.unique_key WHERE check_at <= now() ORDER BY check_at LIMIT batch FOR UPDATE SKIP LOCKED);
    DELETE FROM workhorse.unique_key held WHERE key = ANY (keys) AND NOT workhorse.holds_key_v3(held);
    -- The longer a task has waited, the less often it is looked at.
    UPDATE workhorse.unique_key SET check_at = now() + greatest(interval '10 minutes', now() - taken_at)
    WHERE key = ANY (keys);
    RETURN cardinality(keys) = batch;
END $$;
