-- A message that gets other keys takes its place under them by the time of its enqueue. If it keeps a key,
-- it keeps that place, since a call has one place under all of its keys.
CREATE FUNCTION workhorse.change_order_keys()
RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM workhorse.leave_order(NEW.id, NULL, NEW.queue, false, NULL, workhorse.order_keys(NEW.limit_keys));
    INSERT INTO workhorse.ordered_call (message_id, place, key)
    SELECT NEW.id, coalesce((SELECT place FROM workhorse.ordered_call WHERE message_id = NEW.id LIMIT 1), NEW.id), key
    FROM unnest(workhorse.order_keys(NEW.limit_keys)) key
    WHERE key <> ALL (workhorse.order_keys(OLD.limit_keys));
    RETURN NULL;
END $$;
