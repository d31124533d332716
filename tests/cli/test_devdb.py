import signal
import subprocess
import sys
from pathlib import Path

import pytest

from celery_workhorse.db.url import connection_parameters


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_a_url_that_works_and_cleans_up_at_a_signal(number):
    celery = [sys.executable, "-m", "celery"]
    with subprocess.Popen([*celery, "workhorse", "devdb"], stdout=subprocess.PIPE, text=True) as devdb:
        try:
            url = devdb.stdout.readline().strip()
            migrated = subprocess.check_output([*celery, "-b", url, "workhorse", "migrate"], text=True)
        finally:
            devdb.send_signal(number)
    assert "is now at version" in migrated
    assert devdb.returncode == 0
    assert not Path(connection_parameters(url)["host"]).exists()
