-- A worker that was frozen or cut off could come back and renew a lease that has run out. Under a new id the
-- lease is out of its reach, and the next worker takes back its claims as usual.
-- The queue stands still, so this must not read the whole table, whatever the statistics say.
SET LOCAL enable_seqscan = off;
SET LOCAL jit = off;
WITH older AS (
    SELECT id, gen_random_uuid() AS new_id FROM workhorse.consumer c
    WHERE coalesce(to_jsonb(c) -> 'package_version', '[0, 0]') < to_jsonb('{oldest}'::integer[])
), leases AS (
    UPDATE workhorse.consumer c SET id = new_id FROM older WHERE c.id = older.id
)
UPDATE workhorse.message m SET consumer = (SELECT new_id FROM older WHERE older.id = m.consumer)
WHERE consumer = ANY (ARRAY(SELECT id FROM older));
SET LOCAL enable_seqscan TO DEFAULT;
