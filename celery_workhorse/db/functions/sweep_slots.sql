-- Removes slots that have become free. Returns the queues that it woke, and whether free slots are left.
CREATE FUNCTION workhorse.sweep_slots(OUT woken text[], OUT more boolean)
RETURNS record LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    swept text[] COLLATE "C";
    freed text[] COLLATE "C";
    waited_on text;
BEGIN
    -- At most 100, because each key takes an entry in the server's table of locks.
    WITH due AS MATERIALIZED (
        SELECT ctid AS place, key FROM workhorse.limit_slot WHERE free_at <= moment ORDER BY free_at LIMIT 100
    ), deleted AS (
        DELETE FROM workhorse.limit_slot WHERE ctid = ANY (ARRAY(SELECT place FROM due WHERE workhorse.lock_key(key)))
        RETURNING key, message_id
    )
    -- A slot of no message is from leave_order, and only wakes.
    SELECT array_agg(key), array_agg(key) FILTER (WHERE message_id > 0), count(*) = 100 OR count(*) < (SELECT count(*) FROM due)
    INTO swept, freed, more FROM deleted;
    IF swept IS NULL THEN
        RETURN;
    END IF;
    FOR waited_on IN
        WITH updated AS (
            UPDATE workhorse.limit_use SET used = used - cardinality(array_positions(freed, key))
            WHERE key = ANY (freed) AND used > cardinality(array_positions(freed, key))
        ), deleted AS (
            DELETE FROM workhorse.limit_use WHERE key = ANY (freed) AND used <= cardinality(array_positions(freed, key))
        )
        SELECT DISTINCT key FROM unnest(swept) key
        WHERE (SELECT true FROM workhorse.limit_backlog WHERE waits_on = key LIMIT 1)
    LOOP
        woken := woken || workhorse.wake_backlogs(waited_on);
    END LOOP;
END $$;
