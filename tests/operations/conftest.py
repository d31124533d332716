import pytest

from celery_workhorse import sync_contracts
from tests.support.operating import url_only
from tests.system.operators.releases import MODULE


@pytest.fixture
def app(site):
    app = site.app(MODULE, release="two")
    sync_contracts(app)
    return app


@pytest.fixture
def old(site, app):
    return site.app(MODULE, release="one")


@pytest.fixture
def console(site, app):
    return url_only(site)
