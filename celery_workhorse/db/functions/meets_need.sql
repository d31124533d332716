-- Whether a worker with these `needs_met` meets a need. One that lists only the first part of the need's value meets
-- it whatever the second is, as a worker that takes any version of a task does, unless it lists an exception.
CREATE FUNCTION workhorse.meets_need(needs_met text[], reason text, value text[])
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT needs_met && ARRAY[array_to_string(reason || value, E'\t'), reason || E'\t' || value[1]]
       AND 'not ' || array_to_string(reason || value, E'\t') <> ALL (needs_met)
$$;
