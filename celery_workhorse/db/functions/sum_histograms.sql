CREATE AGGREGATE workhorse.sum_histograms(bigint[]) (SFUNC = workhorse.add_histograms, STYPE = bigint[]);
