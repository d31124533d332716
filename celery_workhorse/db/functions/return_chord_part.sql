-- Records one member of an open chord, once however often it returns.
CREATE FUNCTION workhorse.return_chord_part(chord_id text, member text, place integer, new_state text,
    new_value bytea, seconds float8, new_tags text[])
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    tally record;
    deadline timestamptz := now() + seconds * interval '1 s';
BEGIN
    INSERT INTO workhorse.chord (group_id, expires_at) VALUES (chord_id, deadline) ON CONFLICT DO NOTHING;
    SELECT state, returned INTO tally FROM workhorse.chord WHERE group_id = chord_id FOR NO KEY UPDATE;
    IF tally.state <> 'open' THEN
        RETURN;
    END IF;
    INSERT INTO workhorse.chord_part VALUES (chord_id, member, place, tally.returned, new_state, new_value, new_tags)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        -- The deadline moves in coarse steps, so that most of these updates touch no index.
        UPDATE workhorse.chord
        SET returned = returned + 1, result_bytes = result_bytes + octet_length(new_value),
            expires_at = CASE WHEN expires_at < deadline THEN deadline + seconds * interval '0.1 s' ELSE expires_at END
        WHERE group_id = chord_id;
    ELSE
        UPDATE workhorse.chord_part SET state = new_state, value = new_value, tags = new_tags
        WHERE group_id = chord_id AND task_id = member AND state <> 'SUCCESS';
    END IF;
END $$;
