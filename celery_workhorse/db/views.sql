-- For operators. No view here reads a body, an envelope, a result or an error's text, so a role that may read
-- only the documented views sees no value that a task was given or returned. A column is only ever added, at the end.

CREATE OR REPLACE VIEW workhorse.attempts_view AS
SELECT task_id, task, contract_version, queue, worker, attempt, parent_id, root_id,
    enqueued_at, started_at, finished_at, outcome, error_type, release
FROM workhorse.attempt;

CREATE OR REPLACE VIEW workhorse.audit_view AS
SELECT id, at, actor, action, subject, detail FROM workhorse.audit;

CREATE OR REPLACE VIEW workhorse.contracts_view AS
SELECT task, v.version, array_position(p.versions, v.version) AS position,
    v.version = coalesce(p.pinned, p.deployed) AS selected,
    v.version = p.deployed AS deployed,
    (v.version = p.pinned) IS TRUE AS pinned,
    v.document, v.created_at
FROM workhorse.contract_version v JOIN workhorse.contract_policy p USING (task);

CREATE OR REPLACE VIEW workhorse.dead_letters_view AS
SELECT id AS letter_id, task_id, task, contract_version, queue, reason,
    workhorse.error_type(error) AS error_type,
    enqueued_at, died_at, release
FROM workhorse.dead_letter;

-- A backlog is counted in its index. Only the message at the head of each priority is read.
-- The wait includes that of the messages which need another worker, and of those whose limits are not full.
CREATE OR REPLACE VIEW workhorse.queues_view AS
WITH part (queue, ready, scheduled, blocked, claimed, dead, since, shown) AS (
    SELECT name, 0::bigint, 0::bigint, 0::bigint, 0::bigint, 0::bigint, NULL::timestamptz, idle_limit IS NULL OR paused
    FROM workhorse.queue
    UNION ALL
    SELECT level.queue, level.n, 0, 0, 0, 0, head.enqueued_at, head.task IS NOT NULL
    FROM (
        SELECT queue, count(*) AS n, min(id) AS id FROM workhorse.message
        WHERE consumer IS NULL AND due_at IS NULL GROUP BY queue, priority
    ) level, LATERAL (SELECT enqueued_at, task FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
    UNION ALL
    SELECT queue, count(*) FILTER (WHERE due_at <= now()),
        count(*) FILTER (WHERE due_at > now() AND due_at < 'infinity'), count(*) FILTER (WHERE due_at = 'infinity'),
        0, 0, min(due_at) FILTER (WHERE due_at <= now()), true
    FROM workhorse.message WHERE due_at IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT level.queue, 0, 0, 0, 0, 0, head.enqueued_at, true
    FROM (
        SELECT queue, min(id) AS id FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = ANY (workhorse.need_reasons())
        GROUP BY blocked_on, blocked_value, queue, priority
    ) level, LATERAL (SELECT enqueued_at FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
    UNION ALL
    SELECT level.queue, 0, 0, 0, 0, 0, head.enqueued_at, true
    FROM (
        SELECT queue, min(first_id) AS id FROM workhorse.limit_backlog WHERE waits_on IS NULL GROUP BY queue
    ) level, LATERAL (
        SELECT enqueued_at FROM workhorse.message m WHERE m.id = level.id AND due_at = 'infinity' LIMIT 1) head
    UNION ALL
    SELECT queue, 0, 0, 0, count(*), 0, NULL, bool_or(task IS NOT NULL)
    FROM workhorse.message WHERE consumer IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT queue, 0, 0, 0, 0, count(*), NULL, true FROM workhorse.dead_letter GROUP BY queue
),
-- The rest is for `runnable`. These are paused, but no worker has set them aside yet. With no pause, no row is read.
newly_paused AS (
    SELECT queue, limit_keys, due_at = 'infinity' AS is_blocked, blocked_on, blocked_value, count(*) AS n
    FROM workhorse.message m
    WHERE EXISTS (SELECT FROM workhorse.pause WHERE until > now())
      AND (consumer IS NULL AND due_at IS NULL OR due_at <= now()
           OR due_at = 'infinity' AND blocked_on = ANY (workhorse.need_reasons() || 'limit'::text))
      AND (SELECT true FROM workhorse.pause p
           WHERE until > now() AND workhorse.pause_matches(p.names, p.tags, m.task, m.mapped_task, m.tags) LIMIT 1)
      -- A worker ends a cancelled one at once.
      AND NOT EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id AND r.revoked_at >= m.enqueued_at)
    GROUP BY 1, 2, 3, 4, 5
),
-- `is_met` says whether a live worker of the queue has what the messages need.
blocked_group AS (
    SELECT *, CASE WHEN blocked_on = ANY (workhorse.need_reasons()) THEN EXISTS (
        SELECT FROM workhorse.consumer c WHERE queue = ANY (c.queues) AND c.expires_at > now()
          AND workhorse.meets_need(c.needs_met, blocked_on, blocked_value)) END AS is_met
    FROM (
        SELECT blocked_on, blocked_value, queue, sum(n)::bigint AS n FROM (
            SELECT blocked_on, blocked_value, queue, count(*) AS n FROM workhorse.message WHERE due_at = 'infinity'
            GROUP BY blocked_on, blocked_value, queue
            UNION ALL
            SELECT blocked_on, blocked_value, queue, -n FROM newly_paused WHERE is_blocked) parts
        GROUP BY blocked_on, blocked_value, queue HAVING sum(n) > 0) counted
),
-- Messages that nothing else holds, and that will be blocked on their limits as soon as a worker has seen them.
nearly_limited AS (
    SELECT queue, limit_keys, sum(n)::bigint AS n FROM (
        SELECT queue, limit_keys, due_at <= now() AS is_due, blocked_on, blocked_value, count(*) AS n
        FROM workhorse.message
        WHERE limit_keys IS NOT NULL AND (due_at < 'infinity' OR due_at = 'infinity' AND blocked_on <> 'limit')
          AND (due_at <= now() OR due_at = 'infinity')
        GROUP BY 1, 2, 3, 4, 5
        UNION ALL
        SELECT queue, limit_keys, is_blocked IS FALSE, blocked_on, blocked_value, -n FROM newly_paused WHERE limit_keys IS NOT NULL
    ) counted
    WHERE is_due OR (queue, blocked_on, blocked_value) IN (
        SELECT queue, blocked_on, blocked_value FROM blocked_group WHERE is_met)
    GROUP BY queue, limit_keys
),
-- A slot whose time has come is free, though it takes a worker to sweep it. There is no join here, because on stale
-- statistics one would compare each backlog with each slot.
backlog_key AS (
    SELECT queue, backlog, n, dense_rank() OVER (PARTITION BY queue ORDER BY key)::integer AS key_number,
        (SELECT l.slots FROM workhorse.task_limit l WHERE l.id = left(keys.key, 12)) + unswept
            - coalesce((SELECT u.used FROM workhorse.limit_use u WHERE u.key = keys.key), 0)
            -- An Ordered key has no slot while its first call is elsewhere, scheduled, paused or a dead letter.
            - CASE WHEN NOT key ^@ 'o' OR (
                SELECT m.queue = keys.queue AND (due_at <= now() OR due_at = 'infinity' AND blocked_on = 'limit')
                FROM workhorse.message m WHERE id = (
                    SELECT message_id FROM workhorse.ordered_call c WHERE c.key = keys.key ORDER BY place LIMIT 1)
            ) THEN 0 ELSE 1 END AS free
    FROM (
        SELECT *, count(*) FILTER (WHERE backlog IS NULL) OVER (PARTITION BY key) AS unswept FROM (
            SELECT queue, n, row_number() OVER () AS backlog, unnest(string_to_array(limit_keys, ' ')) AS key FROM (
                SELECT queue, blocked_value[1] AS limit_keys, n FROM blocked_group WHERE blocked_on = 'limit'
                UNION ALL
                SELECT queue, limit_keys, n FROM nearly_limited) backlogs
            UNION ALL
            SELECT NULL, NULL, NULL, key FROM workhorse.limit_slot WHERE free_at <= now() AND message_id > 0) keys_and_slots
    ) keys WHERE backlog IS NOT NULL
),
-- `startable` is added to the ready messages. Endings are written in a paused queue too.
runnable_part AS (
    SELECT queue, sum(startable) AS startable, sum(endings) AS endings, bool_or(has_needs) AS has_needs FROM (
        SELECT queue, CASE WHEN is_met OR blocked_on = 'paused' AND NOT EXISTS (
                SELECT FROM workhorse.pause p WHERE p.id::text = blocked_value[1] AND until > now()) THEN n END AS startable,
            CASE WHEN workhorse.awaits_ending(blocked_on) THEN n END AS endings, is_met IS NOT NULL AS has_needs
        FROM blocked_group WHERE blocked_on <> 'limit'
        UNION ALL
        SELECT queue, -n, NULL, false FROM nearly_limited
        UNION ALL
        SELECT queue, -n, NULL, false FROM newly_paused WHERE is_blocked IS NOT TRUE
        UNION ALL
        SELECT queue, workhorse.count_within_limits(array_agg(backlog), array_agg(n), array_agg(key_number), array_agg(free)),
            NULL, false
        FROM (SELECT * FROM backlog_key ORDER BY queue, backlog) in_order GROUP BY queue
    ) parts GROUP BY queue
),
total AS (
    SELECT queue,
        EXISTS (SELECT FROM workhorse.queue q WHERE q.name = part.queue AND q.paused) AS paused,
        sum(ready)::bigint AS ready, sum(scheduled)::bigint AS scheduled, sum(claimed)::bigint AS claimed,
        sum(dead)::bigint AS dead,
        greatest(0, date_part('epoch', now() - min(since))) AS wait_seconds,
        (SELECT count(*) FROM workhorse.consumer c WHERE part.queue = ANY (c.queues) AND c.expires_at > now()) AS consumers,
        sum(blocked)::bigint AS blocked
    FROM part GROUP BY queue
    -- Temporary queues that hold no task serve remote control and events.
    HAVING bool_or(shown)
)
SELECT total.*,
    greatest(
        claimed + coalesce(endings, 0) + CASE WHEN paused THEN 0 ELSE ready + coalesce(startable, 0) END,
        -- Only by starting a worker can one learn whether it has what the blocked messages need.
        (has_needs AND consumers = 0 AND NOT paused)::integer)::bigint AS runnable
FROM total LEFT JOIN runnable_part USING (queue);

-- Not the values of its tags, which are values that tasks were given.
CREATE OR REPLACE VIEW workhorse.pauses_view AS
SELECT id AS pause_id, names[1] AS task, ARRAY(SELECT split_part(tag, '=', 1) FROM unnest(tags) tag) AS tag_names,
    paused_by, paused_at, nullif(until, 'infinity') AS until
FROM workhorse.pause WHERE until > now();

CREATE OR REPLACE VIEW workhorse.results_view AS
SELECT task_id, task, state, stored_at, expires_at
FROM workhorse.result
WHERE state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE;

-- The uncounted attempts as rows of attempt_total, with a row for each pair of buckets.
CREATE OR REPLACE VIEW workhorse.uncounted_total AS
SELECT minute, task, contract_version, queue, outcome, count(*) AS attempts,
    coalesce(sum(run_seconds), 0) AS run_seconds, coalesce(sum(wait_seconds), 0) AS wait_seconds,
    workhorse.histogram(run_bucket, count(*)) AS run_histogram,
    workhorse.histogram(wait_bucket, count(*)) AS wait_histogram,
    workhorse.add_bins(string_agg((65536 + workhorse.time_bin(run_seconds))::text, ',')) AS run_bins,
    workhorse.add_bins(string_agg((65536 + workhorse.time_bin(wait_seconds))::text, ',')) AS wait_bins,
    release
FROM (
    SELECT task, contract_version, queue, outcome, coalesce(release, '') AS release, run_seconds, wait_seconds,
        date_bin('1 minute', finished_at, '2000-01-01Z') AS minute,
        width_bucket(run_seconds, workhorse.histogram_bounds()) AS run_bucket,
        width_bucket(wait_seconds, workhorse.histogram_bounds()) AS wait_bucket
    FROM workhorse.uncounted_attempt
) placed
GROUP BY minute, task, contract_version, queue, outcome, release, run_bucket, wait_bucket;

-- A message that has come due is ready, whether or not a worker has been by to notice.
CREATE OR REPLACE VIEW workhorse.tasks_view AS
SELECT m.id AS message_id, m.task_id, m.task, m.contract_version, m.queue,
    CASE WHEN m.consumer IS NOT NULL THEN 'claimed' WHEN m.due_at = 'infinity' THEN 'blocked'
         WHEN m.due_at > now() THEN 'scheduled' ELSE 'ready' END AS state,
    m.priority, m.enqueued_at, nullif(m.due_at, 'infinity') AS due_at, m.claimed_at,
    (SELECT c.hostname FROM workhorse.consumer c WHERE c.id = m.consumer) AS worker,
    m.deferrals,
    EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id AND r.revoked_at >= m.enqueued_at) AS cancelled,
    m.started_at,
    CASE WHEN m.due_at = 'infinity' THEN workhorse.blocked_text(m.blocked_on, m.blocked_value) END
        COLLATE "default" AS blocked_on,
    m.checkpointed_at,
    (SELECT c.release FROM workhorse.consumer c WHERE c.id = m.consumer) AS release
FROM workhorse.message m
WHERE m.task IS NOT NULL;

-- A worker that has reconnected keeps its earlier lease for the tasks that still run under it.
CREATE OR REPLACE VIEW workhorse.workers_view AS
SELECT DISTINCT ON (hostname, pid) hostname, pid, started_at, expires_at,
    -- Without those for remote control and events.
    ARRAY(SELECT q FROM unnest(queues) q WHERE q NOT LIKE '%.pidbox' AND q NOT LIKE 'celeryev.%' ORDER BY q) AS queues,
    tasks,
    sum((SELECT count(*) FROM workhorse.message m WHERE m.consumer = c.id)) OVER (PARTITION BY hostname, pid)::bigint
        AS claimed,
    expires_at - lease_seconds * interval '1 s' AS last_seen_at,
    release
FROM workhorse.consumer c
WHERE tasks IS NOT NULL AND expires_at > now()
ORDER BY hostname, pid, started_at DESC;

-- The totals before `since` are read from the hours in attempt_rollup, because their shorter periods get deleted.
-- It is a view because a function would run with the rights of whoever reads stats_view.
CREATE OR REPLACE VIEW workhorse.kept_minutes AS
SELECT least(date_bin('1 hour', now() - interval '48 hours', '2000-01-01Z'),
    coalesce(max(start) + interval '1 hour', 'epoch')) AS since
FROM workhorse.attempt_rollup WHERE seconds = 3600;

CREATE OR REPLACE VIEW workhorse.stats_view AS
SELECT minute, task, nullif(contract_version, '') AS contract_version, queue, outcome,
    sum(attempts)::bigint AS attempts, sum(run_seconds) AS run_seconds, sum(wait_seconds) AS wait_seconds,
    workhorse.sum_histograms(run_histogram) AS run_histogram,
    workhorse.sum_histograms(wait_histogram) AS wait_histogram,
    nullif(release, '') AS release, minutes
FROM (
    SELECT *, 1 AS minutes FROM workhorse.attempt_total WHERE minute >= (SELECT since FROM workhorse.kept_minutes)
    UNION ALL
    SELECT *, 1 FROM workhorse.uncounted_total
    UNION ALL
    SELECT start, task, contract_version, queue, outcome, attempts, run_seconds, wait_seconds,
        run_histogram, wait_histogram, run_bins, wait_bins, release, 60
    FROM workhorse.attempt_rollup
    WHERE seconds = 3600 AND start > now() - interval '721 hours' AND start < (SELECT since FROM workhorse.kept_minutes)
) total
GROUP BY minute, task, total.contract_version, queue, outcome, total.release, minutes;
