-- For `finish`, which has locked the messages in `erased`. One that has run is handed back, and is in `handed_back`:
-- its next claim ends it as revoked, with all that waits for it. The others' endings are rewritten.
-- `traces` pairs the id of each of those tasks, and of each result that they store, with the tag.
CREATE FUNCTION workhorse.begin_erased_endings(holder uuid, erased bigint[], wake boolean,
    INOUT endings jsonb, OUT handed_back bigint[], OUT traces jsonb)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM workhorse.finish_record WHERE message_id = ANY (erased);
    -- Or its chord would be kept, with its body, for a dead letter that never comes.
    DELETE FROM workhorse.chord_failure WHERE task_id = ANY (ARRAY(SELECT task_id FROM workhorse.message WHERE id = ANY (erased)));
    WITH cleared AS (
        UPDATE workhorse.message SET blocked_on = NULL
        WHERE started_at IS NOT NULL AND id = ANY (ARRAY(
            SELECT e.id FROM jsonb_to_recordset(endings) e (id bigint, outcome text)
            WHERE e.id = ANY (erased) AND outcome <> 'revoked'))
        RETURNING id)
    SELECT ARRAY(TABLE cleared) INTO handed_back;
    PERFORM workhorse.release(holder, handed_back, false, false, true, wake);

    WITH given AS MATERIALIZED (
        SELECT ending, m.* FROM jsonb_array_elements(endings) ending LEFT JOIN LATERAL (
            SELECT task_id, (
                SELECT tag FROM unnest(tags) tag, workhorse.revocation r
                WHERE r.task_id = m.task_id AND tag ^@ (r.erased_by || '=') LIMIT 1) AS tag
            FROM workhorse.message m
            WHERE id = (ending -> 'id')::bigint AND id = ANY (erased) AND id <> ALL (handed_back) LIMIT 1) m ON true
    )
    SELECT (SELECT jsonb_agg(CASE WHEN tag IS NULL THEN ending ELSE workhorse.without_erased(ending, tag) END) FROM given), (
        SELECT jsonb_agg(jsonb_build_object('task_id', id, 'tag', tag, 'is_own', id = task_id))
        FROM given, LATERAL (
            SELECT task_id UNION SELECT result ->> 'task_id' FROM jsonb_array_elements(ending -> 'results') result) ids (id)
        WHERE tag IS NOT NULL)
    INTO endings, traces;
END $$;
