-- A queue's notification channel. Hashed, because a channel's name holds only 63 bytes.
CREATE FUNCTION workhorse.channel(queue text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'workhorse_' || hashtextextended('workhorse.' || queue, 0)::text
$$;
