-- Finds the next step of a canvas. On a digest, because an id can be longer than an index entry may be.
CREATE INDEX CONCURRENTLY attempt_parent ON workhorse.attempt (hashtextextended(parent_id, 0))
    WHERE parent_id IS NOT NULL;
