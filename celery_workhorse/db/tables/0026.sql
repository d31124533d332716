-- What release 0.2 added: the history and its totals, failed chords, beat, limits and unique keys.

CREATE TABLE workhorse.attempt (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    enqueued_at timestamptz NOT NULL,
    -- Null if the task ended without running.
    started_at timestamptz,
    finished_at timestamptz NOT NULL,
    attempt integer NOT NULL,
    task text NOT NULL,
    task_id text,
    contract_version text,
    queue text NOT NULL,
    worker text,
    parent_id text,
    root_id text,
    outcome text NOT NULL,
    error_type text,
    -- JSON text of [args, kwargs], redacted and at most 1 KB. Bytes, so that any encoding can hold it.
    arguments bytea
) WITH (autovacuum_vacuum_scale_factor = 0.1, vacuum_truncate = false);
-- Task ids are random, so each insert dirties another page. A hash index has a third of a B-tree's pages.
CREATE INDEX attempt_task_id ON workhorse.attempt USING hash (task_id);

-- Attempts that are not in the totals yet. Workers only append here, so they never wait for each other.
CREATE TABLE workhorse.uncounted_attempt (
    finished_at timestamptz NOT NULL,
    run_seconds float8,
    wait_seconds float8,
    task text NOT NULL,
    -- Empty for a task without a contract, because it becomes part of a key.
    contract_version text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

CREATE TABLE workhorse.attempt_total (
    minute timestamptz NOT NULL,
    task text NOT NULL,
    contract_version text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL,
    attempts bigint NOT NULL,
    run_seconds float8 NOT NULL,
    wait_seconds float8 NOT NULL,
    run_histogram bigint[] NOT NULL,
    wait_histogram bigint[] NOT NULL
);

-- What each worker asks to be kept, for each queue that it consumes. Infinity keeps for ever.
CREATE TABLE workhorse.retention (
    queue text NOT NULL,
    hostname text NOT NULL,
    dead_letter_days float8 NOT NULL,
    history_days float8 NOT NULL,
    history_rows bigint NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, hostname)
);

-- The sensitive keys that have been removed from a task's history, and how far that has come.
CREATE TABLE workhorse.history_redaction (
    task text PRIMARY KEY,
    sensitive text NOT NULL,
    next_id bigint NOT NULL,
    last_id bigint NOT NULL
);

-- Written by finish_on in the task's own transaction: the task has succeeded, with this result.
CREATE TABLE workhorse.finish_record (
    message_id bigint PRIMARY KEY,
    content_type text NOT NULL,
    content_encoding text NOT NULL,
    result bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

ALTER TABLE workhorse.message
    ADD started_at timestamptz,
    ADD started_by text,
    -- True once a task with early ack has started, after which it is never run again.
    ADD acked_early boolean,
    ADD blocked_on text;

ALTER TABLE workhorse.chord
    ADD result_bytes bigint NOT NULL DEFAULT 0,
    ADD added_ids text[];

CREATE TABLE workhorse.consumer_needs (
    consumer uuid PRIMARY KEY,
    met text[] NOT NULL
);

-- The task option previous_names, for commands that do not have the app's code.
CREATE TABLE workhorse.previous_name (
    name text PRIMARY KEY,
    task text NOT NULL
);

-- The sums of attempt_total over longer periods. A key can have several rows, which add up.
CREATE TABLE workhorse.attempt_rollup (
    -- The period's length. All periods of a length are present, up to its latest one.
    seconds integer NOT NULL,
    start timestamptz NOT NULL,
    last_minute timestamptz NOT NULL,
    task text NOT NULL,
    contract_version text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL,
    attempts bigint NOT NULL,
    run_seconds float8 NOT NULL,
    wait_seconds float8 NOT NULL,
    run_histogram bigint[] NOT NULL,
    wait_histogram bigint[] NOT NULL
);
CREATE INDEX attempt_rollup_start ON workhorse.attempt_rollup (seconds, start);

-- All the attempts that each host has ended, for Prometheus.
CREATE TABLE workhorse.attempt_counter (
    -- The part of a worker's name after the @. Empty where no worker is known.
    hostname text NOT NULL,
    task text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL,
    error_type text NOT NULL,
    attempts bigint NOT NULL,
    -- Exact, because Prometheus would take a sum that rounding has lowered for a restart from zero.
    run_seconds numeric NOT NULL,
    wait_seconds numeric NOT NULL,
    run_histogram bigint[] NOT NULL,
    wait_histogram bigint[] NOT NULL,
    last_finished_at timestamptz NOT NULL
) WITH (fillfactor = 50);

ALTER TABLE workhorse.uncounted_attempt ADD COLUMN worker text, ADD COLUMN error_type text;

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
    -- For a schedule of the user's own class, the end of the wait that it asked for with its last tick.
    changed_at timestamptz NOT NULL DEFAULT '1970-01-01 00:00Z',
    -- When a beat last found that no tick was due.
    checked_at timestamptz NOT NULL,
    -- When a beat last had the entry. Pruning goes by this.
    seen_at timestamptz NOT NULL,
    PRIMARY KEY (app, name)
);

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

COMMENT ON TABLE workhorse.chord_part IS
    'The members'' real results, unredacted. Deleted when the chord ends, unless it can be resumed.';

-- The limits in the code of each lease's worker.
CREATE TABLE workhorse.declared_limit (
    consumer uuid NOT NULL,
    id text COLLATE "C" NOT NULL,
    -- When the worker's process started. A reconnect does not make its limits the newest.
    since timestamptz NOT NULL,
    name text NOT NULL,
    slots bigint NOT NULL,
    per interval,
    PRIMARY KEY (consumer, id)
);

-- The limits in force: each as the newest worker that has it declares it.
CREATE TABLE workhorse.task_limit (
    id text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    slots bigint NOT NULL,
    -- Null for a concurrency limit.
    per interval
);

-- A concurrency slot is held while its message is claimed. A rate's is held until `per` after the start.
CREATE TABLE workhorse.limit_slot (
    message_id bigint NOT NULL,
    taken_in bigint NOT NULL,
    -- Null until that is known. The slot counts until it has been swept.
    free_at timestamptz,
    per interval,
    key text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX limit_slot_message_id ON workhorse.limit_slot (message_id);
CREATE INDEX limit_slot_free_at ON workhorse.limit_slot (free_at) WHERE free_at IS NOT NULL;

-- How many slots each key has in use, since a rate can have millions. A key with none has no row.
CREATE TABLE workhorse.limit_use (
    key text COLLATE "C" PRIMARY KEY,
    used bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- A backlog is the blocked messages that have the same keys, queue and priority. Backlogs take turns.
-- Each enqueue adds a row, and a claim replaces all the rows of a backlog by one, or by none.
CREATE TABLE workhorse.limit_backlog (
    first_id bigint NOT NULL,
    turn_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Set when a freed slot has ended its wait. No claim takes it before this time.
    woken_at timestamptz,
    priority smallint NOT NULL,
    queue text NOT NULL,
    limit_keys text COLLATE "C" NOT NULL,
    -- The key that had no free slot.
    waits_on text COLLATE "C"
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX limit_backlog_keys ON workhorse.limit_backlog (limit_keys);
CREATE INDEX limit_backlog_due ON workhorse.limit_backlog (queue, priority, turn_at) WHERE waits_on IS NULL;
CREATE INDEX limit_backlog_waiting ON workhorse.limit_backlog (waits_on, queue, priority, turn_at)
    WHERE waits_on IS NOT NULL;

-- A row alone holds no key: holds_key decides, by the task's messages. So no ending can leave one held.
CREATE TABLE workhorse.unique_key (
    taken_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The option `seconds`.
    keep_until timestamptz,
    -- The call's `expires`. A task that has not started by then never will.
    expires_at timestamptz,
    -- When housekeeping looks whether the row is still of use.
    check_at timestamptz NOT NULL,
    debounced boolean NOT NULL,
    -- Set only for a task with until="started".
    started boolean NOT NULL DEFAULT false,
    succeeded boolean NOT NULL DEFAULT false,
    -- A digest.
    key text COLLATE "C" PRIMARY KEY,
    task_id text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX unique_key_check_at ON workhorse.unique_key (check_at);

ALTER TABLE workhorse.message
    -- The keys of its limits, sorted, with spaces between them.
    ADD limit_keys text,
    ADD unique_keys text[];
