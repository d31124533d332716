-- Oldest release: 0.3
-- Older workers cannot stand beside this, since they keep a blocked message's reason and value in one text.

ALTER TABLE workhorse.schema_migration ADD oldest_release integer[];

-- Each set of functions that has been installed. Their names end in its revision.
CREATE TABLE workhorse.function_revision (
    revision text PRIMARY KEY,
    package_version integer[] NOT NULL,
    functions text[] NOT NULL,
    installed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- Those of the releases before revisions, which their producers still call.
INSERT INTO workhorse.function_revision SELECT '', '{0,2}', array_agg(proname) FROM pg_proc
WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'workhorse.message'::regclass)
  AND EXISTS (SELECT FROM workhorse.schema_migration WHERE version = 1) AND proname = ANY ('{
    add_histograms, apply_writes_v2, awaiting_ending_v2, awaits_ending, begin_chord_v2, block_v2, channel,
    check_chords_v2, claim, claim_limited_v3, claim_needing_v2, claim_v2, count_attempts_v2, debounce_v3,
    delete_chords_v2, end_chord_v2, enforce_limits, error_type, finish_v2, first_needing_v2,
    free_unique_keys, histogram, holds_key_v3, host_of, is_ready, listen, lock_key, note_starts_v3,
    open_repeats_v3, peek, peek_limits_v3, peek_v2, peek_v3, peek_v4, prune_backlogs_v3,
    prune_unique_keys_v3, prune_v2, publish, publish_unique_v3, publish_v2, publish_v3, release, release_v2,
    renew, resize_chord_v2, retire_queue, return_chord_part, return_chord_part_v2, rolled_up_until,
    rollup_lengths, route, slice, start_unique_v3, start_v2, store_result, sum_histograms, sweep_slots_v3,
    sync_limits_v3, take_keys_v3, take_over_key_v3, tidy_broker, tidy_results, uncounted_by_host_v2,
    wake_backlogs_v3, was_published_v2, watch_results, workers_meeting_v2}')
HAVING count(*) > 0;

-- With no default, the last two also keep a worker of an earlier release from taking a lease.
ALTER TABLE workhorse.consumer
    -- Each is a need's reason and value, with tabs between the parts.
    ADD needs_met text[] COLLATE "C" NOT NULL DEFAULT '{}',
    -- Of the worker's encryption keys. It encrypts with the first.
    ADD key_ids text[] NOT NULL DEFAULT '{}',
    -- Whether its worker has been told to shut down.
    ADD stopping boolean NOT NULL DEFAULT false,
    ADD lease_seconds float8 NOT NULL DEFAULT 30,
    ADD package_version integer[] NOT NULL DEFAULT '{0,2}',
    ADD function_revision text NOT NULL DEFAULT '';
ALTER TABLE workhorse.consumer ALTER package_version DROP DEFAULT, ALTER function_revision DROP DEFAULT;
DROP TABLE workhorse.consumer_needs;

-- `blocked_on` is the reason, and this is what the message waits for: the keys of its limits, or a need's value.
ALTER TABLE workhorse.message ADD blocked_value text[] COLLATE "C" NOT NULL DEFAULT '{}';
DROP INDEX IF EXISTS workhorse.message_blocked;

-- When its task last replaced its call by a checkpoint.
ALTER TABLE workhorse.message ADD checkpointed_at timestamptz;

-- Once the messages are gone, nothing else tells a plain group's members, or the ids of the tasks that a failure sent.
ALTER TABLE workhorse.attempt ADD group_id text, ADD errbacks text[];

-- The leases of workers that have run out, for an hour. A worker that comes back deletes its row.
CREATE TABLE workhorse.lost_worker (
    id uuid PRIMARY KEY,
    hostname text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    last_seen_at timestamptz NOT NULL,
    claimed bigint NOT NULL,
    -- See functions/held_by.sql.
    held json NOT NULL,
    reaped_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX lost_worker_reaped_at ON workhorse.lost_worker (reaped_at);

-- Each task's parameters, as the worker that started last has them.
CREATE TABLE workhorse.task_parameters (
    task text PRIMARY KEY,
    parameters text NOT NULL
);

ALTER TABLE workhorse.limit_slot DROP taken_in;

-- A table that is in a publication refuses updates and deletes unless it has a primary key or this.
ALTER TABLE workhorse.limit_slot REPLICA IDENTITY FULL;
ALTER TABLE workhorse.limit_backlog REPLICA IDENTITY FULL;
ALTER TABLE workhorse.uncounted_attempt REPLICA IDENTITY FULL;

-- What the history is to say of a late-ack run that never gets to its ending. Null with the history off.
ALTER TABLE workhorse.message ADD started_attempt integer, ADD started_parent text, ADD started_root text;

-- Tasks that have ended without a row in the history, for a producer that must know whether its publish got through.
CREATE TABLE workhorse.ended_task (
    finished_at timestamptz NOT NULL,
    task_id_hash bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on, vacuum_truncate = false);
CREATE INDEX ended_task_finished_at ON workhorse.ended_task (finished_at);
ALTER TABLE workhorse.ended_task REPLICA IDENTITY FULL;

-- The histograms in finer steps; see functions/time_bin.sql. Empty in the totals of release 0.2.
ALTER TABLE workhorse.attempt_total ADD run_bins bigint[] NOT NULL DEFAULT '{}', ADD wait_bins bigint[] NOT NULL DEFAULT '{}';
ALTER TABLE workhorse.attempt_rollup ADD run_bins bigint[] NOT NULL DEFAULT '{}', ADD wait_bins bigint[] NOT NULL DEFAULT '{}';

-- A column called `release` has the app's setting workhorse_release. Without one it is null, or empty in a key.
ALTER TABLE workhorse.consumer ADD release text;
-- That of started_by, and meaningless while that is null.
ALTER TABLE workhorse.message ADD started_release text;
ALTER TABLE workhorse.attempt ADD release text;
ALTER TABLE workhorse.dead_letter ADD release text;
ALTER TABLE workhorse.uncounted_attempt ADD release text;
ALTER TABLE workhorse.attempt_total ADD release text NOT NULL DEFAULT '';
ALTER TABLE workhorse.attempt_rollup ADD release text NOT NULL DEFAULT '';

-- Names have no order, so the newest release is the one whose first worker came last.
CREATE TABLE workhorse.app_release (
    release text PRIMARY KEY,
    first_seen_at timestamptz NOT NULL DEFAULT now(),
    -- Housekeeping renews it each minute while the release has a worker.
    seen_at timestamptz NOT NULL DEFAULT now()
);

-- The jobs of housekeeping whose last try has failed.
CREATE TABLE workhorse.housekeeping_failure (
    job text PRIMARY KEY,
    worker text NOT NULL,
    error text NOT NULL,
    failed_at timestamptz NOT NULL DEFAULT now()
);

-- A row for each key of each unique task that has a message. unique_key names only the newest task of a key.
-- A repeat in an open transaction locks its task's row, and no task starts while its row is locked.
CREATE TABLE workhorse.unique_task (
    -- Of its first message. The tasks of a key start in this order.
    message_id bigint NOT NULL,
    -- As unique_key had them for this task.
    taken_at timestamptz NOT NULL,
    expires_at timestamptz,
    debounced boolean NOT NULL,
    -- Set when a worker finds the row locked. Only transactions that are older than this one may lock it then,
    -- or ones that overlap would keep the task from ever starting.
    closed_by xid8,
    -- Set with closed_by: whether the task has until="started".
    frees_key boolean NOT NULL DEFAULT false,
    -- The task has ended while the row was locked, and housekeeping removes it.
    ended boolean NOT NULL DEFAULT false,
    key text COLLATE "C",
    task_id text NOT NULL,
    PRIMARY KEY (key, message_id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 200, vacuum_truncate = false);
CREATE INDEX unique_task_ended ON workhorse.unique_task (message_id) WHERE ended;

-- Each message of a chain carries all the later steps. Only rows over toast_tuple_target are compressed.
ALTER TABLE workhorse.message ALTER body SET STORAGE EXTENDED;
DO $$ BEGIN
    -- The default, pglz, packs as tightly but is several times slower. A few builds have no other.
    IF (SELECT 'lz4' = ANY (enumvals) FROM pg_settings WHERE name = 'default_toast_compression') THEN
        ALTER TABLE workhorse.message ALTER body SET COMPRESSION lz4;
    END IF;
END $$;

ALTER TABLE workhorse.chord_history ADD ended_at timestamptz NOT NULL DEFAULT now();

-- GIN never removes a key, so this index on the ids themselves grew for ever. Its successor has 18 bits of each.
DROP INDEX workhorse.chord_history_tasks;
-- It is here because it is a part of that index, and so must never change.
CREATE FUNCTION workhorse.id_buckets(ids text[]) RETURNS integer[]
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE AS $$ SELECT ARRAY(SELECT hashtext(id) & 262143 FROM unnest(ids) id) $$;
GRANT EXECUTE ON FUNCTION workhorse.id_buckets(text[]) TO PUBLIC;

-- Each element is NAME=VALUE, with at most one for a name. Null for a call that has no tags.
ALTER TABLE workhorse.message ADD tags text[] COLLATE "C";
ALTER TABLE workhorse.attempt ADD tags text[] COLLATE "C";
ALTER TABLE workhorse.dead_letter ADD tags text[] COLLATE "C";
ALTER TABLE workhorse.result ADD tags text[] COLLATE "C";
ALTER TABLE workhorse.chord_part ADD tags text[] COLLATE "C";

-- Set while its task is being erased: the name of the tag, whose value only the message has.
ALTER TABLE workhorse.revocation ADD erased_by text;

-- What the indexes on tags hold: for each tag, 16 bits of its value's hash and 4 of its name's. GIN never removes
-- a key, so the tags themselves would grow an index for ever, and stay in it after an erasure.
-- It is here because it is a part of those indexes, and so must never change.
CREATE FUNCTION workhorse.tag_buckets(tags text[]) RETURNS integer[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    tag text COLLATE "C";
    buckets integer[] := '{}';
BEGIN
    FOREACH tag IN ARRAY tags LOOP
        buckets := buckets || (
            (hashtext(substr(tag, strpos(tag, '=') + 1)) & 65535) * 16 + (hashtext(split_part(tag, '=', 1)) & 15));
    END LOOP;
    RETURN buckets;
END $$;
-- Whoever writes a row calls it, also where new functions are nobody's by default.
GRANT EXECUTE ON FUNCTION workhorse.tag_buckets(text[]) TO PUBLIC;

-- The call of each schedule that the app has set at run time. Its ticks are in beat_entry, as all others are.
CREATE TABLE workhorse.schedule (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    set_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Until the app sets it, a later import may replace it.
    imported boolean NOT NULL,
    app text NOT NULL,
    name text NOT NULL,
    -- For each task in it, the version, a space and the name. So nobody decodes a body to find a version.
    versions text[] NOT NULL,
    tags text[] COLLATE "C",
    content_type text NOT NULL,
    content_encoding text NOT NULL,
    -- A signature, as a message would carry it.
    body bytea NOT NULL,
    UNIQUE (app, name)
);

ALTER TABLE workhorse.beat_entry
    -- Null for an entry in the code. With one, seen_at is infinity, so that no release prunes the row.
    ADD schedule_id bigint UNIQUE REFERENCES workhorse.schedule ON DELETE CASCADE,
    -- Its first task.
    ADD sends text,
    -- A cron string with its zone, or an interval. For any other schedule in the code, `spec` says its kind.
    ADD spec text, ADD timezone text, ADD seconds float8,
    -- The earliest tick that has not been sent.
    ADD next_tick timestamptz,
    -- The last tick that was sent, or the time of a later run-now, and the tasks that it became.
    ADD sent_at timestamptz, ADD task_ids text[],
    ADD paused boolean NOT NULL DEFAULT false,
    -- No tick before this counts as missed.
    ADD resumed_at timestamptz NOT NULL DEFAULT '1970-01-01 00:00Z',
    -- When an operator asked for a run that has not been sent yet.
    ADD requested_at timestamptz,
    -- Why the last try to send it failed, and when the next one is.
    ADD error text, ADD failures integer NOT NULL DEFAULT 0, ADD retry_at timestamptz,
    -- When a beat must next look at a stored schedule.
    ADD check_at timestamptz GENERATED ALWAYS AS (CASE
        WHEN schedule_id IS NOT NULL AND (requested_at IS NOT NULL OR NOT paused)
        THEN greatest(retry_at, least(requested_at, next_tick)) END) STORED;
CREATE INDEX beat_entry_check_at ON workhorse.beat_entry (check_at, schedule_id) WHERE check_at IS NOT NULL;
CREATE INDEX beat_entry_in_code ON workhorse.beat_entry (app) WHERE schedule_id IS NULL;
CREATE INDEX beat_entry_by_name ON workhorse.beat_entry (name, app);

-- Each beat that runs, and the last one of each app that has run.
CREATE TABLE workhorse.beat (
    id uuid PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    app text NOT NULL,
    hostname text NOT NULL,
    -- The names of the entries in its code.
    entries text[] NOT NULL
);

-- The place of each call under each of its Ordered keys. Only the call with the lowest place of a key may start.
CREATE TABLE workhorse.ordered_call (
    message_id bigint NOT NULL,
    -- The id of its first message. It is negated once the call has started, so that one which had a lower id and
    -- committed later cannot come between its attempts.
    place bigint NOT NULL,
    -- Set while the call is a dead letter that holds the key. Its message is gone then.
    letter_id bigint,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (key, place)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 200, vacuum_truncate = false);
CREATE INDEX ordered_call_message_id ON workhorse.ordered_call (message_id);
CREATE INDEX ordered_call_letter_id ON workhorse.ordered_call (letter_id) WHERE letter_id IS NOT NULL;

-- The tasks that have an Ordered limit, as the worker that started last has them.
CREATE TABLE workhorse.ordered_task (
    task text PRIMARY KEY,
    limit_id text COLLATE "C" NOT NULL,
    -- on_failure="skip"
    skips boolean NOT NULL
);

ALTER TABLE workhorse.message
    -- The id of its task's Ordered limit. It counts only if the producer could not work out the keys.
    ADD order_limit text COLLATE "C",
    -- The task that a map calls, so that a pause of that task holds it. A worker sets it before the start.
    ADD mapped_task text,
    -- An operator has overruled its ETA.
    ADD made_due boolean NOT NULL DEFAULT false;
ALTER TABLE workhorse.dead_letter ADD limit_keys text;

-- A resume only sets `until`. The row is removed once none of its calls is blocked any more.
CREATE TABLE workhorse.pause (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    paused_at timestamptz NOT NULL DEFAULT now(),
    until timestamptz NOT NULL,
    paused_by text NOT NULL,
    -- The task's name, and then its previous ones. Empty for any task.
    names text[] NOT NULL,
    -- A call must have all of these.
    tags text[] COLLATE "C" NOT NULL
);

-- A claim and a mark each write a new version of the row. On the same page, the WAL gets only what has changed.
ALTER TABLE workhorse.message SET (fillfactor = 70);

-- The tasks that were erased in the last hour, so that nobody goes on waiting for their results.
CREATE TABLE workhorse.erased_task (
    erased_at timestamptz NOT NULL,
    task_id_hash bigint NOT NULL
);
CREATE INDEX erased_task_erased_at ON workhorse.erased_task (erased_at);
CREATE INDEX erased_task_task_id_hash ON workhorse.erased_task (task_id_hash);
ALTER TABLE workhorse.erased_task REPLICA IDENTITY FULL;
