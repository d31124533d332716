-- Removes the backlogs of queues that were purged and have no worker, whose claims would do it.
CREATE FUNCTION workhorse.prune_backlogs()
RETURNS void LANGUAGE plpgsql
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
