SET LOCAL statement_timeout = 0;
SET LOCAL lock_timeout = 0;
-- A function's body may name one that is created after it.
SET LOCAL check_function_bodies = off;
SELECT pg_advisory_xact_lock(hashtextextended('workhorse.schema_migration', 0));
