CREATE FUNCTION workhorse.listen(queues text[])
RETURNS TABLE(queue text, channel text) LANGUAGE plpgsql AS $$
BEGIN
    UNLISTEN *;
    FOREACH queue IN ARRAY queues LOOP
        channel := workhorse.channel(queue);
        EXECUTE format('LISTEN %I', channel);
        RETURN NEXT;
    END LOOP;
END $$;
