-- Sets the size, or adds a member. Adding the same member again changes nothing.
CREATE FUNCTION workhorse.resize_chord(chord_id text, seconds float8, new_size integer,
    member text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO workhorse.chord AS c (group_id, expires_at, size, added, added_ids)
    VALUES (chord_id, now() + seconds * interval '1 s', new_size, (member IS NOT NULL)::integer,
            array_remove(ARRAY[member], NULL))
    ON CONFLICT (group_id) DO UPDATE
    SET size = coalesce(excluded.size, c.size), added = c.added + excluded.added,
        -- A repeat follows its first try within moments, so the latest ids are enough.
        added_ids = (excluded.added_ids || c.added_ids)[:100]
    WHERE c.state = 'open' AND (member = ANY (c.added_ids)) IS NOT TRUE;
END $$;
