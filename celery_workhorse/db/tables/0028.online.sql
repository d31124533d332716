-- The rest of 0027, which takes as long as there are rows.

-- A table whose old rows are pruned goes on growing until vacuum has come, and a B-tree on a rising key until it
-- has come twice. By default that is when a fifth of the rows are dead, and below 2% it skips the indexes.
ALTER TABLE workhorse.attempt SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.result SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.result_group SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.chord SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.chord_history SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.dead_letter SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);
ALTER TABLE workhorse.revocation SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);

-- These are mostly small and so cheap to vacuum. At a few rows a second, 2,000 dead ones took a quarter of an hour.
ALTER TABLE workhorse.chord_part SET (autovacuum_vacuum_threshold = 200);
ALTER TABLE workhorse.finish_record SET (autovacuum_vacuum_threshold = 200);
ALTER TABLE workhorse.limit_backlog SET (autovacuum_vacuum_threshold = 200);
ALTER TABLE workhorse.limit_slot SET (autovacuum_vacuum_threshold = 200);
ALTER TABLE workhorse.limit_use SET (autovacuum_vacuum_threshold = 200);
ALTER TABLE workhorse.unique_key SET (autovacuum_vacuum_threshold = 200);

ALTER TABLE workhorse.attempt_total REPLICA IDENTITY FULL;
ALTER TABLE workhorse.attempt_rollup REPLICA IDENTITY FULL;
ALTER TABLE workhorse.attempt_counter REPLICA IDENTITY FULL;

-- On hashes, because the names together can be longer than an index entry may be.
DROP INDEX IF EXISTS workhorse.attempt_total_key, workhorse.attempt_counter_key;
CREATE UNIQUE INDEX attempt_total_key ON workhorse.attempt_total (
    minute, hashtextextended(task, 0), hashtextextended(contract_version, 0), hashtextextended(queue, 0), outcome,
    hashtextextended(release, 0));
CREATE UNIQUE INDEX attempt_counter_key ON workhorse.attempt_counter (
    hashtextextended(hostname, 0), hashtextextended(task, 0), hashtextextended(queue, 0), outcome,
    hashtextextended(error_type, 0));

UPDATE workhorse.message SET (blocked_on, blocked_value) = (
    SELECT 'limit', ARRAY[limit_keys] WHERE blocked_on ^@ 'limit '
    UNION ALL
    SELECT part[1], ARRAY[part[2]] FROM regexp_matches(blocked_on, '^(needs task|needs key) (.*)') part
    UNION ALL
    SELECT 'needs version', ARRAY[part[2], part[1]] FROM regexp_matches(blocked_on, '^needs version ([^ ]+) of (.*)') part)
WHERE blocked_on ~ '^(limit |needs (task|key|version [^ ]+ of) )';

-- The lock keeps a message from ending before its row is there.
INSERT INTO workhorse.unique_task (message_id, taken_at, expires_at, debounced, key, task_id)
SELECT m.id, k.taken_at, k.expires_at, k.debounced, k.key, k.task_id
FROM workhorse.unique_key k JOIN workhorse.message m USING (task_id) WHERE k.key = ANY (m.unique_keys COLLATE "C")
FOR KEY SHARE OF m SKIP LOCKED ON CONFLICT DO NOTHING;
