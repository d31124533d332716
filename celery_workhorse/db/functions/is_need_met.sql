-- Whether a live worker of the queue meets a need. One that lists only the first part of the need's value meets
-- it whatever the second is, as a worker that takes any version of a task does, unless it lists an exception.
CREATE FUNCTION workhorse.is_need_met(reason text, value text[], source text)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM workhorse.consumer WHERE source = ANY (queues) AND expires_at > now()
          AND needs_met && ARRAY[array_to_string(reason || value, E'\t'), reason || E'\t' || value[1]]
          AND 'not ' || array_to_string(reason || value, E'\t') <> ALL (needs_met))
$$;
