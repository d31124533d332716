CREATE FUNCTION workhorse.route(exchange_name text, key text)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT b.queue
        FROM workhorse.binding b LEFT JOIN workhorse.exchange e ON e.name = b.exchange
        WHERE b.exchange = exchange_name AND CASE e.type
            WHEN 'fanout' THEN true
            WHEN 'topic' THEN '.' || key ~ b.pattern
            ELSE b.routing_key = key END);
END $$;
