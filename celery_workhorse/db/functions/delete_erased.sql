-- The last step of an erased task's ending, with the `traces` of begin_erased_endings.
-- Those who wait for its results have been told by now.
CREATE FUNCTION workhorse.delete_erased(traces jsonb)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = on SET jit = off AS $$
DECLARE
    ids text[] := ARRAY(SELECT trace ->> 'task_id' FROM jsonb_array_elements(traces) trace);
BEGIN
    DELETE FROM workhorse.result r USING jsonb_to_recordset(traces) t (task_id text, tag text)
    WHERE r.task_id = ANY (ids) AND r.task_id = t.task_id AND t.tag = ANY (r.tags);
    DELETE FROM workhorse.revocation r
    WHERE task_id = ANY (ids) AND (SELECT true FROM workhorse.message WHERE task_id = r.task_id LIMIT 1) IS NULL;
    DELETE FROM workhorse.chord_history
    WHERE workhorse.id_buckets(members || body) && workhorse.id_buckets(ids) AND members || body && ids;
END $$;
