-- Puts the limits of the live leases in force, and wakes the backlogs that wait on one that has changed.
CREATE FUNCTION workhorse.sync_limits(wake boolean)
RETURNS void LANGUAGE plpgsql
SET jit = off AS $$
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
