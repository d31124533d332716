-- Locks up to `wanted` ready messages of one queue for a claim, by priority and then in order of arrival.
-- Claimed rows stay at the head of the index until vacuum; (skip_priority, skip_id) jumps over them.
CREATE FUNCTION workhorse.pick_ready(source text, wanted integer, max_bytes bigint, low_first boolean,
    skip_priority smallint, skip_id bigint)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    level smallint := 32767;
    levels smallint[] := '{}';
    picked bigint[] := '{}';
    sizes integer[] := '{}';
BEGIN
    IF (SELECT paused FROM workhorse.queue WHERE name = source) THEN
        RETURN picked;
    END IF;
    -- One index serves both priority orders: list the priorities in use, then read each forwards.
    -- The priority of the skip is listed unseen, because looking for it would read what is to be skipped.
    WHILE level > 0 LOOP
        IF level > skip_priority THEN
            SELECT priority INTO level FROM workhorse.message
            WHERE queue = source AND consumer IS NULL AND due_at IS NULL
              AND priority < level AND priority > skip_priority
            ORDER BY priority DESC LIMIT 1;
            level := coalesce(level, skip_priority);
        ELSE
            SELECT priority INTO level FROM workhorse.message
            WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority < level
            ORDER BY priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
        END IF;
        levels := CASE WHEN low_first THEN level || levels ELSE levels || level END;
    END LOOP;
    FOREACH level IN ARRAY levels LOOP
        -- A range, not `priority = level`, so that the primary key cannot give this order.
        SELECT picked || array_agg(id), sizes || array_agg(size) INTO picked, sizes FROM (
            SELECT id, octet_length(body) AS size FROM workhorse.message
            WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority <= level
              AND (priority, id) > (level, CASE WHEN level = skip_priority THEN skip_id ELSE 0 END)
            ORDER BY priority, id LIMIT wanted - cardinality(picked) FOR UPDATE SKIP LOCKED) locked;
        EXIT WHEN cardinality(picked) = wanted;
    END LOOP;
    RETURN workhorse.within_bytes(picked, sizes, max_bytes);
END $$;
