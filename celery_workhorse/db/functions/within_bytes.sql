-- The first of these messages, up to and including the one with which their sizes pass `max_bytes`.
CREATE FUNCTION workhorse.within_bytes(ids bigint[], sizes integer[], max_bytes bigint)
RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    taken integer := 0;
BEGIN
    WHILE taken < cardinality(ids) AND max_bytes > 0 LOOP
        taken := taken + 1;
        max_bytes := max_bytes - sizes[taken];
    END LOOP;
    RETURN coalesce(ids[:taken], '{}');
END $$;
