-- Begins or ends listening to a queue, and returns its channel.
CREATE FUNCTION workhorse.listen(queue text, is_wanted boolean)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(CASE WHEN is_wanted THEN 'LISTEN %I' ELSE 'UNLISTEN %I' END, workhorse.channel(queue));
    RETURN workhorse.channel(queue);
END $$;
