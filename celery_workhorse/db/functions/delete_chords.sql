CREATE FUNCTION workhorse.delete_chords(ids text[])
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM workhorse.chord WHERE group_id = ANY (ids);
    DELETE FROM workhorse.chord_part WHERE group_id = ANY (ids);
    DELETE FROM workhorse.chord_failure WHERE group_id = ANY (ids);
END $$;
