import pytest

from celery_workhorse import sync_contracts
from tests.system.operators.releases import MODULE


@pytest.fixture
def app(site):
    app = site.app(MODULE)
    sync_contracts(app)
    return app
