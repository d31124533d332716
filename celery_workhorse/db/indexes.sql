-- Indexes on tables that may be large when they are added. They are built without stopping the queue, and
-- everything works without them, only more slowly. One that changes is dropped by a schema migration.

-- Finds the blocked rows of one reason and value, in their order, however many wait for others.
CREATE INDEX CONCURRENTLY message_blocked ON workhorse.message (blocked_on, blocked_value, queue, priority, id)
    WHERE due_at = 'infinity';

-- Finds the next step of a canvas. On a digest, because an id can be longer than an index entry may be.
CREATE INDEX CONCURRENTLY attempt_parent ON workhorse.attempt (hashtextextended(parent_id, 0))
    WHERE parent_id IS NOT NULL;

-- Lists the few failures among many successes. A success adds no entry.
CREATE INDEX CONCURRENTLY attempt_unsuccessful ON workhorse.attempt (outcome, id) WHERE outcome <> 'succeeded';

-- Finds the urgent messages among many that are overdue.
CREATE INDEX CONCURRENTLY message_scheduled_priority ON workhorse.message (queue, priority, due_at)
    WHERE due_at < 'infinity';
