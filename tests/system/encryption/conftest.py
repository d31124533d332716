from tests.system.contracts.conftest import anywhere, redis_site

__all__ = ["anywhere", "redis_site"]
