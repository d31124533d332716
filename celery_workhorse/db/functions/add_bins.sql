-- Only the bins that are filled are stored, each as its count times 65536 plus its number.
-- Adds up such values, given with commas between them: no aggregate joins arrays as quickly as string_agg joins text.
CREATE FUNCTION workhorse.add_bins(listed text)
RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT sum(one >> 16)::bigint << 16 | (one & 65535)
        FROM unnest(array_remove(string_to_array(listed, ','), '')::bigint[]) one GROUP BY one & 65535);
END $$;
