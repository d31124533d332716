-- Lets an operator resume a failed chord, see the canvas around a task, and group dead letters by error.

-- The dead letter of task_id is why the member failed. They differ where the member is a chain or a chord.
CREATE TABLE workhorse.chord_failure (
    group_id text NOT NULL,
    member_id text NOT NULL,
    task_id text NOT NULL,
    PRIMARY KEY (group_id, member_id, task_id)
);
CREATE INDEX chord_failure_task_id ON workhorse.chord_failure (task_id);

-- Which tasks made up a chord that has ended. It holds only ids, and is kept as long as the history.
CREATE TABLE workhorse.chord_history (
    group_id text PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    members text[] NOT NULL,
    -- The tasks that the body begins with.
    body text[] NOT NULL
);
CREATE INDEX chord_history_expires_at ON workhorse.chord_history (expires_at);
CREATE INDEX chord_history_tasks ON workhorse.chord_history USING gin ((members || body));

-- Whoever may use chords may do the same with these.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.chord'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON workhorse.chord_failure, workhorse.chord_history TO %s', given.privilege_type, given.role);
    END LOOP;
END $$;

COMMENT ON TABLE workhorse.chord_part IS
    'The members'' real results, unredacted. Deleted when the chord ends, unless it can be resumed.';

CREATE FUNCTION workhorse.delete_chords_v2(ids text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM workhorse.chord WHERE group_id = ANY (ids);
    DELETE FROM workhorse.chord_part WHERE group_id = ANY (ids);
    DELETE FROM workhorse.chord_failure WHERE group_id = ANY (ids);
END $$;

-- Returns false if it had ended already. A chord that has failed through a dead letter is kept as it was,
-- under the id 'failed:' || chord_id, because its own id must stay free for the signature to be applied again.
-- The ending that completes the chord has put its own parts there already.
CREATE OR REPLACE FUNCTION workhorse.end_chord_v2(chord_id text, new_state text, seconds float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ended workhorse.chord;
    kept_id text := 'failed:' || chord_id;
BEGIN
    SELECT * INTO ended FROM workhorse.chord WHERE group_id = chord_id AND state = 'open' FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF new_state = 'failed' AND EXISTS (SELECT FROM workhorse.chord_failure WHERE group_id = chord_id) THEN
        UPDATE workhorse.chord_part SET arrival = arrival + ended.returned WHERE group_id = kept_id;
        UPDATE workhorse.chord_part p SET group_id = kept_id WHERE group_id = chord_id
          AND NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = kept_id AND task_id = p.task_id);
        UPDATE workhorse.chord_failure SET group_id = kept_id WHERE group_id = chord_id;
        DELETE FROM workhorse.chord WHERE group_id = kept_id;
        INSERT INTO workhorse.chord (group_id, state, size, added, returned, result_bytes, expires_at, header, body)
        SELECT kept_id, 'kept', ended.size, ended.added, count(*), coalesce(sum(octet_length(value)), 0),
            now() + interval '1 hour', ended.header, ended.body
        FROM workhorse.chord_part WHERE group_id = kept_id;
    ELSE
        PERFORM workhorse.delete_chords_v2(ARRAY[kept_id]);
        DELETE FROM workhorse.chord_failure WHERE group_id = chord_id;
    END IF;
    UPDATE workhorse.chord
    SET state = new_state, size = NULL, added = 0, added_ids = NULL, returned = 0, result_bytes = 0,
        header = NULL, body = NULL, expires_at = now() + seconds * interval '1 s'
    WHERE group_id = chord_id;
    DELETE FROM workhorse.chord_part WHERE group_id = chord_id;
    RETURN true;
END $$;

-- One small batch of housekeeping. Returns true when there is more to do.
CREATE OR REPLACE FUNCTION workhorse.tidy_results(batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    results integer;
    groups integer;
    histories integer;
    chords text[];
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.tidy_results', 0)) THEN
        RETURN false;
    END IF;
    DELETE FROM workhorse.result WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM workhorse.result WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS results = ROW_COUNT;
    DELETE FROM workhorse.result_group WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM workhorse.result_group WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS groups = ROW_COUNT;
    DELETE FROM workhorse.chord_history WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM workhorse.chord_history WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS histories = ROW_COUNT;
    chords := ARRAY(
        SELECT group_id FROM workhorse.chord WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED);
    -- A failed chord is kept for another hour as long as one of its dead letters is.
    UPDATE workhorse.chord c SET expires_at = now() + interval '1 hour'
    WHERE group_id = ANY (chords) AND state = 'kept' AND (
        SELECT true FROM workhorse.chord_failure f WHERE f.group_id = c.group_id
          AND (SELECT true FROM workhorse.dead_letter d WHERE d.task_id = f.task_id LIMIT 1)
        LIMIT 1);
    PERFORM workhorse.delete_chords_v2(ARRAY(
        SELECT group_id FROM workhorse.chord WHERE group_id = ANY (chords) AND (expires_at <= now()) IS TRUE));
    RETURN greatest(results, groups, histories, cardinality(chords)) = batch;
END $$;

-- The class that a dead letter's error names. The last two forms are jsonschema's and pydantic's own, which
-- workers of release 0.1 store. dead_letters_view knows only the first two: redefining it would make the queue
-- stand still for as long as anyone reads it.
CREATE FUNCTION workhorse.error_type(error text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE
        WHEN left(error, 200) ~ '^RedactedTaskError\(''\w+''\)' THEN split_part(left(error, 200), '''', 2)
        WHEN left(error, 200) ~ '^\w+\(' THEN split_part(left(error, 200), '(', 1)
        WHEN left(error, 200) ~ '^<\w+: ' THEN substr(split_part(left(error, 200), ':', 1), 2)
        WHEN left(error, 200) ~ '^\d+ validation errors? for ' THEN 'ValidationError'
    END
$$;
