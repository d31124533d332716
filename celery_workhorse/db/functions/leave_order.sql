-- Gives up a message's places under its Ordered keys, but for those in `kept_keys`. They go to the message that this
-- transaction has sent under the same task id, which is its retry or its redrive, or else to the dead letter `letter`.
CREATE FUNCTION workhorse.leave_order(own_id bigint, own_task_id text, source text, has_started boolean,
    letter bigint, kept_keys text[])
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    next_id bigint := (
        SELECT id FROM workhorse.message WHERE task_id = own_task_id AND (id > own_id AND enqueued_at >= now()) IS TRUE LIMIT 1);
    entry record;
BEGIN
    FOR entry IN
        DELETE FROM workhorse.ordered_call WHERE message_id = own_id AND key <> ALL (kept_keys COLLATE "C")
        RETURNING key, CASE WHEN has_started THEN -abs(place) ELSE place END AS place,
            (SELECT true FROM workhorse.limit_slot s
             WHERE s.message_id = own_id AND s.key = ordered_call.key AND (free_at IS NULL) IS TRUE) AS has_slot
    LOOP
        IF next_id IS NOT NULL THEN
            -- Also under an encryption key that is new. Two calls that were each first of one key would wait for ever.
            UPDATE workhorse.ordered_call SET place = entry.place WHERE message_id = next_id
              AND (SELECT true FROM workhorse.ordered_call WHERE message_id = next_id AND (key = entry.key) IS TRUE);
        ELSIF letter IS NOT NULL THEN
            INSERT INTO workhorse.ordered_call (message_id, place, letter_id, key) VALUES (own_id, entry.place, letter, entry.key);
        END IF;
        IF entry.has_slot IS NULL THEN
            -- The sweep of a slot is what wakes the next call, so this leaves one that is not counted.
            INSERT INTO workhorse.limit_slot (message_id, free_at, key) VALUES (0, now(), entry.key);
            PERFORM pg_notify(workhorse.channel(source), 'limited');
        END IF;
    END LOOP;
END $$;
