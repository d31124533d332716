import pytest


@pytest.fixture
def redis_site(redis_url, site):
    site.settings.update(broker_url=redis_url, result_backend=redis_url)
    return site


@pytest.fixture(params=["site", "redis_site"])
def anywhere(request):
    return request.getfixturevalue(request.param)
