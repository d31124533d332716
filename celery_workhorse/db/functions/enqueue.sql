-- For producers in any language. Returns the task's id, or that of the task which holds `unique_key`.
-- It runs with its owner's rights, so that a producer needs none on the tables: it can neither go round
-- these checks nor read others' payloads.
CREATE OR REPLACE FUNCTION workhorse.enqueue(task text, payload jsonb, version text DEFAULT NULL::text,
    queue text DEFAULT 'celery'::text, due_at timestamptz DEFAULT NULL::timestamptz,
    priority integer DEFAULT 0, task_id text DEFAULT NULL::text, unique_key text DEFAULT NULL::text,
    tags jsonb DEFAULT NULL::jsonb)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    policy workhorse.contract_policy;
    document json;
    place integer;
    selected text;
    names jsonb;
    contract jsonb := '{}';
    body text := payload::text;
    -- What any message may hold, less room for its envelope.
    max_bytes bigint := 63 * 1024 * 1024;
    problem text;
    keys text[];
    holder text;
    tag_list text[];
    tag_header jsonb;
BEGIN
    problem := CASE
        WHEN coalesce(task, '') = '' THEN 'The task needs a name.'
        WHEN jsonb_typeof(payload) IS DISTINCT FROM 'object'
            THEN format('The payload of %s must be a JSON object: the arguments by name.', task)
        -- The limit of Python producers. A few hundred levels end the worker that hands the task to its pool.
        WHEN payload @? 'strict $.**{128} ? (@.type() == "array" || @.type() == "object")'
            THEN format('The payload of %s is nested more than 128 levels deep.', task)
        -- They are indexed, the task's name only once it is a dead letter, which is too late to refuse it.
        WHEN greatest(octet_length(task), octet_length(queue), octet_length(task_id)) > 1000
            THEN 'The names of the task and the queue, and the task id, may have 1000 bytes each.'
        WHEN coalesce(queue, '') = '' THEN 'The queue needs a name.'
        WHEN (priority BETWEEN 0 AND 255) IS NOT TRUE THEN 'The priority must be from 0 to 255.'
        WHEN due_at >= '9999-01-01Z' THEN 'due_at must be before the year 9999.'
        WHEN task_id = '' THEN 'The task id must not be empty. Pass null to have one made.'
        WHEN unique_key = '' THEN 'The unique key must not be empty. Pass null for a task that is not unique.'
        WHEN jsonb_typeof(tags) <> 'object' THEN 'The tags must be a JSON object, as in {"order_id": 4711}.'
    END;
    IF problem IS NULL AND tags <> '{}' THEN
        -- As contracts/tags.py has it.
        SELECT array_agg(key || '=' || (value #>> '{}')), jsonb_object_agg(key, value #>> '{}'), CASE
            WHEN count(*) > 8 THEN 'A call may have 8 tags.'
            WHEN bool_or(octet_length(convert_to(key, 'UTF8')) NOT BETWEEN 1 AND 200 OR key ~ '[=[:cntrl:]]')
                THEN 'A tag''s name is printable text of 1 to 200 bytes, without =.'
            WHEN bool_or(jsonb_typeof(value) NOT IN ('string', 'number')
                         OR octet_length(convert_to(value #>> '{}', 'UTF8')) NOT BETWEEN 1 AND 200)
                THEN 'A tag''s value is a string or a number, of 1 to 200 bytes.' END
        INTO tag_list, tag_header, problem FROM jsonb_each(tags);
    END IF;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;

    SELECT * INTO policy FROM workhorse.contract_policy p WHERE p.task = enqueue.task;
    IF FOUND THEN
        place := array_position(policy.versions, version);
        selected := coalesce(policy.pinned, policy.deployed);
        -- An older version passes, as from a Python producer: a deploy must not break this caller.
        IF (place <= array_position(policy.versions, selected)) IS NOT TRUE THEN
            RAISE check_violation USING MESSAGE = format('%s Write version %s, which is %s.', CASE
                WHEN version IS NULL THEN format('%s has a contract, so a call must say its version.', task)
                WHEN place IS NULL THEN format('%s has no stored version %s.', task, version)
                ELSE format('Version %s of %s is newer than the selected one.', version, task) END,
                selected, CASE WHEN policy.pinned IS NULL THEN 'deployed' ELSE 'pinned' END);
        END IF;
        IF tags IS NOT NULL THEN
            SELECT min(name) INTO problem FROM jsonb_object_keys(tags) name
            WHERE policy.sensitive::jsonb -> 'payload' ?| ARRAY[name, '/' || name];
            IF problem IS NOT NULL THEN
                RAISE invalid_parameter_value USING MESSAGE = format(
                    'The contract of %s marks %s as sensitive, and a tag is stored in plain text.', task, problem);
            END IF;
        END IF;
        -- A schema's pattern may hold the one escape that PostgreSQL cannot read.
        SELECT replace(v.document::text, E'\\u0000', E'\\u0001') INTO document
        FROM workhorse.contract_version v WHERE v.task = enqueue.task AND v.version = enqueue.version;
        max_bytes := least(max_bytes, coalesce((document ->> 'max_payload_bytes')::bigint, 1024 * 1024));
        SELECT jsonb_agg(CASE WHEN name ~ '^[0-9]+$' THEN name::jsonb ELSE to_jsonb(name) END ORDER BY n)
        INTO names FROM unnest(policy.versions[:place]) WITH ORDINALITY listed (name, n);
        contract := jsonb_build_object(
            'contract_version', names -> -1,
            'contract_label', json_build_object(
                'task', task, 'version', names -> -1, 'earlier', names - -1,
                'parameters', document -> 'parameters', 'sensitive', policy.sensitive)::text);
    ELSIF version IS NOT NULL THEN
        RAISE check_violation USING MESSAGE = format(
            'No contract is stored for %s. Check the name, or run `celery -A APP workhorse contracts sync`.', task);
    END IF;
    IF octet_length(body) > max_bytes THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'The payload of %s has %s bytes, and the limit is %s. Pass a reference to the data.',
            task, octet_length(body), max_bytes);
    END IF;

    task_id := coalesce(task_id, gen_random_uuid()::text);
    IF unique_key IS NOT NULL THEN
        -- As task/flow_keys.py has it, so that a key means the same in SQL and in Python.
        keys := ARRAY[left(encode(sha256(
            convert_to(task, 'UTF8') || decode('00', 'hex') || convert_to(unique_key, 'UTF8')), 'hex'), 32)];
        holder := workhorse.take_keys(keys, task_id, NULL, NULL, false, NULL, true);
        IF holder IS NOT NULL THEN
            RETURN holder;
        END IF;
    END IF;
    IF due_at <= clock_timestamp() THEN
        due_at := NULL;
    END IF;
    PERFORM workhorse.publish(
        '', queue, priority::smallint, due_at, task, task_id, version,
        jsonb_build_object(
            'content_type', 'application/json', 'content_encoding', 'utf-8',
            'exchange', '', 'routing_key', queue,
            'properties', jsonb_build_object(
                'correlation_id', task_id, 'reply_to', '', 'delivery_mode', 2, 'priority', priority),
            -- Without the two reprs, Celery would log the values.
            'headers', contract || jsonb_strip_nulls(jsonb_build_object('workhorse_tags', tag_header)) || jsonb_build_object(
                'lang', 'py', 'task', task, 'id', task_id, 'root_id', task_id, 'retries', 0,
                'eta', to_char(due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"'),
                'origin', 'sql@' || session_user, 'argsrepr', '()', 'kwargsrepr', '{...}')
        )::text,
        convert_to('[[], ' || body || ', {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]', 'UTF8'),
        NULL, tag_list, NULL, 'always', keys);
    RETURN task_id;
END $$;
