-- Publishes a task unless another one holds one of its keys. Then it returns the id of that `holder`.
-- With `delay` the task is debounced, and is due after so many seconds.
CREATE FUNCTION workhorse.publish_unique(exchange text, routing_key text, priority smallint,
    due_at timestamptz, task text, task_id text, contract_version text, envelope text, body bytea,
    limit_keys text, tags text[], selection bigint, wake text, keys text[], seconds float8, expires timestamptz,
    delay float8, sender text, in_transaction boolean, brief boolean, OUT copies integer, OUT holder text)
RETURNS record LANGUAGE plpgsql AS $$
BEGIN
    IF brief THEN
        -- As an expression, which PL/pgSQL evaluates without a statement's cost.
        holder := set_config('lock_timeout', '200ms', true);
    END IF;
    holder := workhorse.take_keys(keys, task_id, seconds, expires, delay IS NOT NULL, sender, in_transaction);
    IF holder IS NULL THEN
        copies := workhorse.publish(
            exchange, routing_key, priority, greatest(due_at, clock_timestamp() + delay * interval '1 s'),
            task, task_id, contract_version, envelope, body, limit_keys, tags, selection, wake, keys);
    END IF;
END $$;
