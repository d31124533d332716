-- Returns `answer`, and makes the transaction's commit wait for the synchronous standby, which only a write does.
-- It is for an answer that the caller acts on for good. A former primary that has not heard of its successor
-- can then not give it, and no failover takes back what it rests on, such as a commit whose wait was cancelled.
CREATE FUNCTION workhorse.confirmed(answer text)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit TO DEFAULT;
    PERFORM FROM workhorse.queue LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    RETURN answer;
END $$;
