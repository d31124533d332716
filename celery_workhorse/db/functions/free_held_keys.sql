-- A dead letter that is redriven or discarded no longer holds its Ordered keys.
CREATE FUNCTION workhorse.free_held_keys()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM workhorse.leave_order(message_id, OLD.task_id, OLD.queue, false, NULL, '{}')
    FROM (SELECT message_id FROM workhorse.ordered_call WHERE letter_id = OLD.id LIMIT 1) held;
    RETURN NULL;
END $$;
