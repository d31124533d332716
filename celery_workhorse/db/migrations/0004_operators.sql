-- For operators. No view here reads a body, an envelope, a result or an error's text, so a role
-- that may read only the views sees no value that a task was given or returned.

-- None on `message`: each would slow every publish, claim and ack.
CREATE INDEX dead_letter_task ON workhorse.dead_letter (task, contract_version, id);
CREATE INDEX dead_letter_queue ON workhorse.dead_letter (queue, id);

-- A message that has come due is ready, whether or not a worker has been by to notice.
CREATE VIEW workhorse.tasks_view AS
SELECT m.id AS message_id, m.task_id, m.task, m.contract_version, m.queue,
    CASE WHEN m.consumer IS NOT NULL THEN 'claimed' WHEN m.due_at > now() THEN 'scheduled' ELSE 'ready' END AS state,
    m.priority, m.enqueued_at, m.due_at, m.claimed_at,
    (SELECT c.hostname FROM workhorse.consumer c WHERE c.id = m.consumer) AS worker,
    m.deferrals,
    EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id) AS cancelled
FROM workhorse.message m
WHERE m.task IS NOT NULL;

CREATE VIEW workhorse.dead_letters_view AS
SELECT id AS letter_id, task_id, task, contract_version, queue, reason,
    substring(error FROM '^(?:RedactedTaskError\('')?([A-Za-z_][A-Za-z0-9_]*)(?:\(|''\)$)') AS error_type,
    enqueued_at, died_at
FROM workhorse.dead_letter;

CREATE VIEW workhorse.results_view AS
SELECT task_id, task, state, stored_at, expires_at
FROM workhorse.result
WHERE state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE;

CREATE VIEW workhorse.workers_view AS
SELECT hostname, pid, started_at, expires_at,
    -- Without those for remote control and events.
    ARRAY(SELECT q FROM unnest(queues) q WHERE q NOT LIKE '%.pidbox' AND q NOT LIKE 'celeryev.%' ORDER BY q) AS queues,
    tasks,
    (SELECT count(*) FROM workhorse.message m WHERE m.consumer = c.id) AS claimed
FROM workhorse.consumer c
WHERE tasks IS NOT NULL AND expires_at > now();

-- A backlog is counted in its index. Only the message at the head of each priority is read.
CREATE VIEW workhorse.queues_view AS
WITH part (queue, ready, scheduled, claimed, dead, since, shown) AS (
    SELECT name, 0::bigint, 0::bigint, 0::bigint, 0::bigint, NULL::timestamptz, idle_limit IS NULL OR paused
    FROM workhorse.queue
    UNION ALL
    SELECT level.queue, level.n, 0, 0, 0, head.enqueued_at, head.task IS NOT NULL
    FROM (
        SELECT queue, count(*) AS n, min(id) AS id FROM workhorse.message
        WHERE consumer IS NULL AND due_at IS NULL GROUP BY queue, priority
    ) level, LATERAL (SELECT enqueued_at, task FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
    UNION ALL
    SELECT queue, count(*) FILTER (WHERE due_at <= now()), count(*) FILTER (WHERE due_at > now()), 0, 0,
        min(due_at) FILTER (WHERE due_at <= now()), true
    FROM workhorse.message WHERE due_at IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT queue, 0, 0, count(*), 0, NULL, bool_or(task IS NOT NULL)
    FROM workhorse.message WHERE consumer IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT queue, 0, 0, 0, count(*), NULL, true FROM workhorse.dead_letter GROUP BY queue
)
SELECT queue,
    EXISTS (SELECT FROM workhorse.queue q WHERE q.name = part.queue AND q.paused) AS paused,
    sum(ready)::bigint AS ready, sum(scheduled)::bigint AS scheduled, sum(claimed)::bigint AS claimed,
    sum(dead)::bigint AS dead,
    greatest(0, date_part('epoch', now() - min(since))) AS wait_seconds,
    (SELECT count(*) FROM workhorse.consumer c WHERE part.queue = ANY (c.queues) AND c.expires_at > now()) AS consumers
FROM part GROUP BY queue
-- Temporary queues that hold no task serve remote control and events.
HAVING bool_or(shown);

CREATE VIEW workhorse.audit_view AS
SELECT id, at, actor, action, subject, detail FROM workhorse.audit;

CREATE VIEW workhorse.contracts_view AS
SELECT task, v.version, array_position(p.versions, v.version) AS position,
    v.version = coalesce(p.pinned, p.deployed) AS selected,
    v.version = p.deployed AS deployed,
    (v.version = p.pinned) IS TRUE AS pinned,
    v.document, v.created_at
FROM workhorse.contract_version v JOIN workhorse.contract_policy p USING (task);


-- For producers in any language. Returns the task's id. It runs with its owner's rights, so that a
-- producer needs none on the tables: it can neither go round these checks nor read others' payloads.
CREATE FUNCTION workhorse.enqueue(
    task text, payload jsonb, version text DEFAULT NULL, queue text DEFAULT 'celery',
    due_at timestamptz DEFAULT NULL, priority integer DEFAULT 0, task_id text DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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
    END;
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
            'headers', contract || jsonb_build_object(
                'lang', 'py', 'task', task, 'id', task_id, 'root_id', task_id, 'retries', 0,
                'eta', to_char(due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"'),
                'origin', 'sql@' || session_user, 'argsrepr', '()', 'kwargsrepr', '{...}')
        )::text,
        convert_to('[[], ' || body || ', {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]', 'UTF8'),
        NULL, 'always', false);
    RETURN task_id;
END $$;
REVOKE EXECUTE ON FUNCTION workhorse.enqueue FROM PUBLIC;
