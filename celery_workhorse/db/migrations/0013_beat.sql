-- Nothing here locks a table that workers use.

-- How far each entry of beat_schedule has come. It holds no arguments and no digest of them.
CREATE TABLE workhorse.beat_entry (
    -- The name of the Celery app, so that two apps can use one name for an entry.
    app text NOT NULL,
    name text NOT NULL,
    -- The last tick that was sent or passed over; at first, when the entry was added.
    last_tick timestamptz NOT NULL,
    -- The task that was last sent, or null if none has been.
    task text,
    -- The times of a crontab or a solar event, in words, as the beat that started last has them.
    times text NOT NULL,
    -- When those times took the place of others. None of them that is earlier counts as missed.
    changed_at timestamptz NOT NULL DEFAULT '1970-01-01 00:00Z',
    -- When a beat last found that no tick was due.
    checked_at timestamptz NOT NULL,
    -- When a beat last had the entry. Pruning goes by this.
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (app, name)
);

DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.consumer'::regclass
    LOOP
        EXECUTE format('GRANT %s ON workhorse.beat_entry TO %s', given.privilege_type, given.role);
    END LOOP;
END $$;
