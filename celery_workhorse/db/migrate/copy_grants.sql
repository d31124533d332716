-- Whoever may use the queue, read its views or call its functions may do the same with what is new.
DO $$
DECLARE
    home oid := (SELECT relnamespace FROM pg_class WHERE oid = 'workhorse.message'::regclass);
    given record;
BEGIN
    FOR given IN
        SELECT new.oid::regclass::text AS target, privilege_type, grantee
        FROM pg_class new, pg_class model, aclexplode(coalesce(model.relacl, acldefault('r', model.relowner)))
        WHERE new.relnamespace = home AND new.relkind IN ('r', 'v')
          AND new.oid <> ALL (current_setting('migration.relations_before')::oid[])
          AND model.oid = CASE WHEN right(new.relname, 5) = '_view' THEN 'workhorse.tasks_view'::regclass
                               ELSE 'workhorse.message'::regclass END
          AND grantee <> new.relowner
        UNION
        -- Where the default privileges keep functions from PUBLIC, a DBA has granted the last release's.
        SELECT 'ROUTINE ' || new.oid::regprocedure, privilege_type, grantee
        FROM pg_proc new, pg_proc model, aclexplode(model.proacl)
        WHERE new.pronamespace = home AND right(new.proname, 9) = '_{revision}' AND new.proacl IS NOT NULL
          AND model.pronamespace = home AND model.proname ~ '^channel(_[0-9a-f]{8})?$' AND grantee <> new.proowner
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, given.target,
            CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
    END LOOP;
END $$;
