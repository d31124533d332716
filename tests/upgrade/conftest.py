import contextlib

import pytest

from tests.upgrade.deployment import Releases


@pytest.fixture
def both(release, database_url, tmp_path):
    with contextlib.closing(Releases(release, database_url, tmp_path)) as both:
        yield both
