CREATE FUNCTION workhorse.pause_matches(paused_names text[], paused_tags text[], task text, mapped_task text, tags text[])
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (paused_names = '{}' OR task = ANY (paused_names) OR mapped_task = ANY (paused_names))
        AND (paused_tags = '{}' OR tags @> paused_tags COLLATE "C")
$$;
