-- The last step of an erased task's ending, with the `traces` of begin_erased_endings.
-- Those who wait for its results have been notified by now, or find them in erased_task.
CREATE FUNCTION workhorse.delete_erased(traces jsonb)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    ids text[] := ARRAY(SELECT trace ->> 'task_id' FROM jsonb_array_elements(traces) trace);
BEGIN
    -- The task's own result lacks the tag if the message has got that since its claim.
    WITH deleted AS (
        DELETE FROM workhorse.result r USING jsonb_to_recordset(traces) t (task_id text, tag text, is_own boolean)
        WHERE r.task_id = ANY (ids) AND r.task_id = t.task_id AND (t.is_own OR t.tag = ANY (r.tags))
        RETURNING r.task_id)
    INSERT INTO workhorse.erased_task SELECT now(), hashtextextended(task_id, 0) FROM deleted;
    DELETE FROM workhorse.revocation r
    WHERE task_id = ANY (ids) AND (SELECT true FROM workhorse.message WHERE task_id = r.task_id LIMIT 1) IS NULL;
    DELETE FROM workhorse.chord_history
    WHERE workhorse.id_buckets(members || body) && workhorse.id_buckets(ids) AND members || body && ids;
END $$;
