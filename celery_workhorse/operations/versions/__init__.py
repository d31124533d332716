"""The stored versions of contracts: pins, rollbacks, and what still uses a version."""
