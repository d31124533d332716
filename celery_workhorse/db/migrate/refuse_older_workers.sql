DO $$
DECLARE
    older text := (
        SELECT string_agg(DISTINCT format('%s (process %s)', hostname, pid), ', ') FROM workhorse.consumer c
        WHERE expires_at > now() AND coalesce(to_jsonb(c) -> 'package_version', '[0, 0]') < to_jsonb('{oldest}'::integer[]));
BEGIN
    IF older IS NOT NULL THEN
        RAISE object_in_use USING MESSAGE = format(
            'This upgrade of the schema cannot stand beside workers older than release %s, and these are alive: %s.',
            array_to_string('{oldest}'::integer[], '.'), older);
    END IF;
END $$;
