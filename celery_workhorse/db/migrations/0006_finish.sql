-- Ending a task. The columns that these functions use are added in 0008, which takes the locks.

-- Written by finish_on in the task's own transaction: the task has succeeded, with this result.
CREATE TABLE workhorse.finish_record (
    message_id bigint PRIMARY KEY,
    content_type text NOT NULL,
    content_encoding text NOT NULL,
    result bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);


-- Bytes travel beside the JSON, which points at them as [start, length].
CREATE FUNCTION workhorse.slice(data bytea, place jsonb) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(data FROM (place -> 0)::integer + 1 FOR (place -> 1)::integer)
$$;

-- Returns the number of queues that got the message, or -1 when the producer's contract selection is stale.
-- A task that no queue takes is kept as a blocked row, until its ending has been written.
CREATE FUNCTION workhorse.publish_v2(
    exchange text, routing_key text, priority smallint, due_at timestamptz,
    task text, task_id text, contract_version text, envelope text, body bytea, selection bigint, wake text
) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    IF exchange <> '' AND task IS NOT NULL THEN
        -- A broadcast that nobody hears is normal.
        IF workhorse.route(exchange, routing_key) = '{}' AND NOT EXISTS (
            SELECT FROM workhorse.exchange e WHERE e.name = exchange AND e.type = 'fanout'
        ) THEN
            INSERT INTO workhorse.message
                (queue, priority, due_at, blocked_on, task, task_id, contract_version, envelope, body)
            VALUES (routing_key, priority, 'infinity', 'unroutable', task, task_id, contract_version, envelope, body);
            RETURN 0;
        END IF;
    END IF;
    RETURN workhorse.publish(
        exchange, routing_key, priority, due_at, task, task_id, contract_version, envelope, body,
        selection, wake, false);
END $$;

-- Whether a publish that began `seconds` ago, and whose reply was lost, has taken effect.
CREATE FUNCTION workhorse.was_published_v2(sent_id text, sent_envelope text, seconds float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- That publish holds this lock until its commit is visible, also while it waits for a standby.
    PERFORM pg_advisory_xact_lock(hashtextextended(sent_id, 1));
    PERFORM FROM workhorse.message WHERE task_id = sent_id AND envelope = sent_envelope
    UNION ALL
    SELECT FROM workhorse.attempt
    WHERE task_id = sent_id AND finished_at > statement_timestamp() - seconds * interval '1 s';
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- A cancelled commit does not wait for the standby. Writing something makes this one wait for both.
    PERFORM FROM workhorse.queue LIMIT 1 FOR KEY SHARE;
    RETURN true;
END $$;

-- Locks the chords that an ending counts towards, and returns a row for each that stands in its way:
-- 'join' if the ending would complete the chord and does not say what follows, 'too_large' if the members'
-- results have outgrown a message, and 'changed' if the chord is no longer as the worker read it.
CREATE FUNCTION workhorse.check_chords_v2(writes jsonb) RETURNS TABLE (verdict text, chord_id text)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own record;
    stored workhorse.chord;
    new_parts bigint;
    joined jsonb;
BEGIN
    FOR own IN
        SELECT group_id, array_agg(DISTINCT task_id) AS members, sum((value -> 1)::bigint) AS bytes,
            max(seconds) AS seconds, min(max_bytes) AS max_bytes
        FROM jsonb_to_recordset(writes -> 'parts')
            part (group_id text, task_id text, value jsonb, seconds float8, max_bytes bigint)
        GROUP BY group_id ORDER BY group_id
    LOOP
        chord_id := own.group_id;
        SELECT * INTO stored FROM workhorse.chord WHERE group_id = chord_id FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            -- It has expired or was never begun, so it has no size and cannot be complete.
            CONTINUE;
        END IF;
        joined := writes -> 'chord_ends' -> chord_id;
        IF joined IS NOT NULL THEN
            IF stored.state <> 'open' OR joined -> 'members' <> to_jsonb(ARRAY[stored.returned, stored.added])
                                         AND joined -> 'members' <> 'null' THEN
                verdict := 'changed';
                RETURN NEXT;
            END IF;
        ELSIF stored.state = 'open' THEN
            SELECT cardinality(own.members) - count(*) INTO new_parts
            FROM workhorse.chord_part WHERE group_id = chord_id AND task_id = ANY (own.members);
            verdict := CASE
                WHEN stored.returned + new_parts >= stored.size + stored.added THEN 'join'
                WHEN new_parts > 0 AND stored.result_bytes + own.bytes > own.max_bytes THEN 'too_large' END;
            IF verdict IS NOT NULL THEN
                RETURN NEXT;
            END IF;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION workhorse.return_chord_part_v2(
    chord_id text, member text, place integer, new_state text, new_value bytea, seconds float8, max_bytes bigint
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    is_new boolean := NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = chord_id AND task_id = member);
    total bigint;
BEGIN
    IF workhorse.return_chord_part(chord_id, member, place, new_state, new_value, seconds) THEN
        RETURN 'join';
    END IF;
    UPDATE workhorse.chord SET result_bytes = result_bytes + octet_length(new_value) * is_new::integer
    WHERE group_id = chord_id AND state = 'open' RETURNING result_bytes INTO total;
    RETURN CASE WHEN total > max_bytes THEN 'too_large' END;
END $$;

-- A signature that is applied again runs again, but a repeat of the task that sent it must not `reopen` it.
CREATE FUNCTION workhorse.begin_chord_v2(chord_id text, seconds float8, shape bytea, signature bytea, reopen boolean)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO workhorse.chord AS c (group_id, expires_at, header, body)
    VALUES (chord_id, now() + seconds * interval '1 s', shape, signature)
    ON CONFLICT (group_id) DO UPDATE
    SET state = 'open', expires_at = excluded.expires_at, header = excluded.header, body = excluded.body
    WHERE c.state = 'open' OR reopen;
END $$;

-- Sets the size, or adds a member. Adding the same member again changes nothing.
CREATE FUNCTION workhorse.resize_chord_v2(chord_id text, seconds float8, new_size integer, member text)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO workhorse.chord AS c (group_id, expires_at, size, added, added_ids)
    VALUES (chord_id, now() + seconds * interval '1 s', new_size, (member IS NOT NULL)::integer,
            array_remove(ARRAY[member], NULL))
    ON CONFLICT (group_id) DO UPDATE
    SET size = coalesce(excluded.size, c.size), added = c.added + excluded.added,
        -- A repeat follows its first try within moments, so the latest ids are enough.
        added_ids = (excluded.added_ids || c.added_ids)[:100]
    WHERE c.state = 'open' AND (member = ANY (c.added_ids)) IS NOT TRUE;
END $$;

-- Returns false if it had ended already.
CREATE FUNCTION workhorse.end_chord_v2(chord_id text, new_state text, seconds float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE workhorse.chord
    SET state = new_state, size = NULL, added = 0, added_ids = NULL, returned = 0, result_bytes = 0,
        header = NULL, body = NULL, expires_at = now() + seconds * interval '1 s'
    WHERE group_id = chord_id AND state = 'open';
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM workhorse.chord_part WHERE group_id = chord_id;
    RETURN true;
END $$;

-- Applies what an ending writes besides its message's own fate. store/endings.py describes the lists.
CREATE FUNCTION workhorse.apply_writes_v2(writes jsonb, data bytea, wake text) RETURNS void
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
        PERFORM workhorse.publish_v2(
            exchange, routing_key, priority, due_at, task, task_id, contract_version,
            convert_from(workhorse.slice(data, envelope), 'UTF8'), workhorse.slice(data, body), NULL, wake)
        FROM jsonb_to_recordset(writes -> 'messages') message (
            exchange text, routing_key text, priority smallint, due_at timestamptz,
            task text, task_id text, contract_version text, envelope jsonb, body jsonb);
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

-- The one way out of the message table. Ends each message that `holder` still has, with all that its
-- ending writes. Returns a row only for those that it did not end: 'lost' (the claim is gone), 'busy'
-- (its row is locked; try again), or a verdict of check_chords_v2.
CREATE FUNCTION workhorse.finish_v2(
    holder uuid, worker_name text, ids bigint[], endings jsonb, data bytea, durable boolean, wake text
) RETURNS TABLE (message_id bigint, verdict text, chord text)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    held bigint[];
    ending record;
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
        RETURNING m.task, m.task_id, m.contract_version, m.queue, m.enqueued_at, m.started_by, e.*,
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
    )
    INSERT INTO workhorse.uncounted_attempt
    SELECT finished_at, run, CASE WHEN started_at IS NOT NULL THEN greatest(0, date_part('epoch', started_at - enqueued_at)) END,
        task, coalesce(contract_version, ''), queue, outcome
    FROM ended WHERE task IS NOT NULL;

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
