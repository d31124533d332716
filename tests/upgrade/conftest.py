import contextlib

import pytest

from tests.support import last_release
from tests.upgrade.deployment import Releases


@pytest.fixture(scope="session", params=last_release.RELEASES, ids=lambda released: released.version)
def any_release(request, release, tmp_path_factory):
    if request.param == release.released:
        return release
    return last_release.build(tmp_path_factory.mktemp("release"), request.param)


@pytest.fixture
def both(release, database_url, tmp_path):
    with contextlib.closing(Releases(release, database_url, tmp_path)) as both:
        yield both
