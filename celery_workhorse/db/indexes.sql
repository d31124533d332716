-- Indexes on tables that may be large when they are added. They are built without stopping the queue, and
-- everything works without them, only more slowly. One that changes is dropped by a schema migration.

-- Finds the blocked rows of one reason and value, in their order, however many wait for others.
CREATE INDEX CONCURRENTLY message_blocked ON workhorse.message (blocked_on, blocked_value, queue, priority, id)
    WHERE due_at = 'infinity';

-- Counts the messages with limits that still wait for their time or for another worker, without reading their rows.
CREATE INDEX CONCURRENTLY message_nearly_limited ON workhorse.message (queue, due_at)
    INCLUDE (limit_keys, blocked_on, blocked_value)
    WHERE limit_keys IS NOT NULL AND (due_at < 'infinity' OR due_at = 'infinity' AND blocked_on <> 'limit');

-- Finds the next step of a canvas. On a digest, because an id can be longer than an index entry may be.
CREATE INDEX CONCURRENTLY attempt_parent ON workhorse.attempt (hashtextextended(parent_id, 0))
    WHERE parent_id IS NOT NULL;

-- Finds the members of a group.
CREATE INDEX CONCURRENTLY attempt_group ON workhorse.attempt (hashtextextended(group_id, 0)) WHERE group_id IS NOT NULL;

-- Finds what operators have done to a task. Other entries may hold text that jsonb refuses.
CREATE INDEX CONCURRENTLY audit_tasks ON workhorse.audit USING gin ((detail::jsonb -> 'ids') jsonb_path_ops)
    WHERE starts_with(detail::text, '{"ids":');

-- Lists the few failures among many successes. A success adds no entry.
CREATE INDEX CONCURRENTLY attempt_unsuccessful ON workhorse.attempt (outcome, id) WHERE outcome <> 'succeeded';

-- Finds the urgent messages among many that are overdue.
CREATE INDEX CONCURRENTLY message_scheduled_priority ON workhorse.message (queue, priority, due_at)
    WHERE due_at < 'infinity';

-- These find rows by the conditions in db/tags.py. A row without tags adds no entry. Whichever publish or claim
-- fills an index's pending list must merge it, so that list is as short as PostgreSQL allows.
CREATE INDEX CONCURRENTLY message_tags ON workhorse.message USING gin (workhorse.tag_buckets(tags))
    WITH (gin_pending_list_limit = 64) WHERE tags IS NOT NULL;

CREATE INDEX CONCURRENTLY attempt_tags ON workhorse.attempt USING gin (workhorse.tag_buckets(tags))
    WITH (gin_pending_list_limit = 64) WHERE tags IS NOT NULL;

CREATE INDEX CONCURRENTLY dead_letter_tags ON workhorse.dead_letter USING gin (workhorse.tag_buckets(tags))
    WITH (gin_pending_list_limit = 64) WHERE tags IS NOT NULL;

CREATE INDEX CONCURRENTLY result_tags ON workhorse.result USING gin (workhorse.tag_buckets(tags))
    WITH (gin_pending_list_limit = 64) WHERE tags IS NOT NULL;

-- Finds the ended chords of a task. Whichever ending fills the pending list must merge it, so that is short.
CREATE INDEX CONCURRENTLY chord_history_ids ON workhorse.chord_history USING gin (workhorse.id_buckets(members || body))
    WITH (gin_pending_list_limit = 64);

-- Finds the first call of an Ordered limit whose key a worker has yet to work out.
CREATE INDEX CONCURRENTLY message_without_order_key ON workhorse.message (order_limit, id)
    WHERE order_limit IS NOT NULL AND limit_keys IS NULL AND (due_at IS NULL OR due_at = 'infinity' AND blocked_on <> 'paused');
