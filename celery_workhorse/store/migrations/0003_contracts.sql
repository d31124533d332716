-- One immutable document for each version of each contract.
CREATE TABLE workhorse.contract_version (
    task text NOT NULL,
    version text NOT NULL,
    document json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (task, version)
);

-- Which version new calls are written in. A pin lives apart from what deploys set.
CREATE TABLE workhorse.contract_policy (
    task text PRIMARY KEY,
    deployed text NOT NULL,
    pinned text,
    -- Grows with every change, so that an enqueue can tell a producer that its cache is stale.
    revision bigint NOT NULL DEFAULT 1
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
