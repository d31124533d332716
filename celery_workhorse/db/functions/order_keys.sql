-- Those of a message's keys that belong to an Ordered limit. Its id begins with "o", and all else is hexadecimal,
-- so they are sorted last.
CREATE FUNCTION workhorse.order_keys(limit_keys text)
RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF strpos(limit_keys, 'o') > 0 THEN
        RETURN string_to_array(substring(limit_keys FROM strpos(limit_keys, 'o')), ' ');
    END IF;
    RETURN '{}';
END $$;
