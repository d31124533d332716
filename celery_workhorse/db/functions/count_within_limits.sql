-- How many messages would get a slot of each of their keys, if backlogs took the free slots in turn, as in a claim.
-- The arrays have an element for each key of each backlog, with those of a backlog side by side. Backlogs and keys
-- are given by number, and `free` is null for a limit that does not apply.
-- It reads no table, so that a role which may only read queues_view can call it.
CREATE FUNCTION workhorse.count_within_limits(backlogs bigint[], messages bigint[], keys integer[], free bigint[])
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    used bigint[] := array_fill(0, ARRAY[cardinality(keys)]);
    first_key integer := 1;
    room bigint;
    total bigint := 0;
BEGIN
    FOR n IN 1 .. cardinality(keys) LOOP
        room := least(room, messages[n], free[n] - used[keys[n]]);
        CONTINUE WHEN backlogs[n + 1] = backlogs[n];
        IF room > 0 THEN
            total := total + room;
            FOR k IN first_key .. n LOOP
                used[keys[k]] := used[keys[k]] + room;
            END LOOP;
        END IF;
        first_key := n + 1;
        room := NULL;
    END LOOP;
    RETURN total;
END $$;
