"""A project that was written against the last release works unchanged with this code."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.site import ROOT
from tests.upgrade import workload

pytestmark = pytest.mark.upgrade

THIS_CODE = {"PYTHONPATH": str(ROOT)}


def python(folder, environment, *arguments):
    # No server is in this folder. The demo sets a URL of its own.
    nowhere = {"DATABASE_URL": f"postgresql:///none?host={folder}"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | nowhere | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture
def project(release, tmp_path):
    project = shutil.copytree(release.source / "example_project", tmp_path / "project")
    loaded = python(project, THIS_CODE, "-c", "import celery_workhorse; print(celery_workhorse.__path__[0])")
    assert loaded.stdout == f"{ROOT / 'celery_workhorse'}\n"
    return project


def test_the_releases_demo_passes(project):
    done = python(project, THIS_CODE, "demo.py")
    assert done.returncode == 0, done.stdout
    assert "stored result: {'message_id': 'mail-2'}" in done.stdout


def test_the_examples_lock_file_still_passes_and_still_catches_an_edit(release, project):
    lock, folder = project / "contracts.lock", project / "release_2"
    check = ["-m", "celery", "-A", "shop", "workhorse", "contracts", "check", "--lock", lock]
    assert python(folder, release.environment, *check, "--update").returncode == 0
    written = lock.read_bytes()

    done = python(folder, THIS_CODE, *check)
    assert (done.returncode, lock.read_bytes()) == (0, written), done.stdout

    tasks = folder / "shop" / "tasks.py"
    tasks.write_text(tasks.read_text().replace('"order_id": {"type": "integer"}', '"order_id": True'))
    done = python(folder, THIS_CODE, *check)
    assert (done.returncode, "Version 1 of receipts.send differs" in done.stdout) == (1, True), done.stdout


def test_a_lock_file_with_a_model_and_with_plain_tasks_beside_it_still_passes(both):
    lock = both.folder / "contracts.lock"
    check = f"contracts check --lock '{lock}' --json"
    both.old.call(workload.commands, f"{check} --update")
    written = lock.read_text()

    assert '"login"' in written
    assert both.new.call(workload.commands, check)[check]["problems"] == []
    assert lock.read_text() == written
