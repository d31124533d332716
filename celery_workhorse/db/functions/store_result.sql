CREATE FUNCTION workhorse.store_result(id text, new_state text, task_name text, new_attempt integer,
    seconds float8, new_type text, new_meta bytea, new_tags text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored record;
    waiter text;
BEGIN
    INSERT INTO workhorse.result AS r
        (task_id, state, task, attempt, revision, stored_at, expires_at, content_type, meta, tags)
    VALUES (id, new_state, task_name, new_attempt, 1, now(), now() + seconds * interval '1 s', new_type, new_meta, new_tags)
    ON CONFLICT (task_id) DO UPDATE
    SET state = new_state, task = coalesce(task_name, r.task), attempt = new_attempt,
        revision = r.revision + 1, stored_at = now(), expires_at = excluded.expires_at,
        content_type = new_type, meta = new_meta,
        tags = CASE WHEN r.expires_at <= now() THEN new_tags ELSE coalesce(new_tags, r.tags) END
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
