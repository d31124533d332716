-- The one way out of the message table. Ends each message that `holder` still has, with all that its
-- ending writes. Returns a row only for those that it did not end: 'lost' (the claim is gone), 'busy'
-- (its row is locked; try again), 'cancelled' (it must not send what follows it), or a verdict of check_chords.
-- The message of an interrupted task stays, and is handed back.
CREATE FUNCTION workhorse.finish(holder uuid, worker_name text, endings jsonb,
    data bytea, durable boolean, wake text)
RETURNS TABLE(message_id bigint, verdict text, chord text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    ids bigint[] := ARRAY(SELECT (e -> 'id')::bigint FROM jsonb_array_elements(endings) e);
    held bigint[];
    kept bigint[] := '{}';
    erased bigint[];
    handed_back bigint[];
    traces jsonb;
    ending record;
    succeeded_keys text[] COLLATE "C";
    succeeded_ids text[];
BEGIN
    IF NOT durable THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    -- Never waits: a task's open transaction can hold its row, and this may be the worker's event loop.
    -- The expression keeps the planner off message_claimed, which is full of dead entries.
    SELECT coalesce(array_agg(id), '{}'), array_agg(id) FILTER (WHERE tags IS NOT NULL AND (
        SELECT erased_by IS NOT NULL AND revoked_at >= m.enqueued_at FROM workhorse.revocation WHERE task_id = m.task_id))
    INTO held, erased FROM (
        SELECT id, task_id, enqueued_at, tags FROM workhorse.message
        WHERE id = ANY (ids) AND (consumer = holder) IS TRUE FOR UPDATE SKIP LOCKED) m;
    IF erased IS NOT NULL THEN
        SELECT * INTO endings, handed_back, traces
        FROM workhorse.begin_erased_endings(holder, erased, wake IS NOT NULL, endings);
        held := ARRAY(SELECT id FROM unnest(held) id WHERE id <> ALL (handed_back));
    END IF;
    IF cardinality(held) < cardinality(ids) THEN
        RETURN QUERY
        SELECT given, CASE WHEN (SELECT consumer FROM workhorse.message WHERE id = given) = holder
                           THEN 'busy' ELSE workhorse.confirmed('lost') END, NULL
        FROM unnest(ids) given WHERE given <> ALL (held);
    END IF;

    -- The usual ending, a success with at most a result, has no `more`.
    IF endings @? '$[*].more' THEN
        FOR ending IN
            SELECT * FROM jsonb_to_recordset(endings) e (id bigint, at integer, outcome text, release text, more jsonb)
            WHERE more IS NOT NULL AND id = ANY (held)
        LOOP
            IF NOT ending.more ? 'recorded' AND EXISTS (
                SELECT FROM workhorse.finish_record WHERE message_id = ending.id
            ) THEN
                -- Its finish_on has committed, so it has succeeded. Another delivery completes it.
                PERFORM workhorse.release(holder, ARRAY[ending.id], false, false, false, wake IS NOT NULL);
                RETURN QUERY SELECT ending.id, 'lost', NULL;
            ELSIF ending.more ? 'unless_cancelled' AND (
                SELECT (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id)
                FROM workhorse.message m WHERE id = ending.id
            ) THEN
                RETURN QUERY SELECT ending.id, 'cancelled', NULL;
            ELSE
                RETURN QUERY
                SELECT ending.id, c.* FROM workhorse.apply_writes(ending.more, substring(data FROM ending.at + 1), wake) c;
            END IF;
            IF FOUND THEN
                held := array_remove(held, ending.id);
                CONTINUE;
            END IF;
            IF ending.more ? 'recorded' THEN
                DELETE FROM workhorse.finish_record WHERE message_id = ending.id;
            END IF;
            IF ending.more ? 'dead_letter' THEN
                INSERT INTO workhorse.dead_letter
                    (enqueued_at, priority, queue, task, task_id, contract_version, envelope, body, tags, limit_keys,
                     release, reason, error, traceback)
                SELECT enqueued_at, priority, queue, task, task_id, contract_version, envelope, body, tags, limit_keys,
                    CASE WHEN started_by IS NULL THEN ending.release ELSE started_release END,
                    ending.more #>> '{dead_letter,0}', ending.more #>> '{dead_letter,1}', ending.more #>> '{dead_letter,2}'
                FROM workhorse.message WHERE id = ending.id;
            END IF;
            IF ending.outcome = 'interrupted' THEN
                kept := kept || ending.id;
                held := array_remove(held, ending.id);
            END IF;
            IF ending.outcome = 'revoked' THEN
                -- The revoke has done its work, unless the task was routed to other queues too.
                DELETE FROM workhorse.revocation r
                WHERE task_id = (SELECT task_id FROM workhorse.message WHERE id = ending.id)
                  AND NOT EXISTS (SELECT FROM workhorse.message WHERE task_id = r.task_id AND id <> ending.id);
            END IF;
        END LOOP;
    END IF;

    WITH removed AS (
        DELETE FROM workhorse.message WHERE id = ANY (held)
        RETURNING id, task, task_id, contract_version, queue, enqueued_at, started_at, started_by, unique_keys, tags,
            started_release, redelivered AND checkpointed_at IS NOT NULL AS was_resumed
    ), ended AS (
        SELECT m.task, m.task_id, m.contract_version, m.queue, m.enqueued_at, m.started_by, m.unique_keys, m.tags,
            m.was_resumed, e.*,
            CASE WHEN m.started_by IS NULL THEN e.release ELSE m.started_release END AS ran_release,
            statement_timestamp() - e.ago * interval '1 s' AS finished_at,
            coalesce(statement_timestamp() - (e.ago + e.run) * interval '1 s',
                     CASE WHEN e.outcome = 'worker_lost' THEN m.started_at END) AS started_at
        FROM (
            TABLE removed UNION ALL
            SELECT id, task, task_id, contract_version, queue, enqueued_at, started_at, started_by, unique_keys, tags,
                started_release, redelivered
            FROM workhorse.message WHERE kept <> '{}' AND id = ANY (kept)
        ) m JOIN jsonb_to_recordset(endings) e (
            id bigint, at integer, ago float8, outcome text, run float8, attempt integer, parent text, root text,
            group_id text, errbacks text[], error text, release text, history boolean, arguments jsonb) USING (id)
    ), recorded AS (
        INSERT INTO workhorse.attempt
            (enqueued_at, started_at, finished_at, attempt, task, task_id, contract_version, queue, worker,
             parent_id, root_id, group_id, errbacks, outcome, error_type, tags, release, arguments)
        SELECT enqueued_at, started_at, finished_at, attempt, task, task_id, contract_version, queue,
            coalesce(started_by, worker_name), parent, root, group_id, errbacks, outcome, error, tags, ran_release,
            substring(data FROM at + (arguments -> 0)::integer + 1 FOR (arguments -> 1)::integer)
        FROM ended WHERE history AND task IS NOT NULL
    ), remembered AS (
        INSERT INTO workhorse.ended_task
        SELECT statement_timestamp(), hashtextextended(task_id, 0) FROM ended WHERE history IS NOT TRUE AND task_id IS NOT NULL
    ), counted AS (
        INSERT INTO workhorse.uncounted_attempt
        -- A task that goes on from a checkpoint has not been waiting since its enqueue.
        SELECT finished_at, run,
            CASE WHEN started_at IS NOT NULL AND NOT was_resumed THEN greatest(0, date_part('epoch', started_at - enqueued_at)) END,
            task, coalesce(contract_version, ''), queue, outcome, coalesce(started_by, worker_name), error, ran_release
        FROM ended WHERE task IS NOT NULL
    )
    SELECT array_agg(key), array_agg(task_id) INTO succeeded_keys, succeeded_ids
    FROM (SELECT unnest(unique_keys) AS key, task_id FROM ended WHERE unique_keys IS NOT NULL AND outcome = 'succeeded') held;
    IF succeeded_keys IS NOT NULL THEN
        -- A row that is locked is being taken over by an open transaction.
        UPDATE workhorse.unique_key SET succeeded = true WHERE key = ANY (ARRAY(
            SELECT key FROM workhorse.unique_key
            WHERE key = ANY (succeeded_keys) AND task_id = ANY (succeeded_ids) AND keep_until > clock_timestamp()
            FOR NO KEY UPDATE SKIP LOCKED));
    END IF;

    IF kept <> '{}' THEN
        -- The last argument but one erases the mark, whose attempt has been recorded above.
        PERFORM workhorse.release(holder, kept, false, false, true, wake IS NOT NULL);
    END IF;

    -- Last, and by id as waiters lock them, so that these locks are short and cannot cross.
    IF durable THEN
        PERFORM workhorse.store_result(
            r.task_id, r.state, r.task, r.attempt, r.seconds, r.content_type,
            substring(data FROM e.at + (r.meta -> 0)::integer + 1 FOR (r.meta -> 1)::integer), r.tags)
        FROM jsonb_to_recordset(endings) e (id bigint, at integer, results jsonb),
            jsonb_to_recordset(e.results)
                r (task_id text, state text, task text, attempt integer, seconds float8, content_type text, meta jsonb,
                   tags text[])
        WHERE e.id = ANY (held) ORDER BY r.task_id;
        IF succeeded_keys IS NOT NULL THEN
            -- A repeat must find the result for as long as the key is kept.
            UPDATE workhorse.result r SET expires_at = r.expires_at + (k.keep_until - now()) FROM workhorse.unique_key k
            WHERE k.key = ANY (succeeded_keys) AND k.task_id = ANY (succeeded_ids) AND k.keep_until > now()
              AND r.task_id = k.task_id AND r.stored_at = now();
        END IF;
    END IF;

    IF traces IS NOT NULL THEN
        PERFORM workhorse.delete_erased(traces);
    END IF;
END $$;
