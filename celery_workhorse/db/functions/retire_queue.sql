-- Removes a temporary queue. Tasks that were addressed to it stay, for its next consumer.
CREATE FUNCTION workhorse.retire_queue(target text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    broadcast boolean := EXISTS (
        SELECT FROM workhorse.binding b JOIN workhorse.exchange e ON e.name = b.exchange
        WHERE b.queue = target AND e.type = 'fanout');
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM workhorse.queue WHERE name = target AND NOT EXISTS (
        SELECT FROM workhorse.consumer WHERE target = ANY (queues));
    IF FOUND THEN
        DELETE FROM workhorse.message
        WHERE (queue = target AND consumer IS NULL AND due_at IS NULL OR queue = target AND due_at IS NOT NULL)
          AND (task IS NULL OR broadcast);
    END IF;
END $$;
