-- Nothing here locks a table that workers use.

-- One row for each message that `queues import` has enqueued here, written in the same transaction. If the
-- old broker offers that message again, the row tells so, also after its task has run.
CREATE TABLE workhorse.import_receipt (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- The run of the command that last met the message. A run that reaches its end deletes its rows.
    run uuid NOT NULL,
    -- Not unique, because RabbitMQ can hold two messages that nothing tells apart.
    fingerprint uuid NOT NULL
);

CREATE INDEX import_receipt_fingerprint ON workhorse.import_receipt (fingerprint);

DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.message'::regclass
    LOOP
        EXECUTE format('GRANT %s ON workhorse.import_receipt TO %s', given.privilege_type, given.role);
    END LOOP;
END $$;
