-- Applies what a task's ending writes besides its own fate and the results; db/endings.py describes the lists.
-- If a chord stands in the way it writes nothing, and returns the rows of check_chords.
CREATE FUNCTION workhorse.apply_writes(writes jsonb, data bytea, wake text)
RETURNS TABLE(verdict text, chord_id text) LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF writes ? 'parts' THEN
        RETURN QUERY SELECT * FROM workhorse.check_chords(writes);
        IF FOUND THEN
            RETURN;
        END IF;
        PERFORM workhorse.return_chord_part(
            group_id, task_id, place, state, workhorse.slice(data, value), seconds, tags)
        FROM jsonb_to_recordset(writes -> 'parts')
            part (group_id text, task_id text, place integer, state text, value jsonb, seconds float8, tags text[])
        WHERE (writes -> 'chord_ends' ? group_id) IS NOT TRUE;
        PERFORM workhorse.end_chord(key, value ->> 'state', (value -> 'seconds')::float8)
        FROM jsonb_each(writes -> 'chord_ends');
    END IF;
    IF writes ? 'chords' THEN
        PERFORM workhorse.begin_chord(
            group_id, seconds, workhorse.slice(data, header), workhorse.slice(data, body), true)
        FROM jsonb_to_recordset(writes -> 'chords') chord (group_id text, seconds float8, header jsonb, body jsonb);
    END IF;
    IF writes ? 'chord_sizes' THEN
        PERFORM workhorse.resize_chord(group_id, seconds, size, NULL)
        FROM jsonb_to_recordset(writes -> 'chord_sizes') given (group_id text, seconds float8, size integer);
    END IF;
    IF writes ? 'messages' THEN
        PERFORM workhorse.publish(
            exchange, routing_key, priority, due_at, task, task_id, contract_version,
            convert_from(workhorse.slice(data, envelope), 'UTF8'), workhorse.slice(data, body), limit_keys, tags,
            NULL, wake, NULL)
        FROM jsonb_to_recordset(writes -> 'messages') message (
            exchange text, routing_key text, priority smallint, due_at timestamptz,
            task text, task_id text, contract_version text, envelope jsonb, body jsonb, limit_keys text, tags text[]);
    END IF;
    IF writes ? 'blocked' THEN
        INSERT INTO workhorse.message (queue, due_at, blocked_on, task, task_id, contract_version, envelope, body, tags)
        SELECT routing_key, 'infinity', 'chord_too_large', task, task_id, contract_version,
            convert_from(workhorse.slice(data, envelope), 'UTF8'), workhorse.slice(data, body), tags
        FROM jsonb_to_recordset(writes -> 'blocked')
            message (routing_key text, task text, task_id text, contract_version text, envelope jsonb, body jsonb, tags text[]);
        PERFORM pg_notify(workhorse.channel(writes #>> '{blocked,0,routing_key}'), 'scheduled') WHERE wake IS NOT NULL;
    END IF;
END $$;
