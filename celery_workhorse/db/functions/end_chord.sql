-- Returns false if it had ended already. A chord that has failed through a dead letter is kept as it was,
-- under the id 'failed:' || chord_id, because its own id must stay free for the signature to be applied again.
-- The ending that completes the chord has put its own parts there already.
CREATE FUNCTION workhorse.end_chord(chord_id text, new_state text, seconds float8)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ended workhorse.chord;
    kept_id text := 'failed:' || chord_id;
BEGIN
    SELECT * INTO ended FROM workhorse.chord WHERE group_id = chord_id AND state = 'open' FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF new_state = 'failed' AND EXISTS (SELECT FROM workhorse.chord_failure WHERE group_id = chord_id) THEN
        UPDATE workhorse.chord_part SET arrival = arrival + ended.returned WHERE group_id = kept_id;
        UPDATE workhorse.chord_part p SET group_id = kept_id WHERE group_id = chord_id
          AND NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = kept_id AND task_id = p.task_id);
        UPDATE workhorse.chord_failure SET group_id = kept_id WHERE group_id = chord_id;
        DELETE FROM workhorse.chord WHERE group_id = kept_id;
        INSERT INTO workhorse.chord (group_id, state, size, added, returned, result_bytes, expires_at, header, body)
        SELECT kept_id, 'kept', ended.size, ended.added, count(*), coalesce(sum(octet_length(value)), 0),
            now() + least(seconds, 3600) * interval '1 s', ended.header, ended.body
        FROM workhorse.chord_part WHERE group_id = kept_id;
    ELSE
        PERFORM workhorse.delete_chords(ARRAY[kept_id]);
        DELETE FROM workhorse.chord_failure WHERE group_id = chord_id;
    END IF;
    UPDATE workhorse.chord
    SET state = new_state, size = NULL, added = 0, added_ids = NULL, returned = 0, result_bytes = 0,
        header = NULL, body = NULL, expires_at = now() + seconds * interval '1 s'
    WHERE group_id = chord_id;
    DELETE FROM workhorse.chord_part WHERE group_id = chord_id;
    RETURN true;
END $$;
