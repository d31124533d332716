-- Lists the few failures among many successes. A success adds no entry.
CREATE INDEX CONCURRENTLY attempt_unsuccessful ON workhorse.attempt (outcome, id)
    WHERE outcome <> 'succeeded';
