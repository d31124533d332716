-- CREATE SCHEMA IF NOT EXISTS needs the right to create one even where a DBA has already done so.
DO $$ BEGIN
    IF to_regnamespace(rtrim('workhorse.', '.')) IS NULL THEN
        EXECUTE 'CREATE SCHEMA ' || rtrim('workhorse.', '.');
    END IF;
END $$;
CREATE TABLE IF NOT EXISTS workhorse.schema_migration (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
