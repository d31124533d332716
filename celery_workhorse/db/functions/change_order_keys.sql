-- A message that gets other keys takes its place under them by the time of its enqueue.
CREATE FUNCTION workhorse.change_order_keys()
RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM workhorse.leave_order(NEW.id, NULL, NEW.queue, false, NULL, workhorse.order_keys(NEW.limit_keys));
    INSERT INTO workhorse.ordered_call (message_id, place, key)
    SELECT NEW.id, NEW.id, key FROM unnest(workhorse.order_keys(NEW.limit_keys)) key
    WHERE key <> ALL (workhorse.order_keys(OLD.limit_keys));
    RETURN NULL;
END $$;
