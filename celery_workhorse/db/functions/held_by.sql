-- How many tasks a lease has claimed, and [id, task, whether it has started] for the first 50, the started ones first.
CREATE FUNCTION workhorse.held_by(holder uuid, OUT claimed bigint, OUT held json)
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT coalesce(max(total), 0), coalesce(json_agg(json_build_array(task_id, task, started)), '[]') FROM (
        SELECT task_id, task, started_at IS NOT NULL AS started, count(*) OVER () AS total
        FROM workhorse.message WHERE consumer = holder AND task IS NOT NULL ORDER BY started DESC, id + 0 LIMIT 50) first
$$;
