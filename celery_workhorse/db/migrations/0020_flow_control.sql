-- Limits and unique keys in the functions that publish and end messages, and in the message table.

-- publish_v2, for a message that may have limits or hold unique keys.
CREATE FUNCTION workhorse.publish_v3(
    exchange text, routing_key text, priority smallint, due_at timestamptz,
    task text, task_id text, contract_version text, envelope text, body bytea,
    limit_keys text, selection bigint, wake text, unique_keys text[]
) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    queues text[] := ARRAY[routing_key];
    target text;
    hint text := 'ready';
    reason text;
    message_id bigint;
BEGIN
    IF exchange <> '' AND (limit_keys IS NOT NULL OR unique_keys IS NOT NULL) THEN
        queues := workhorse.route(exchange, routing_key);
    END IF;
    IF limit_keys IS NULL AND unique_keys IS NULL OR queues = '{}' THEN
        RETURN workhorse.publish_v2(
            exchange, routing_key, priority, due_at, task, task_id, contract_version, envelope, body, selection, wake);
    END IF;
    IF selection IS NOT NULL THEN
        IF selection <> coalesce((SELECT p.revision FROM workhorse.contract_policy p WHERE p.task = publish_v3.task), 0) THEN
            RETURN -1;
        END IF;
    END IF;
    IF due_at > clock_timestamp() THEN
        hint := 'scheduled';
    ELSIF limit_keys IS NULL THEN
        due_at := NULL;
    ELSE
        due_at := 'infinity';
        reason := 'limit ' || limit_keys;
        hint := 'limited';
    END IF;
    FOREACH target IN ARRAY queues LOOP
        INSERT INTO workhorse.message
            (queue, priority, due_at, blocked_on, task, task_id, contract_version, envelope, body, limit_keys, unique_keys)
        VALUES (target, priority, due_at, reason, task, task_id, contract_version, envelope, body, limit_keys, unique_keys)
        RETURNING id INTO message_id;
        IF reason IS NOT NULL THEN
            INSERT INTO workhorse.limit_backlog (first_id, priority, queue, limit_keys)
            VALUES (message_id, priority, target, limit_keys);
        END IF;
        IF wake = 'coalesced' THEN
            IF pg_try_advisory_xact_lock(hashtextextended('workhorse.' || hint || target, 0)) THEN
                PERFORM pg_notify(workhorse.channel(target), hint || ' coalesced');
            END IF;
        ELSIF wake = 'always' THEN
            PERFORM pg_notify(workhorse.channel(target), hint);
        END IF;
    END LOOP;
    RETURN cardinality(queues);
END $$;

-- Publishes a task unless another one holds one of its keys. Then it returns the id of that `holder`.
-- With `delay` the task is debounced, and is due after so many seconds.
CREATE FUNCTION workhorse.publish_unique_v3(
    exchange text, routing_key text, priority smallint, due_at timestamptz,
    task text, task_id text, contract_version text, envelope text, body bytea,
    limit_keys text, selection bigint, wake text, keys text[], seconds float8, expires timestamptz, delay float8,
    brief boolean, OUT copies integer, OUT holder text)
LANGUAGE plpgsql AS $$
BEGIN
    IF brief THEN
        -- As an expression, which PL/pgSQL evaluates without a statement's cost.
        holder := set_config('lock_timeout', '200ms', true);
    END IF;
    holder := workhorse.take_keys_v3(keys, task_id, seconds, expires, delay IS NOT NULL);
    IF holder IS NULL THEN
        copies := workhorse.publish_v3(
            exchange, routing_key, priority, greatest(due_at, clock_timestamp() + delay * interval '1 s'),
            task, task_id, contract_version, envelope, body, limit_keys, selection, wake, keys);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION workhorse.apply_writes_v2(writes jsonb, data bytea, wake text) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF writes ? 'parts' THEN
        PERFORM workhorse.return_chord_part_v2(
            group_id, task_id, place, state, workhorse.slice(data, value), seconds, NULL)
        FROM jsonb_to_recordset(writes -> 'parts')
            part (group_id text, task_id text, place integer, state text, value jsonb, seconds float8)
        WHERE (writes -> 'chord_ends' ? group_id) IS NOT TRUE;
        PERFORM workhorse.end_chord_v2(key, value ->> 'state', (value -> 'seconds')::float8)
        FROM jsonb_each(writes -> 'chord_ends');
    END IF;
    IF writes ? 'chords' THEN
        PERFORM workhorse.begin_chord_v2(
            group_id, seconds, workhorse.slice(data, header), workhorse.slice(data, body), true)
        FROM jsonb_to_recordset(writes -> 'chords') chord (group_id text, seconds float8, header jsonb, body jsonb);
    END IF;
    IF writes ? 'chord_sizes' THEN
        PERFORM workhorse.resize_chord_v2(group_id, seconds, size, NULL)
        FROM jsonb_to_recordset(writes -> 'chord_sizes') given (group_id text, seconds float8, size integer);
    END IF;
    IF writes ? 'messages' THEN
        PERFORM workhorse.publish_v3(
            exchange, routing_key, priority, due_at, task, task_id, contract_version,
            convert_from(workhorse.slice(data, envelope), 'UTF8'), workhorse.slice(data, body), limit_keys, NULL, wake, NULL)
        FROM jsonb_to_recordset(writes -> 'messages') message (
            exchange text, routing_key text, priority smallint, due_at timestamptz,
            task text, task_id text, contract_version text, envelope jsonb, body jsonb, limit_keys text);
    END IF;
    IF writes ? 'blocked' THEN
        INSERT INTO workhorse.message (queue, due_at, blocked_on, task, task_id, contract_version, envelope, body)
        SELECT routing_key, 'infinity', 'chord_too_large', task, task_id, contract_version,
            convert_from(workhorse.slice(data, envelope), 'UTF8'), workhorse.slice(data, body)
        FROM jsonb_to_recordset(writes -> 'blocked')
            message (routing_key text, task text, task_id text, contract_version text, envelope jsonb, body jsonb);
        PERFORM pg_notify(workhorse.channel(writes #>> '{blocked,0,routing_key}'), 'scheduled') WHERE wake IS NOT NULL;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION workhorse.finish_v2(
    holder uuid, worker_name text, ids bigint[], endings jsonb, data bytea, durable boolean, wake text
) RETURNS TABLE (message_id bigint, verdict text, chord text)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    held bigint[];
    ending record;
    succeeded_keys text[] COLLATE "C";
    succeeded_ids text[];
BEGIN
    IF NOT durable THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    -- Never waits: a task's open transaction can hold its row, and this may be the worker's event loop.
    -- The expression keeps the planner off message_claimed, which is full of dead entries.
    held := ARRAY(
        SELECT id FROM workhorse.message WHERE id = ANY (ids) AND (consumer = holder) IS TRUE FOR UPDATE SKIP LOCKED);
    IF cardinality(held) < cardinality(ids) THEN
        RETURN QUERY
        SELECT given, CASE WHEN (SELECT consumer FROM workhorse.message WHERE id = given) = holder
                           THEN 'busy' ELSE 'lost' END, NULL
        FROM unnest(ids) given WHERE given <> ALL (held);
    END IF;

    -- The usual ending, a success with at most a result, has no `more`.
    IF endings @? '$[*].more' THEN
        FOR ending IN
            SELECT * FROM jsonb_to_recordset(endings) e (id bigint, at integer, outcome text, more jsonb)
            WHERE more IS NOT NULL AND id = ANY (held)
        LOOP
            message_id := ending.id;
            IF NOT ending.more ? 'recorded' AND EXISTS (
                SELECT FROM workhorse.finish_record WHERE message_id = ending.id
            ) THEN
                -- Its finish_on has committed, so it has succeeded. Another delivery completes it.
                PERFORM workhorse.release_v2(holder, ARRAY[ending.id], false, false, false, wake IS NOT NULL);
                RETURN QUERY SELECT ending.id, 'lost', NULL;
            ELSE
                RETURN QUERY
                SELECT ending.id, c.* FROM workhorse.check_chords_v2(ending.more) c WHERE ending.more ? 'parts';
            END IF;
            IF FOUND THEN
                held := array_remove(held, ending.id);
                CONTINUE;
            END IF;
            PERFORM workhorse.apply_writes_v2(ending.more, substring(data FROM ending.at + 1), wake);
            IF ending.more ? 'recorded' THEN
                DELETE FROM workhorse.finish_record WHERE message_id = ending.id;
            END IF;
            IF ending.more ? 'dead_letter' THEN
                INSERT INTO workhorse.dead_letter
                    (enqueued_at, priority, queue, task, task_id, contract_version, envelope, body,
                     reason, error, traceback)
                SELECT enqueued_at, priority, queue, task, task_id, contract_version, envelope, body,
                    ending.more #>> '{dead_letter,0}', ending.more #>> '{dead_letter,1}', ending.more #>> '{dead_letter,2}'
                FROM workhorse.message WHERE id = ending.id;
            END IF;
            IF ending.outcome = 'revoked' THEN
                -- The revoke has done its work, unless the task was routed to other queues too.
                DELETE FROM workhorse.revocation r
                WHERE task_id = (SELECT task_id FROM workhorse.message WHERE id = ending.id)
                  AND NOT EXISTS (SELECT FROM workhorse.message WHERE task_id = r.task_id AND id <> ending.id);
            END IF;
        END LOOP;
    END IF;

    WITH ended AS (
        DELETE FROM workhorse.message m
        USING jsonb_to_recordset(endings) e (
            id bigint, at integer, ago float8, outcome text, run float8, attempt integer, parent text, root text,
            error text, history boolean, arguments jsonb)
        -- On m, or a plan that was made for an empty table reads all of it for each statement.
        WHERE m.id = e.id AND m.id = ANY (held)
        RETURNING m.task, m.task_id, m.contract_version, m.queue, m.enqueued_at, m.started_by, m.unique_keys, e.*,
            statement_timestamp() - e.ago * interval '1 s' AS finished_at,
            coalesce(statement_timestamp() - (e.ago + e.run) * interval '1 s',
                     CASE WHEN e.outcome = 'worker_lost' THEN m.started_at END) AS started_at
    ), recorded AS (
        INSERT INTO workhorse.attempt
            (enqueued_at, started_at, finished_at, attempt, task, task_id, contract_version, queue, worker,
             parent_id, root_id, outcome, error_type, arguments)
        SELECT enqueued_at, started_at, finished_at, attempt, task, task_id, contract_version, queue,
            coalesce(started_by, worker_name), parent, root, outcome, error,
            substring(data FROM at + (arguments -> 0)::integer + 1 FOR (arguments -> 1)::integer)
        FROM ended WHERE history AND task IS NOT NULL
    ), counted AS (
        INSERT INTO workhorse.uncounted_attempt
        SELECT finished_at, run, CASE WHEN started_at IS NOT NULL THEN greatest(0, date_part('epoch', started_at - enqueued_at)) END,
            task, coalesce(contract_version, ''), queue, outcome, coalesce(started_by, worker_name), error
        FROM ended WHERE task IS NOT NULL
    )
    SELECT array_agg(key), array_agg(task_id) INTO succeeded_keys, succeeded_ids
    FROM (SELECT unnest(unique_keys) AS key, task_id FROM ended WHERE unique_keys IS NOT NULL AND outcome = 'succeeded') held;
    IF succeeded_keys IS NOT NULL THEN
        -- Not a key whose time is over: an open transaction may have taken that, and this would wait for it.
        UPDATE workhorse.unique_key SET succeeded = true
        WHERE key = ANY (succeeded_keys) AND task_id = ANY (succeeded_ids) AND keep_until > clock_timestamp();
    END IF;

    -- Last, and by id as waiters lock them, so that these locks are short and cannot cross.
    IF durable THEN
        PERFORM workhorse.store_result(
            r.task_id, r.state, r.task, r.attempt, r.seconds, r.content_type,
            substring(data FROM e.at + (r.meta -> 0)::integer + 1 FOR (r.meta -> 1)::integer))
        FROM jsonb_to_recordset(endings) e (id bigint, at integer, results jsonb),
            jsonb_to_recordset(e.results)
                r (task_id text, state text, task text, attempt integer, seconds float8, content_type text, meta jsonb)
        WHERE e.id = ANY (held) ORDER BY r.task_id;
    END IF;
END $$;

-- enqueue gets one more argument. Two functions of one name would make every call and GRANT ambiguous.
ALTER FUNCTION workhorse.enqueue RENAME TO former_enqueue;

-- For producers in any language. Returns the task's id, or that of the task which holds `unique_key`.
-- It runs with its owner's rights, so that a producer needs none on the tables: it can neither go round
-- these checks nor read others' payloads.
CREATE FUNCTION workhorse.enqueue(
    task text, payload jsonb, version text DEFAULT NULL, queue text DEFAULT 'celery',
    due_at timestamptz DEFAULT NULL, priority integer DEFAULT 0, task_id text DEFAULT NULL,
    unique_key text DEFAULT NULL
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
    keys text[];
    holder text;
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
    IF unique_key IS NOT NULL THEN
        -- As task/flow_keys.py has it, so that a key means the same in SQL and in Python.
        keys := ARRAY[left(encode(sha256(
            convert_to(task, 'UTF8') || decode('00', 'hex') || convert_to(unique_key, 'UTF8')), 'hex'), 32)];
        holder := workhorse.take_keys_v3(keys, task_id, NULL, NULL, false);
        IF holder IS NOT NULL THEN
            RETURN holder;
        END IF;
    END IF;
    IF due_at <= clock_timestamp() THEN
        due_at := NULL;
    END IF;
    PERFORM workhorse.publish_v3(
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
        NULL, NULL, 'always', keys);
    RETURN task_id;
END $$;
REVOKE EXECUTE ON FUNCTION workhorse.enqueue FROM PUBLIC;

-- Whoever may enqueue, or use the queue, may do the same with what is new.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role, is_grantable
        FROM pg_proc p, aclexplode(p.proacl) WHERE p.oid = 'workhorse.former_enqueue'::regproc
    LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION workhorse.enqueue TO %s %s',
            given.role, CASE WHEN given.is_grantable THEN 'WITH GRANT OPTION' END);
    END LOOP;
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.message'::regclass
    LOOP
        EXECUTE format('GRANT %s ON workhorse.declared_limit, workhorse.task_limit, workhorse.limit_slot, '
            'workhorse.limit_use, workhorse.limit_backlog, workhorse.unique_key TO %s', given.privilege_type, given.role);
    END LOOP;
    BEGIN
        DROP FUNCTION workhorse.former_enqueue;
    EXCEPTION WHEN dependent_objects_still_exist THEN
        -- A view or a function of the user's is bound to it, and goes on working through it.
        CREATE OR REPLACE FUNCTION workhorse.former_enqueue(
            task text, payload jsonb, version text DEFAULT NULL, queue text DEFAULT 'celery',
            due_at timestamptz DEFAULT NULL, priority integer DEFAULT 0, task_id text DEFAULT NULL
        ) RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
        RETURN workhorse.enqueue(task, payload, version, queue, due_at, priority, task_id);
    END;
END $$;

-- A statement that waits for a lock makes all later ones wait behind it. So give up quickly, and try again.
DO $$
BEGIN
    LOOP
        BEGIN
            -- This lock stops only vacuum, which gives way after a second.
            SET LOCAL lock_timeout = '5s';
            LOCK workhorse.message IN SHARE UPDATE EXCLUSIVE MODE;
            SET LOCAL lock_timeout = '150ms';
            -- Locking a view locks the tables under it too, so it is only redefined.
            ALTER VIEW workhorse.tasks_view ALTER state DROP DEFAULT;
            LOCK workhorse.message IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
END $$;

ALTER TABLE workhorse.message
    -- The keys of its limits, sorted, with spaces between them.
    ADD limit_keys text,
    ADD unique_keys text[];

-- Triggers, so that no route can miss them: finish, a lost lease, a purge, a worker of an earlier release.
CREATE TRIGGER message_limits_update AFTER UPDATE OF consumer, due_at ON workhorse.message FOR EACH ROW
WHEN (NEW.limit_keys IS NOT NULL AND NEW.consumer IS NULL AND (OLD.consumer IS NOT NULL OR NEW.due_at IS NULL))
EXECUTE FUNCTION workhorse.enforce_limits();
CREATE TRIGGER message_limits_delete AFTER DELETE ON workhorse.message FOR EACH ROW
WHEN (OLD.limit_keys IS NOT NULL AND OLD.consumer IS NOT NULL) EXECUTE FUNCTION workhorse.enforce_limits();
CREATE TRIGGER message_unique_delete AFTER DELETE ON workhorse.message FOR EACH ROW
WHEN (OLD.unique_keys IS NOT NULL) EXECUTE FUNCTION workhorse.free_unique_keys();

CREATE OR REPLACE VIEW workhorse.tasks_view AS
SELECT m.id AS message_id, m.task_id, m.task, m.contract_version, m.queue,
    CASE WHEN m.consumer IS NOT NULL THEN 'claimed' WHEN m.due_at = 'infinity' THEN 'blocked'
         WHEN m.due_at > now() THEN 'scheduled' ELSE 'ready' END AS state,
    m.priority, m.enqueued_at, nullif(m.due_at, 'infinity') AS due_at, m.claimed_at,
    (SELECT c.hostname FROM workhorse.consumer c WHERE c.id = m.consumer) AS worker,
    m.deferrals,
    EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id AND r.revoked_at >= m.enqueued_at) AS cancelled,
    m.started_at,
    -- Without a limit's keys: the digest of a short value gives the value away.
    CASE WHEN m.due_at = 'infinity' THEN CASE WHEN m.blocked_on ^@ 'limit ' THEN 'limit' ELSE m.blocked_on END END AS blocked_on
FROM workhorse.message m
WHERE m.task IS NOT NULL;
