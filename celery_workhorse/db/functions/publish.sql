-- Returns the number of queues that got the message, or -1 when the producer's contract selection is stale.
-- A task that no queue takes is kept as a blocked row, until its ending has been written.
-- `wake` is 'always', 'coalesced' or null.
CREATE FUNCTION workhorse.publish(exchange text, routing_key text, priority smallint, due_at timestamptz,
    task_name text, task_id text, contract_version text, envelope text, body bytea, limit_keys text,
    tags text[], selection bigint, wake text, unique_keys text[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    queues text[] := ARRAY[routing_key];
    target text;
    hint text := CASE WHEN limit_keys IS NULL THEN 'ready' ELSE 'limited' END;
BEGIN
    -- Nested, so that a task without a contract runs no query here.
    IF selection IS NOT NULL THEN
        IF selection <> coalesce((SELECT revision FROM workhorse.contract_policy WHERE task = task_name), 0) THEN
            RETURN -1;
        END IF;
    END IF;
    IF exchange <> '' THEN
        queues := workhorse.route(exchange, routing_key);
        -- A broadcast that nobody hears is normal; any other task must not vanish.
        IF queues = '{}' AND task_name IS NOT NULL AND NOT EXISTS (
            SELECT FROM workhorse.exchange e WHERE e.name = exchange AND e.type = 'fanout'
        ) THEN
            INSERT INTO workhorse.message
                (queue, priority, due_at, blocked_on, task, task_id, contract_version, envelope, body, tags)
            VALUES (routing_key, priority, 'infinity', 'unroutable', task_name, task_id, contract_version, envelope, body, tags);
        END IF;
    END IF;
    IF due_at > clock_timestamp() THEN
        hint := 'scheduled';
    ELSE
        due_at := NULL;
    END IF;
    FOREACH target IN ARRAY queues LOOP
        INSERT INTO workhorse.message
            (queue, priority, due_at, task, task_id, contract_version, envelope, body, limit_keys, unique_keys, tags, order_limit)
        VALUES (target, priority, due_at, task_name, task_id, contract_version, envelope, body, limit_keys, unique_keys, tags,
            (SELECT limit_id FROM workhorse.ordered_task WHERE task = task_name));
        -- Transactions that notify commit one at a time. So while one is on its way to announce a
        -- queue, the others stay quiet; a consumer looks again shortly after each coalesced hint.
        IF wake = 'always' THEN
            PERFORM pg_notify(workhorse.channel(target), hint);
        ELSIF wake = 'coalesced' AND pg_try_advisory_xact_lock(hashtextextended('workhorse.' || hint || target, 0)) THEN
            PERFORM pg_notify(workhorse.channel(target), hint || ' coalesced');
        END IF;
    END LOOP;
    RETURN cardinality(queues);
END $$;
