-- From here until the commit the queue stands still. A statement that waits for a lock makes all later ones wait
-- behind it, so this gives up quickly and tries again.
DO $$
DECLARE
    tables text := (
        -- In the order of a tick and an ending, or one could wait here while it keeps a later step from its lock.
        SELECT string_agg(to_regclass('workhorse.' || name)::text, ', ') FROM unnest(ARRAY[
            'beat_entry', 'message', 'chord', 'chord_part', 'uncounted_attempt', 'limit_slot', 'limit_backlog',
            'consumer_needs', 'consumer', 'schema_migration']) name);
    one record;
BEGIN
    LOOP
        BEGIN
            -- This lock stops only vacuum, which gives way after a second.
            SET LOCAL lock_timeout = '5s';
            EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', tables);
            SET LOCAL lock_timeout = '150ms';
            -- Locking a view locks the tables under it too, so it is only redefined.
            FOR one IN
                SELECT attrelid::regclass AS view, attname FROM unnest('{views}'::text[]) name
                    JOIN pg_attribute ON attrelid = to_regclass('workhorse.' || name) AND attnum = 1
            LOOP
                EXECUTE format('ALTER VIEW %s ALTER %I DROP DEFAULT', one.view, one.attname);
            END LOOP;
            EXECUTE format('LOCK %s IN ACCESS EXCLUSIVE MODE', tables);
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
    SET LOCAL lock_timeout = 0;
    PERFORM set_config('migration.relations_before', array_agg(oid)::text, true) FROM pg_class
    WHERE relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'workhorse.message'::regclass);
END $$;
