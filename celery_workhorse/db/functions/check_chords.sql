-- Locks the chords that an ending counts towards, and returns a row for each that stands in its way:
-- 'join' if the ending would complete the chord and does not say what follows, 'too_large' if the members'
-- results have outgrown a message, and 'changed' if the chord is no longer as the worker read it.
CREATE FUNCTION workhorse.check_chords(writes jsonb)
RETURNS TABLE(verdict text, chord_id text) LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own record;
    stored workhorse.chord;
    new_parts bigint;
    joined jsonb;
BEGIN
    FOR own IN
        SELECT group_id, array_agg(DISTINCT task_id) AS members, sum((value -> 1)::bigint) AS bytes,
            max(seconds) AS seconds, min(max_bytes) AS max_bytes
        FROM jsonb_to_recordset(writes -> 'parts')
            part (group_id text, task_id text, value jsonb, seconds float8, max_bytes bigint)
        GROUP BY group_id ORDER BY group_id
    LOOP
        chord_id := own.group_id;
        SELECT * INTO stored FROM workhorse.chord WHERE group_id = chord_id FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            -- It has expired or was never begun, so it has no size and cannot be complete.
            CONTINUE;
        END IF;
        joined := writes -> 'chord_ends' -> chord_id;
        IF joined IS NOT NULL THEN
            IF stored.state <> 'open' OR joined -> 'members' <> to_jsonb(ARRAY[stored.returned, stored.added])
                                         AND joined -> 'members' <> 'null' THEN
                verdict := 'changed';
                RETURN NEXT;
            END IF;
        ELSIF stored.state = 'open' THEN
            -- One lookup for each member. Given them all at once, the planner may read the whole chord instead.
            SELECT count(*) INTO new_parts FROM unnest(own.members) member
            WHERE (SELECT true FROM workhorse.chord_part WHERE group_id = chord_id AND task_id = member) IS NULL;
            verdict := CASE
                WHEN stored.returned + new_parts >= stored.size + stored.added THEN 'join'
                WHEN new_parts > 0 AND stored.result_bytes + own.bytes > own.max_bytes THEN 'too_large' END;
            IF verdict IS NOT NULL THEN
                RETURN NEXT;
            END IF;
        END IF;
    END LOOP;
END $$;
