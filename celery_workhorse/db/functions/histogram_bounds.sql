-- The upper bounds of the histograms' buckets, in seconds. One more bucket holds all that is longer.
CREATE OR REPLACE FUNCTION workhorse.histogram_bounds()
RETURNS float8[] LANGUAGE sql IMMUTABLE AS $$
    SELECT '{0.001,0.005,0.01,0.025,0.05,0.075,0.1,0.25,0.5,0.75,1,2.5,5,7.5,10,30,60,300,900,3600}'::float8[]
$$;
