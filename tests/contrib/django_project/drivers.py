import importlib
import sys

import psycopg


def use_psycopg2():
    """Django prefers psycopg 3, so that is hidden while Django's backend loads."""
    sys.modules["psycopg"] = None
    try:
        importlib.import_module("django.db.backends.postgresql.base")
    finally:
        sys.modules["psycopg"] = psycopg
