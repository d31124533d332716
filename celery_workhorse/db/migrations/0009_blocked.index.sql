-- Finds the blocked rows of one reason, in their order, however many wait for other reasons.
CREATE INDEX CONCURRENTLY message_blocked ON workhorse.message (blocked_on, queue, priority, id)
    WHERE due_at = 'infinity';
