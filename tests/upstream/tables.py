"""Every row of the tables of patches."""

from celery_workhorse.patches import broker, contracts, transactions

ALL = list(
    {id(patch): patch for table in (contracts, broker, transactions) for patch in table.PATCHES}.values()
)
