-- Whether a live worker of the queue meets a need.
CREATE FUNCTION workhorse.is_need_met(reason text, value text[], source text)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM workhorse.consumer
        WHERE source = ANY (queues) AND expires_at > now() AND workhorse.meets_need(needs_met, reason, value))
$$;
