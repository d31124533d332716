-- The reasons for which a message is blocked until a worker comes that has something. db/needs.py has their values.
CREATE FUNCTION workhorse.need_reasons()
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY['needs task', 'needs version', 'needs key', 'needs parameter', 'needs positional parameter',
        'needs release without required parameter', 'needs model for parameter', 'needs contract for task']
$$;
