-- A new `enqueue` is nobody's to call. If it has more arguments than the one that was there, it takes over that
-- one's grants and its place: two functions of one name would make every call and GRANT ambiguous.
DO $$
DECLARE
    home oid := (SELECT relnamespace FROM pg_class WHERE oid = 'workhorse.message'::regclass);
    newest regprocedure := (
        SELECT oid FROM pg_proc WHERE pronamespace = home AND proname = 'enqueue' ORDER BY pronargs DESC LIMIT 1);
    former pg_proc;
    given record;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_proc WHERE oid = newest AND oid = ANY (current_setting('migration.enqueue_before')::oid[])) THEN
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', newest);
    END IF;
    FOR former IN SELECT * FROM pg_proc WHERE pronamespace = home AND proname = 'enqueue' AND oid <> newest LOOP
        FOR given IN SELECT * FROM aclexplode(former.proacl) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s %s', newest,
                CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END,
                CASE WHEN given.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
        BEGIN
            EXECUTE format('DROP FUNCTION %s', former.oid::regprocedure);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            -- A view or a function of the user's is bound to it, and goes on working through it.
            EXECUTE format('ALTER FUNCTION %s RENAME TO former_enqueue', former.oid::regprocedure);
            EXECUTE format(
                'CREATE OR REPLACE FUNCTION %sformer_enqueue(%s) RETURNS text LANGUAGE sql SECURITY DEFINER '
                'SET search_path = pg_catalog, pg_temp RETURN %1$senqueue(%3$s)',
                'workhorse.', pg_get_function_arguments(former.oid), array_to_string(former.proargnames, ', '));
        END;
    END LOOP;
END $$;
