-- A message with limits is never ready. It is blocked, and the claim that takes it takes a slot of each key.
-- Under an Ordered key it has its place from its enqueue on, even while it is scheduled.
CREATE FUNCTION workhorse.wait_for_slots()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF TG_OP = 'UPDATE' THEN
        -- A revoked one needs no slot to be ended.
        IF EXISTS (SELECT FROM workhorse.revocation WHERE task_id = NEW.task_id AND revoked_at >= NEW.enqueued_at) THEN
            NEW.blocked_on := NULL;
            RETURN NEW;
        END IF;
    ELSE
        IF strpos(NEW.limit_keys, 'o') > 0 THEN
            INSERT INTO workhorse.ordered_call (message_id, place, key)
            SELECT NEW.id, NEW.id, unnest(workhorse.order_keys(NEW.limit_keys));
        END IF;
        IF isfinite(NEW.due_at) THEN
            RETURN NEW;
        END IF;
    END IF;
    NEW.due_at := 'infinity';
    NEW.blocked_on := 'limit';
    NEW.blocked_value := ARRAY[NEW.limit_keys];
    INSERT INTO workhorse.limit_backlog (first_id, priority, queue, limit_keys)
    VALUES (NEW.id, NEW.priority, NEW.queue, NEW.limit_keys);
    RETURN NEW;
END $$;
