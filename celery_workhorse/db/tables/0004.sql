-- The tables of release 0.1.

CREATE TABLE workhorse.queue (
    name text PRIMARY KEY,
    paused boolean NOT NULL DEFAULT false,
    message_ttl interval,
    -- A temporary queue is removed once it has had no consumer for this long.
    idle_limit interval,
    used_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE workhorse.exchange (
    name text PRIMARY KEY,
    type text NOT NULL
);

CREATE TABLE workhorse.binding (
    exchange text NOT NULL,
    routing_key text NOT NULL,
    queue text NOT NULL REFERENCES workhorse.queue ON DELETE CASCADE,
    -- The routing key as a topic: a regular expression over '.' || the message's key.
    pattern text NOT NULL,
    PRIMARY KEY (exchange, routing_key, queue)
);
CREATE INDEX binding_queue ON workhorse.binding (queue);

-- One row for each lease. A worker that reconnects takes a new id, which fences its old claims.
CREATE TABLE workhorse.consumer (
    id uuid PRIMARY KEY,
    hostname text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    -- {task name: [contract versions] or null}; null for a consumer that is no Celery worker.
    tasks json,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

-- Live messages only. A row is claimed (consumer is set), else blocked (due_at is infinity), else scheduled
-- (due_at is set), else ready.
CREATE TABLE workhorse.message (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    enqueued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    due_at timestamptz,
    claimed_at timestamptz,
    first_deferred_at timestamptz,
    consumer uuid,
    priority smallint NOT NULL DEFAULT 0,
    -- Deliveries that ended with the death of the process that held the message.
    losses integer NOT NULL DEFAULT 0,
    deferrals integer NOT NULL DEFAULT 0,
    redelivered boolean NOT NULL DEFAULT false,
    -- Set while the message runs apart from others, so that one more loss is surely its own doing.
    isolated boolean NOT NULL DEFAULT false,
    queue text NOT NULL,
    -- These three copy headers, and are null for messages that are not tasks.
    task text,
    task_id text,
    contract_version text,
    -- JSON: content_type, content_encoding, headers, properties, exchange, routing_key.
    -- Text, because json and jsonb refuse values that Celery allows in a header.
    envelope text NOT NULL,
    body bytea NOT NULL
) WITH (
    -- Every row dies within moments, so vacuum by count, whatever the backlog.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 2000,
    autovacuum_vacuum_cost_delay = 1,
    vacuum_index_cleanup = on,
    -- Truncation takes a lock that stalls every claim, for space that is about to be reused.
    vacuum_truncate = false,
    toast_tuple_target = 4080,
    toast.autovacuum_vacuum_scale_factor = 0,
    toast.autovacuum_vacuum_threshold = 2000,
    toast.vacuum_truncate = false
);
ALTER TABLE workhorse.message ALTER body SET STORAGE EXTERNAL, ALTER envelope SET STORAGE EXTERNAL;
-- A row is in exactly one of these three, so that no state slows the scan of another.
CREATE INDEX message_ready ON workhorse.message (queue, priority, id)
    WHERE consumer IS NULL AND due_at IS NULL;
CREATE INDEX message_scheduled ON workhorse.message (queue, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX message_claimed ON workhorse.message (consumer) WHERE consumer IS NOT NULL;
CREATE INDEX message_task_id ON workhorse.message (task_id) WHERE task_id IS NOT NULL;

CREATE TABLE workhorse.dead_letter (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    died_at timestamptz NOT NULL DEFAULT now(),
    enqueued_at timestamptz NOT NULL,
    priority smallint NOT NULL,
    queue text NOT NULL,
    task text,
    task_id text,
    contract_version text,
    -- failed, rejected, undecodable, unknown_task, killed_worker or unroutable.
    reason text NOT NULL,
    error text,
    traceback text,
    envelope text NOT NULL,
    body bytea NOT NULL
);
CREATE INDEX dead_letter_task_id ON workhorse.dead_letter (task_id);
CREATE INDEX dead_letter_died_at ON workhorse.dead_letter (died_at);

CREATE TABLE workhorse.revocation (
    task_id text PRIMARY KEY,
    revoked_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX revocation_revoked_at ON workhorse.revocation (revoked_at);

CREATE TABLE workhorse.result (
    task_id text PRIMARY KEY,
    -- Null, with no meta, in a row that only records who waits for a task that has stored nothing yet.
    state text,
    task text,
    attempt integer,
    -- Counts stores, so that a waiter can order what it hears and what it reads.
    revision integer NOT NULL DEFAULT 0,
    stored_at timestamptz,
    expires_at timestamptz,
    -- The notification channels of the processes that wait. With none, a store notifies nobody.
    waiters text[] NOT NULL DEFAULT '{}',
    content_type text,
    -- Celery's result document, as the result serializer wrote it.
    meta bytea
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
CREATE INDEX result_expires_at ON workhorse.result (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE workhorse.result_group (
    group_id text PRIMARY KEY,
    expires_at timestamptz,
    meta bytea NOT NULL
);
CREATE INDEX result_group_expires_at ON workhorse.result_group (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE workhorse.chord (
    group_id text PRIMARY KEY,
    -- open, succeeded or failed. An ended chord stays, so that a redelivered member cannot end it again.
    state text NOT NULL DEFAULT 'open',
    -- Null until the producer reaches the last member.
    size integer,
    added integer NOT NULL DEFAULT 0,
    returned integer NOT NULL DEFAULT 0,
    expires_at timestamptz NOT NULL,
    -- The header's shape, where it nests groups.
    header bytea,
    -- The body's signature, for when the last member is too damaged to carry it. Cleared at the end.
    body bytea
) WITH (fillfactor = 50);
CREATE INDEX chord_expires_at ON workhorse.chord (expires_at);

CREATE TABLE workhorse.chord_part (
    group_id text NOT NULL,
    task_id text NOT NULL,
    group_index integer,
    arrival integer NOT NULL,
    state text NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (group_id, task_id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- One immutable document for each version of each contract.
CREATE TABLE workhorse.contract_version (
    task text NOT NULL,
    version text NOT NULL,
    -- json, not jsonb, which would lose the order of a schema's properties.
    document json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (task, version)
);

-- Which version new calls are written in. A pin lives apart from what deploys set.
CREATE TABLE workhorse.contract_policy (
    task text PRIMARY KEY,
    -- Oldest first.
    versions text[] NOT NULL,
    deployed text NOT NULL,
    pinned text,
    -- {"payload": [keys], "result": [keys]}: all that any release has marked, in any version.
    sensitive json NOT NULL,
    -- Grows with every change, so that an enqueue can tell a producer that its cache is stale.
    -- It starts from the clock, so that a task that is forgotten and synced again repeats none.
    revision bigint NOT NULL DEFAULT extract(epoch FROM clock_timestamp()) * 1000000
);

-- What operators did.
CREATE TABLE workhorse.audit (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    actor text NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    detail json NOT NULL DEFAULT '{}'
);
-- None on `message`: each would slow every publish, claim and ack.
CREATE INDEX dead_letter_task ON workhorse.dead_letter (task, contract_version, id);
CREATE INDEX dead_letter_queue ON workhorse.dead_letter (queue, id);
