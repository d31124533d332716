-- Takes the keys for a task, and returns null; or returns the id of the task that holds one of them.
-- It waits for an open transaction that has taken one. A new key needs no plan, and so no costly settings.
CREATE FUNCTION workhorse.take_keys(keys text[], taker text, seconds float8,
    expires timestamptz, is_debounced boolean, sender text, in_transaction boolean)
RETURNS text LANGUAGE plpgsql AS $$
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
            holder := workhorse.take_over_key(
                wanted, taker, kept_until, expires, check_time, is_debounced, sender, in_transaction);
            EXIT WHEN holder IS NULL;
            CONTINUE WHEN holder = '';
            RETURN holder;
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$;
