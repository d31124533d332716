"""The plugin, as pytest finds it in somebody else's project."""

import subprocess
import sys

SHOP = """
from celery import Celery, shared_task

app = Celery(broker="memory://")

@shared_task
def add(a, b):
    return a + b
"""

USING = """
import pytest
from shop import add

@pytest.mark.parametrize("round", [1, 2])
def test_each_test_has_its_own_database(workhorse, round):
    assert workhorse.enqueued() == []
    result = add.delay(1, round)
    workhorse.assert_enqueued(add, b=round)
    workhorse.drain()
    assert result.get(timeout=30) == 1 + round
    add.delay(0, 0)

def test_wrongly(workhorse):
    workhorse.assert_enqueued(add)
"""

UNRELATED = """
import sys

def test_nothing_is_loaded():
    assert not {"celery", "kombu", "psycopg", "jsonschema"} & sys.modules.keys()
    assert {name for name in sys.modules if name.startswith("celery_workhorse.")} == {
        "celery_workhorse.testing", "celery_workhorse.testing.plugin"
    }
"""


def run(folder, *arguments, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def test_the_fixtures_need_no_set_up(tmp_path):
    report = run(tmp_path, "-m", "pytest", "-Werror", shop=SHOP, test_shop=USING).stdout
    assert "1 failed, 2 passed" in report, report
    assert "Expected 1 of shop.add, found 0. Enqueued: nothing" in report


def test_a_project_that_does_not_use_them_loads_nothing(tmp_path):
    report = run(tmp_path, "-m", "pytest", "-Werror", test_unrelated=UNRELATED).stdout
    assert "1 passed" in report, report


def test_pytest_does_not_warn_when_kombu_has_imported_the_package_first(tmp_path):
    # What pytest does for each package of an installed wheel that has a plugin.
    conftest = "import pytest; pytest.register_assert_rewrite('celery_workhorse')"
    script = "import kombu.serialization, pytest; pytest.main(['-Werror'])"
    done = run(tmp_path, "-c", script, conftest=conftest, test_one="def test_one(): pass")
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    assert "warning" not in done.stdout
