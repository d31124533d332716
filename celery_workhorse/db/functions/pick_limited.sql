-- Sweeps free slots, and then locks up to `wanted` messages with limits for a claim, each with a slot of every
-- one of its keys. It also says whether there are more slots to sweep, and more messages to claim.
--
-- A key is a limit's id of 12 characters, and a digest of the call's values. Only the holder of a key's advisory
-- lock counts, takes or sweeps its slots, and nobody waits for that lock. Producers and endings take no lock:
-- they only leave a row that a later claim finds.
-- Backlogs are read in batches, since with many keys each has only a message or two.
CREATE FUNCTION workhorse.pick_limited(source text, wanted integer, max_bytes bigint, low_first boolean,
    wake boolean, OUT all_picked bigint[], OUT sweep_again boolean, OUT claim_again boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    woken text[];
    is_locked boolean;
    is_paused boolean;
    level smallint := 32767;
    levels smallint[] := '{}';
    visited text[] COLLATE "C";
    turn timestamptz;
    batch integer := 1;
    candidates text[] COLLATE "C";
    candidate text COLLATE "C";
    -- The backlogs of this batch whose keys are locked, and all those keys.
    chosen text[] COLLATE "C";
    keys text[] COLLATE "C";
    one_key text COLLATE "C";
    -- These have an element for each backlog of the batch.
    first_ids bigint[];
    turns timestamptz[];
    were_woken boolean[];
    rooms integer[];
    full_keys text[];
    -- Under an Ordered key, the one message that may be taken.
    only_ids bigint[];
    -- These have one for each key. `free` is null for a limit that no live worker has, which does not apply.
    pers interval[];
    free bigint[];
    used bigint[];
    -- These have one for each message that could be taken, backlog by backlog.
    places bigint[];
    picked bigint[];
    sizes integer[];
    first_call record;
    next_one integer;
    k integer;
    share integer;
    room integer;
    taken integer;
    wanted_before integer;
    locks_left integer := 100;
    -- A slot for each message that has been picked, and each of its keys.
    slot_ids bigint[];
    slot_key_list text[];
    slot_pers interval[];
BEGIN
    all_picked := '{}';
    claim_again := false;
    SELECT * INTO woken, sweep_again FROM workhorse.sweep_slots();
    IF wanted > 0 THEN
        SELECT paused INTO is_paused FROM workhorse.queue WHERE name = source;
        WHILE is_paused IS NOT TRUE LOOP
            SELECT priority INTO level FROM workhorse.limit_backlog
            WHERE queue = source AND waits_on IS NULL AND priority < level ORDER BY priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
            levels := CASE WHEN low_first THEN level || levels ELSE levels || level END;
            EXIT WHEN level = 0;
        END LOOP;
    END IF;
    <<claiming>>
    FOREACH level IN ARRAY levels LOOP
        -- Ready messages of a more urgent priority go first.
        PERFORM FROM workhorse.message
        WHERE queue = source AND consumer IS NULL AND due_at IS NULL
          AND priority > CASE WHEN low_first THEN -1 ELSE level END
          AND priority < CASE WHEN low_first THEN level ELSE 32767 END
        ORDER BY priority LIMIT 1;
        EXIT WHEN FOUND;
        visited := '{}';
        turn := '-infinity';
        LOOP
            SELECT array_agg(limit_keys), max(turn_at) INTO candidates, turn FROM (
                SELECT limit_keys, turn_at FROM workhorse.limit_backlog
                WHERE queue = source AND priority = level AND waits_on IS NULL AND turn_at >= turn
                  AND limit_keys <> ALL (visited) AND (woken_at > clock_timestamp()) IS NOT TRUE
                ORDER BY turn_at LIMIT least(batch, wanted)) due;
            EXIT WHEN candidates IS NULL;
            EXIT claiming WHEN locks_left <= 0;
            chosen := '{}';
            keys := '{}';
            FOREACH candidate IN ARRAY candidates LOOP
                EXIT WHEN locks_left <= 0;
                CONTINUE WHEN candidate = ANY (visited);
                visited := visited || candidate;
                FOREACH one_key IN ARRAY string_to_array(candidate, ' ') LOOP
                    locks_left := locks_left - 1;
                    is_locked := workhorse.lock_key(one_key);
                    EXIT WHEN NOT is_locked;
                    IF one_key <> ALL (keys) THEN
                        keys := keys || one_key;
                    END IF;
                END LOOP;
                IF is_locked THEN
                    chosen := chosen || candidate;
                END IF;
            END LOOP;
            CONTINUE WHEN chosen = '{}';

            -- Before the messages are read, so that one which is not yet visible keeps its own row.
            WITH deleted AS (
                DELETE FROM workhorse.limit_backlog WHERE limit_keys = ANY (chosen) AND queue = source AND priority = level
                RETURNING limit_keys, first_id, turn_at, woken_at
            ) SELECT array_agg(limit_keys), array_agg(first_id), array_agg(turn_at), array_agg(was_woken)
            INTO chosen, first_ids, turns, were_woken FROM (
                SELECT limit_keys, min(first_id) AS first_id, min(turn_at) AS turn_at, count(woken_at) > 0 AS was_woken
                FROM deleted GROUP BY limit_keys ORDER BY min(turn_at)) merged;
            CONTINUE WHEN chosen IS NULL;
            SELECT array_agg(l.per), array_agg(l.slots - coalesce(
                (SELECT u.used FROM workhorse.limit_use u WHERE u.key = given.key), 0))
            INTO pers, free FROM unnest(keys) given (key)
            LEFT JOIN LATERAL (SELECT * FROM workhorse.task_limit WHERE id = left(given.key, 12) LIMIT 1) l ON true;

            share := ceil(wanted::float8 / cardinality(chosen));
            rooms := '{}';
            full_keys := array_fill(NULL::text, ARRAY[cardinality(chosen)]);
            only_ids := array_fill(NULL::bigint, ARRAY[cardinality(chosen)]);
            FOR n IN 1 .. cardinality(chosen) LOOP
                room := share;
                FOREACH one_key IN ARRAY string_to_array(chosen[n], ' ') LOOP
                    k := array_position(keys, one_key);
                    room := greatest(0, least(room, free[k]));
                    IF one_key ^@ 'o' AND free[k] IS NOT NULL AND room > 0 THEN
                        first_call := workhorse.first_in_order(one_key);
                        IF first_call.its_keys = chosen[n] AND first_call.source = source AND first_call.level = level THEN
                            only_ids[n] := first_call.first_id;
                        ELSE
                            room := 0;
                            full_keys[n] := one_key;
                        END IF;
                    END IF;
                END LOOP;
                rooms := rooms || room;
            END LOOP;
            -- A range, not `priority = level`, so that the primary key cannot give this order.
            SELECT array_agg(b.place), array_agg(locked.id), array_agg(locked.size) INTO places, picked, sizes
            FROM unnest(chosen, first_ids, only_ids, rooms) WITH ORDINALITY b (its_keys, first_id, only_id, its_room, place), LATERAL (
                SELECT id, octet_length(body) AS size FROM workhorse.message
                WHERE due_at = 'infinity' AND blocked_on = 'limit' AND blocked_value = ARRAY[b.its_keys] AND queue = source
                  AND (priority, id) >= (level, coalesce(b.only_id, b.first_id))
                  AND (priority, id) <= (level, coalesce(b.only_id, 9223372036854775807)) AND id <> ALL (all_picked)
                ORDER BY priority, id LIMIT b.its_room FOR UPDATE SKIP LOCKED) locked;

            -- One backlog after the other, since they can have a key in common.
            used := array_fill(0, ARRAY[cardinality(keys)]);
            wanted_before := wanted;
            next_one := 1;
            FOR n IN 1 .. cardinality(chosen) LOOP
                room := wanted;
                FOREACH one_key IN ARRAY string_to_array(chosen[n], ' ') LOOP
                    room := greatest(0, least(room, free[array_position(keys, one_key)]));
                END LOOP;
                taken := 0;
                WHILE places[next_one] = n LOOP
                    IF taken < room AND max_bytes > 0 THEN
                        taken := taken + 1;
                        all_picked := all_picked || picked[next_one];
                        max_bytes := max_bytes - sizes[next_one];
                    END IF;
                    next_one := next_one + 1;
                END LOOP;
                FOREACH one_key IN ARRAY string_to_array(chosen[n], ' ') LOOP
                    k := array_position(keys, one_key);
                    IF taken > 0 AND free[k] IS NOT NULL THEN
                        slot_ids := slot_ids || all_picked[cardinality(all_picked) - taken + 1:];
                        slot_key_list := slot_key_list || array_fill(one_key, ARRAY[taken]);
                        slot_pers := slot_pers || array_fill(pers[k], ARRAY[taken]);
                        free[k] := free[k] - taken;
                        used[k] := used[k] + taken;
                    END IF;
                    IF free[k] <= 0 AND full_keys[n] IS NULL THEN
                        full_keys[n] := one_key;
                    END IF;
                END LOOP;
                IF taken > 0 THEN
                    wanted := wanted - taken;
                    turns[n] := clock_timestamp();
                END IF;
                IF taken = share THEN
                    -- It may have more, which goes before any lower priority.
                    visited := array_remove(visited, chosen[n]);
                END IF;
            END LOOP;

            WITH counted AS (
                INSERT INTO workhorse.limit_use AS u SELECT * FROM unnest(keys, used) given (key, slots) WHERE slots > 0
                ON CONFLICT (key) DO UPDATE SET used = u.used + excluded.used
            )
            INSERT INTO workhorse.limit_backlog (first_id, turn_at, priority, queue, limit_keys, waits_on)
            SELECT head.id, b.turn_at, level, source, b.its_keys, b.full_key
            FROM unnest(chosen, first_ids, turns, full_keys) b (its_keys, first_id, turn_at, full_key), LATERAL (
                SELECT id FROM workhorse.message
                WHERE due_at = 'infinity' AND blocked_on = 'limit' AND blocked_value = ARRAY[b.its_keys] AND queue = source
                  AND priority <= level AND (priority, id) >= (level, b.first_id) AND id <> ALL (all_picked)
                ORDER BY priority, id LIMIT 1) head;
            FOREACH k IN ARRAY array_positions(were_woken, true) LOOP
                FOREACH one_key IN ARRAY string_to_array(chosen[k], ' ') LOOP
                    IF free[array_position(keys, one_key)] > 0 THEN
                        woken := woken || workhorse.wake_backlogs(one_key);
                    END IF;
                END LOOP;
            END LOOP;
            EXIT claiming WHEN wanted = 0 OR max_bytes <= 0;
            -- As many backlogs as it should take to fill the claim, since other workers cannot have their keys meanwhile.
            batch := CASE WHEN wanted = wanted_before THEN 2 * cardinality(chosen)
                          ELSE ceil(wanted::float8 * cardinality(chosen) / (wanted_before - wanted)) END;
        END LOOP;
    END LOOP;
    IF all_picked <> '{}' THEN
        INSERT INTO workhorse.limit_slot (message_id, per, key) SELECT * FROM unnest(slot_ids, slot_pers, slot_key_list);
        -- If a crash forgot this claim, its slots would be given out again while its task still runs.
        SET LOCAL synchronous_commit TO DEFAULT;
    END IF;
    IF levels <> '{}' THEN
        PERFORM FROM workhorse.limit_backlog WHERE queue = source AND waits_on IS NULL
        ORDER BY priority DESC, turn_at DESC LIMIT 1;
        claim_again := FOUND;
        IF NOT claim_again THEN
            woken := array_remove(woken, source);
        END IF;
    END IF;
    IF wake AND woken <> '{}' THEN
        PERFORM pg_notify(workhorse.channel(name), 'limited') FROM unnest(woken) name;
    END IF;
END $$;
