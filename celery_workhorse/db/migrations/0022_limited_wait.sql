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
        WHERE due_at = 'infinity' AND blocked_on > 'needs' AND blocked_on < 'needt' GROUP BY blocked_on, queue, priority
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
)
SELECT queue,
    EXISTS (SELECT FROM workhorse.queue q WHERE q.name = part.queue AND q.paused) AS paused,
    sum(ready)::bigint AS ready, sum(scheduled)::bigint AS scheduled, sum(claimed)::bigint AS claimed,
    sum(dead)::bigint AS dead,
    greatest(0, date_part('epoch', now() - min(since))) AS wait_seconds,
    (SELECT count(*) FROM workhorse.consumer c WHERE part.queue = ANY (c.queues) AND c.expires_at > now()) AS consumers,
    sum(blocked)::bigint AS blocked
FROM part GROUP BY queue
-- Temporary queues that hold no task serve remote control and events.
HAVING bool_or(shown);
