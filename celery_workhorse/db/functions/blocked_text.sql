-- Why a message is blocked, as operators see it. A limit's keys are left out: the digest of a short value gives
-- the value away.
CREATE FUNCTION workhorse.blocked_text(reason text, value text[])
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN reason = ANY (workhorse.need_reasons())
        THEN reason || ' ' || coalesce(value[2] || ' of ', '') || value[1] ELSE reason END COLLATE "default"
$$;
