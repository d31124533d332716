-- Whether a publish that began `seconds` ago, and whose reply was lost, has taken effect.
CREATE FUNCTION workhorse.was_published(sent_id text, sent_envelope text, seconds float8)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- That publish holds this lock until its commit is visible, also while it waits for a standby.
    PERFORM pg_advisory_xact_lock(hashtextextended(sent_id, 1));
    PERFORM FROM workhorse.message WHERE task_id = sent_id AND envelope = sent_envelope
    UNION ALL
    SELECT FROM workhorse.attempt
    WHERE task_id = sent_id AND finished_at > statement_timestamp() - seconds * interval '1 s'
    UNION ALL
    SELECT FROM workhorse.ended_task
    WHERE task_id_hash = hashtextextended(sent_id, 0) AND finished_at > statement_timestamp() - seconds * interval '1 s';
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM workhorse.confirmed('published');
    RETURN true;
END $$;
