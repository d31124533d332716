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
