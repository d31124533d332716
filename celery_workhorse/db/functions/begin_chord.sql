-- A signature that is applied again runs again, but a repeat of the task that sent it must not `reopen` it.
CREATE FUNCTION workhorse.begin_chord(chord_id text, seconds float8, shape bytea,
    signature bytea, reopen boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO workhorse.chord AS c (group_id, expires_at, header, body)
    VALUES (chord_id, now() + seconds * interval '1 s', shape, signature)
    ON CONFLICT (group_id) DO UPDATE
    SET state = 'open', expires_at = excluded.expires_at, header = excluded.header, body = excluded.body
    WHERE c.state = 'open' OR reopen;
END $$;
