"""Reading the totals and the counters of attempts."""
