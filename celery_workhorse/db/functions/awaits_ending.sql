-- Whether a row is blocked only until a worker writes its ending. Its function must not be run.
CREATE FUNCTION workhorse.awaits_ending(blocked_on text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT blocked_on IN ('worker_lost', 'finish_on', 'unroutable', 'chord_too_large')
$$;
