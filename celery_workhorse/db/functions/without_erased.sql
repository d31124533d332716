-- An ending for `finish`, without what it would keep of a task that is being erased for `tag`.
-- Its chord still counts it, as a member that has no value. Its results stay, for those who wait.
CREATE FUNCTION workhorse.without_erased(ending jsonb, tag text)
RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT ending - 'history' || jsonb_build_object('more', jsonb_strip_nulls(
        coalesce(ending -> 'more', '{}') - 'dead_letter' - 'blocked' || jsonb_build_object(
            'messages', (
                SELECT jsonb_agg(message) FROM jsonb_array_elements(ending #> '{more,messages}') message
                WHERE (tag = ANY ((message ->> 'tags')::text[])) IS NOT TRUE),
            'parts', (
                SELECT jsonb_agg(CASE WHEN part -> 'tags' ? tag THEN part - 'tags' || jsonb_build_object(
                    'task_id', 'erased-' || hashtextextended(part ->> 'task_id', 0), 'state', 'REVOKED',
                    'value', '[0, 0]'::jsonb) ELSE part END)
                FROM jsonb_array_elements(ending #> '{more,parts}') part))))
$$;
