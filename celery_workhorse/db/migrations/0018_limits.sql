-- Concurrency and rate limits. Nothing here locks a table that workers use.
--
-- A key is a limit's id of 12 characters, and a digest of the call's values. A message with limits is never
-- ready. It is blocked with the reason "limit" and its keys, and the claim that takes it takes a slot of
-- each key. Only the holder of a key's advisory lock counts, takes or sweeps its slots, and nobody waits for
-- that lock. Producers and endings take no lock: they only leave a row that a later claim finds.

-- The limits in the code of each lease's worker.
CREATE TABLE workhorse.declared_limit (
    consumer uuid NOT NULL,
    id text COLLATE "C" NOT NULL,
    -- When the worker's process started. A reconnect does not make its limits the newest.
    since timestamptz NOT NULL,
    name text NOT NULL,
    slots bigint NOT NULL,
    per interval,
    PRIMARY KEY (consumer, id)
);

-- The limits in force: each as the newest worker that has it declares it.
CREATE TABLE workhorse.task_limit (
    id text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    slots bigint NOT NULL,
    -- Null for a concurrency limit.
    per interval
);

-- A concurrency slot is held while its message is claimed. A rate's is held until `per` after the start.
CREATE TABLE workhorse.limit_slot (
    message_id bigint NOT NULL,
    -- The transaction of the claim, which tells it from a later claim of the same message.
    taken_in bigint NOT NULL,
    -- Null until that is known. The slot counts until it has been swept.
    free_at timestamptz,
    per interval,
    key text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX limit_slot_message_id ON workhorse.limit_slot (message_id);
CREATE INDEX limit_slot_free_at ON workhorse.limit_slot (free_at) WHERE free_at IS NOT NULL;

-- How many slots each key has in use, since a rate can have millions. A key with none has no row.
CREATE TABLE workhorse.limit_use (
    key text COLLATE "C" PRIMARY KEY,
    used bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- A backlog is the blocked messages that have the same keys, queue and priority. Backlogs take turns.
-- Each enqueue adds a row, and a claim replaces all the rows of a backlog by one, or by none.
CREATE TABLE workhorse.limit_backlog (
    first_id bigint NOT NULL,
    turn_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Set when a freed slot has ended its wait. No claim takes it before this time.
    woken_at timestamptz,
    priority smallint NOT NULL,
    queue text NOT NULL,
    limit_keys text COLLATE "C" NOT NULL,
    -- The key that had no free slot.
    waits_on text COLLATE "C"
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX limit_backlog_keys ON workhorse.limit_backlog (limit_keys);
CREATE INDEX limit_backlog_due ON workhorse.limit_backlog (queue, priority, turn_at) WHERE waits_on IS NULL;
CREATE INDEX limit_backlog_waiting ON workhorse.limit_backlog (waits_on, queue, priority, turn_at)
    WHERE waits_on IS NOT NULL;

CREATE FUNCTION workhorse.lock_key(key text) RETURNS boolean
LANGUAGE sql AS $$ SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.limit' || key, 0)) $$;

-- Puts the limits of the live leases in force, and wakes the backlogs that wait on one that has changed.
CREATE FUNCTION workhorse.sync_limits_v3(wake boolean) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    change record;
    woken text;
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM pg_advisory_xact_lock(hashtextextended('workhorse.sync_limits', 0));
    DELETE FROM workhorse.declared_limit d WHERE NOT EXISTS (SELECT FROM workhorse.consumer WHERE id = d.consumer);
    FOR change IN
        SELECT id, newest.name, newest.slots, newest.per
        FROM (SELECT DISTINCT ON (id) * FROM workhorse.declared_limit ORDER BY id, since DESC) newest
            FULL JOIN workhorse.task_limit stored USING (id)
        WHERE (newest.slots, newest.per) IS DISTINCT FROM (stored.slots, stored.per)
    LOOP
        DELETE FROM workhorse.task_limit WHERE id = change.id;
        INSERT INTO workhorse.task_limit SELECT change.id, change.name, change.slots, change.per
        WHERE change.slots IS NOT NULL;
        IF change.per IS NOT NULL THEN
            UPDATE workhorse.limit_slot SET free_at = free_at - per + change.per, per = change.per
            WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM workhorse.limit_slot WHERE key ^@ change.id AND per <> change.per
                FOR UPDATE SKIP LOCKED));
        END IF;
        FOR woken IN
            WITH updated AS (
                UPDATE workhorse.limit_backlog SET waits_on = NULL WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM workhorse.limit_backlog WHERE waits_on ^@ change.id FOR UPDATE SKIP LOCKED))
                RETURNING queue
            ) SELECT DISTINCT queue FROM updated WHERE wake
        LOOP
            PERFORM pg_notify(workhorse.channel(woken), 'limited');
        END LOOP;
    END LOOP;
END $$;

-- Wakes the first backlog of each queue and priority that waits on a key, and returns their queues.
-- The claim that takes such a backlog wakes the next, for as long as the key has slots.
CREATE FUNCTION workhorse.wake_backlogs_v3(free_key text) RETURNS text[]
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    backlog record;
    oldest record;
    places tid[];
    queues text[];
BEGIN
    SELECT '' AS queue, (-1)::smallint AS priority INTO backlog;
    LOOP
        SELECT queue, priority, turn_at, ctid AS place INTO backlog FROM workhorse.limit_backlog
        WHERE waits_on = free_key AND (queue, priority) > (backlog.queue, backlog.priority)
        ORDER BY queue, priority, turn_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF places IS NULL THEN
            oldest := backlog;
        ELSIF backlog.turn_at < oldest.turn_at THEN
            oldest := backlog;
        END IF;
        places := places || backlog.place;
        queues := queues || backlog.queue;
    END LOOP;
    IF places IS NOT NULL THEN
        -- The queue whose turn it is gets a head start. Otherwise the worker that freed the slot always wins it.
        UPDATE workhorse.limit_backlog
        SET waits_on = NULL,
            woken_at = CASE WHEN queue = oldest.queue THEN now() ELSE clock_timestamp() + interval '25 ms' END
        WHERE ctid = ANY (places);
    END IF;
    RETURN queues;
END $$;

-- Removes slots that have become free. Returns the queues that it woke, and whether free slots are left.
CREATE FUNCTION workhorse.sweep_slots_v3(OUT woken text[], OUT more boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    freed text[] COLLATE "C";
    waited_on text;
BEGIN
    -- At most 100, because each key takes an entry in the server's table of locks.
    WITH due AS MATERIALIZED (
        SELECT ctid AS place, key FROM workhorse.limit_slot WHERE free_at <= moment ORDER BY free_at LIMIT 100
    ), deleted AS (
        DELETE FROM workhorse.limit_slot WHERE ctid = ANY (ARRAY(SELECT place FROM due WHERE workhorse.lock_key(key)))
        RETURNING key
    )
    SELECT array_agg(key), count(*) = 100 OR count(*) < (SELECT count(*) FROM due) INTO freed, more FROM deleted;
    IF freed IS NULL THEN
        RETURN;
    END IF;
    FOR waited_on IN
        WITH updated AS (
            UPDATE workhorse.limit_use SET used = used - cardinality(array_positions(freed, key))
            WHERE key = ANY (freed) AND used > cardinality(array_positions(freed, key))
        ), deleted AS (
            DELETE FROM workhorse.limit_use WHERE key = ANY (freed) AND used <= cardinality(array_positions(freed, key))
        )
        SELECT DISTINCT key FROM unnest(freed) key
        WHERE (SELECT true FROM workhorse.limit_backlog WHERE waits_on = key LIMIT 1)
    LOOP
        woken := woken || workhorse.wake_backlogs_v3(waited_on);
    END LOOP;
END $$;

-- Sweeps, and then claims up to `wanted` messages with limits, each with a slot of every one of its keys.
-- Its rows are those of claim_v2, with the keys that were taken and the claim's transaction. A row with the
-- verdict 'sweep' or 'claim' is no claim: it says that there is more of that to do.
CREATE FUNCTION workhorse.claim_limited_v3(
    claimant uuid, worker_name text, source text, wanted integer, max_bytes bigint, low_first boolean,
    start_tasks text[], wake boolean)
RETURNS TABLE (
    id bigint, verdict text, priority smallint, redelivered boolean, losses integer, isolated boolean,
    deferrals integer, deferred_for float8, age float8, expired boolean, revoked boolean, blocked_on text,
    task text, task_id text, envelope text, body bytea, slot_keys text[], taken_in bigint)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    woken text[];
    more boolean;
    is_paused boolean;
    ttl interval;
    level smallint := 32767;
    levels smallint[] := '{}';
    visited text[] COLLATE "C";
    chosen text COLLATE "C";
    turn timestamptz;
    keys text[] COLLATE "C";
    one_key text;
    backlog record;
    known record;
    picked bigint[];
    sizes integer[];
    room integer;
    taken integer;
    full_key text;
    locks_left integer := 100;
    -- What has been picked from all the backlogs, and a slot for each of those messages and each of its keys.
    all_picked bigint[] := '{}';
    slot_ids bigint[];
    slot_key_list text[];
    slot_pers interval[];
BEGIN
    SELECT * INTO woken, more FROM workhorse.sweep_slots_v3();
    IF more THEN
        RETURN QUERY SELECT 0::bigint, 'sweep', 0::smallint, false, 0, false, 0, 0::float8, 0::float8, false,
            false, NULL, NULL, NULL, NULL, NULL::bytea, NULL::text[], NULL::bigint;
    END IF;
    IF wanted > 0 THEN
        SELECT paused, message_ttl INTO is_paused, ttl FROM workhorse.queue WHERE name = source;
        WHILE is_paused IS NOT TRUE LOOP
            SELECT priority INTO level FROM workhorse.limit_backlog
            WHERE queue = source AND waits_on IS NULL AND priority < level ORDER BY priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
            levels := CASE WHEN low_first THEN level || levels ELSE levels || level END;
            EXIT WHEN level = 0;
        END LOOP;
    END IF;
    <<claiming>>
    FOREACH level IN ARRAY levels LOOP
        -- Ready messages of a more urgent priority go first.
        PERFORM FROM workhorse.message
        WHERE queue = source AND consumer IS NULL AND due_at IS NULL
          AND priority > CASE WHEN low_first THEN -1 ELSE level END
          AND priority < CASE WHEN low_first THEN level ELSE 32767 END
        ORDER BY priority LIMIT 1;
        EXIT WHEN FOUND;
        visited := '{}';
        turn := '-infinity';
        LOOP
            SELECT limit_keys, turn_at INTO chosen, turn FROM workhorse.limit_backlog
            WHERE queue = source AND priority = level AND waits_on IS NULL AND turn_at >= turn
              AND limit_keys <> ALL (visited) AND (woken_at > clock_timestamp()) IS NOT TRUE
            ORDER BY turn_at LIMIT 1;
            EXIT WHEN NOT FOUND;
            visited := visited || chosen;
            keys := string_to_array(chosen, ' ');
            EXIT claiming WHEN locks_left <= 0;
            locks_left := locks_left - cardinality(keys);
            FOREACH one_key IN ARRAY keys LOOP
                more := workhorse.lock_key(one_key);
                EXIT WHEN NOT more;
            END LOOP;
            CONTINUE WHEN NOT more;

            -- Before the messages are read, so that one which is not yet visible keeps its own row.
            WITH deleted AS (
                DELETE FROM workhorse.limit_backlog WHERE limit_keys = chosen AND queue = source AND priority = level
                RETURNING first_id, turn_at, woken_at
            ) SELECT min(first_id) AS first_id, min(turn_at) AS turn_at, count(woken_at) > 0 AS was_woken
            INTO backlog FROM deleted;
            CONTINUE WHEN backlog.first_id IS NULL;
            -- A limit that no live worker has does not apply.
            SELECT array_agg(key) AS keys, array_agg(per) AS pers, array_agg(free) AS free, min(free) AS least_free
            INTO known FROM (
                SELECT k.key, l.per, l.slots - coalesce((SELECT used FROM workhorse.limit_use u WHERE u.key = k.key), 0)
                FROM unnest(keys) k (key), LATERAL (SELECT * FROM workhorse.task_limit WHERE id = left(k.key, 12) LIMIT 1) l
            ) counted (key, per, free);
            room := greatest(0, least(wanted, known.least_free));

            -- A range, not `priority = level`, so that the primary key cannot give this order.
            SELECT array_agg(id), array_agg(size) INTO picked, sizes FROM (
                SELECT id, octet_length(body) AS size FROM workhorse.message
                WHERE due_at = 'infinity' AND blocked_on = ('limit ' || chosen) COLLATE "default" AND queue = source
                  AND priority <= level AND (priority, id) >= (level, backlog.first_id)
                ORDER BY priority, id LIMIT room FOR UPDATE SKIP LOCKED) locked;
            taken := 0;
            WHILE taken < cardinality(picked) AND max_bytes > 0 LOOP
                taken := taken + 1;
                max_bytes := max_bytes - sizes[taken];
            END LOOP;
            IF taken > 0 THEN
                picked := picked[:taken];
                all_picked := all_picked || picked;
                FOR n IN 1 .. coalesce(cardinality(known.keys), 0) LOOP
                    slot_ids := slot_ids || picked;
                    slot_key_list := slot_key_list || array_fill(known.keys[n], ARRAY[taken]);
                    slot_pers := slot_pers || array_fill(known.pers[n], ARRAY[taken]);
                    INSERT INTO workhorse.limit_use AS u VALUES (known.keys[n], taken)
                    ON CONFLICT (key) DO UPDATE SET used = u.used + excluded.used;
                END LOOP;
                wanted := wanted - taken;
                backlog.turn_at := clock_timestamp();
            END IF;

            full_key := CASE WHEN known.least_free <= taken THEN known.keys[array_position(known.free, known.least_free)] END;
            INSERT INTO workhorse.limit_backlog (first_id, turn_at, priority, queue, limit_keys, waits_on)
            SELECT id, backlog.turn_at, level, source, chosen, full_key FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = ('limit ' || chosen) COLLATE "default" AND queue = source
              AND priority <= level AND (priority, id) >= (level, backlog.first_id) AND id <> ALL (all_picked)
            ORDER BY priority, id LIMIT 1;
            IF backlog.was_woken THEN
                FOR n IN 1 .. coalesce(cardinality(known.keys), 0) LOOP
                    IF known.free[n] > taken THEN
                        woken := woken || workhorse.wake_backlogs_v3(known.keys[n]);
                    END IF;
                END LOOP;
            END IF;
            EXIT claiming WHEN wanted = 0 OR max_bytes <= 0;
        END LOOP;
    END LOOP;
    IF all_picked <> '{}' THEN
        -- Once for all the backlogs, since starting this statement costs more than a few rows do.
        RETURN QUERY
        WITH slots AS (
            INSERT INTO workhorse.limit_slot (message_id, taken_in, per, key)
            SELECT message_id, txid_current(), per, key FROM unnest(slot_ids, slot_pers, slot_key_list) s (message_id, per, key)
            RETURNING message_id, key
        )
        UPDATE workhorse.message m SET consumer = claimant, claimed_at = now(), due_at = NULL, blocked_on = NULL,
            (started_at, started_by, acked_early) = (
                SELECT now(), worker_name, true WHERE task = ANY (start_tasks) AND losses = 0)
        WHERE id = ANY (all_picked)
        RETURNING id, CASE WHEN acked_early THEN 'started' END, priority, redelivered, losses, isolated, deferrals,
            coalesce(date_part('epoch', now() - first_deferred_at), 0),
            date_part('epoch', now() - enqueued_at), (now() - enqueued_at > ttl) IS TRUE,
            (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id),
            blocked_on, task, task_id, envelope, body,
            ARRAY(SELECT key FROM slots WHERE message_id = m.id) COLLATE "default", txid_current();
        -- If a crash forgot this claim, its slots would be given out again while its task still runs.
        SET LOCAL synchronous_commit TO DEFAULT;
    END IF;
    IF levels <> '{}' THEN
        PERFORM FROM workhorse.limit_backlog WHERE queue = source AND waits_on IS NULL
        ORDER BY priority DESC, turn_at DESC LIMIT 1;
        IF FOUND THEN
            RETURN QUERY SELECT 0::bigint, 'claim', 0::smallint, false, 0, false, 0, 0::float8, 0::float8, false,
                false, NULL, NULL, NULL, NULL, NULL::bytea, NULL::text[], NULL::bigint;
        ELSE
            woken := array_remove(woken, source);
        END IF;
    END IF;
    IF wake AND woken <> '{}' THEN
        PERFORM pg_notify(workhorse.channel(name), 'limited') FROM unnest(woken) name;
    END IF;
END $$;

-- For the poll: whether a queue has a backlog that is worth a claim, and whether any slot can be swept.
CREATE FUNCTION workhorse.peek_limits_v3(source text, OUT can_claim boolean, OUT can_sweep boolean)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM FROM workhorse.limit_backlog WHERE queue = source AND waits_on IS NULL
    ORDER BY priority DESC, turn_at DESC LIMIT 1;
    can_claim := FOUND;
    IF can_claim THEN
        can_claim := NOT EXISTS (SELECT FROM workhorse.queue WHERE name = source AND paused);
    END IF;
    PERFORM FROM workhorse.limit_slot WHERE free_at <= now() ORDER BY free_at LIMIT 1;
    can_sweep := FOUND;
END $$;

-- Records that tasks began `agos` seconds ago, which starts the time of their rate slots. A null says that
-- the task never began, and frees them. Until this is known, a slot is held for longer than it need be.
-- Returns false if it has skipped a slot that was locked.
CREATE FUNCTION workhorse.note_starts_v3(ids bigint[], claims bigint[], agos float8[]) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_complete boolean;
BEGIN
    SET LOCAL synchronous_commit = off;
    WITH timed AS MATERIALIZED (
        SELECT slot.ctid AS place, slot.free_at
        FROM unnest(ids, claims, agos) given (id, claim, ago), LATERAL (
            SELECT ctid, coalesce(statement_timestamp() - ago * interval '1 s' + per, statement_timestamp()) AS free_at,
                free_at AS was
            FROM workhorse.limit_slot WHERE message_id = given.id AND taken_in = claim AND per IS NOT NULL OFFSET 0) slot
        WHERE (slot.was <= slot.free_at) IS NOT TRUE
    ), updated AS (
        UPDATE workhorse.limit_slot s SET free_at = timed.free_at
        FROM timed, LATERAL (SELECT ctid AS place FROM workhorse.limit_slot WHERE ctid = timed.place FOR UPDATE SKIP LOCKED) locked
        WHERE s.ctid = locked.place RETURNING 1
    )
    SELECT (SELECT count(*) FROM updated) = count(*) INTO is_complete FROM timed;
    RETURN is_complete;
END $$;

-- However a claim ends, its slots are freed. And a message with limits that would be ready is blocked instead.
CREATE FUNCTION workhorse.enforce_limits() RETURNS trigger
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF OLD.consumer IS NOT NULL THEN
        UPDATE workhorse.limit_slot SET free_at = clock_timestamp() + coalesce(per, '0')
        WHERE message_id = OLD.id AND free_at IS NULL;
    END IF;
    IF TG_OP = 'DELETE' OR NEW.due_at IS NOT NULL THEN
        RETURN NULL;
    END IF;
    IF EXISTS (SELECT FROM workhorse.revocation WHERE task_id = NEW.task_id AND revoked_at >= NEW.enqueued_at) THEN
        -- It needs no slot to be ended.
        UPDATE workhorse.message SET blocked_on = NULL WHERE id = NEW.id;
    ELSE
        UPDATE workhorse.message SET due_at = 'infinity', blocked_on = 'limit ' || limit_keys WHERE id = NEW.id;
        INSERT INTO workhorse.limit_backlog (first_id, priority, queue, limit_keys)
        VALUES (NEW.id, NEW.priority, NEW.queue, NEW.limit_keys);
    END IF;
    RETURN NULL;
END $$;

-- Removes the backlogs of queues that were purged and have no worker, whose claims would do it.
CREATE FUNCTION workhorse.prune_backlogs_v3() RETURNS void
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    source text := '';
BEGIN
    SET LOCAL synchronous_commit = off;
    LOOP
        SELECT queue INTO source FROM workhorse.limit_backlog WHERE queue > source AND waits_on IS NULL
        ORDER BY queue LIMIT 1;
        EXIT WHEN NOT FOUND;
        DELETE FROM workhorse.limit_backlog WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM workhorse.limit_backlog
            WHERE queue = source AND waits_on IS NULL AND (
                SELECT true FROM workhorse.message WHERE queue = source AND due_at = 'infinity'
                ORDER BY due_at LIMIT 1) IS NULL
            FOR UPDATE SKIP LOCKED));
    END LOOP;
END $$;
