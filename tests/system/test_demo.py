import os
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.site import ROOT


@pytest.fixture
def run_demo():
    """Also checks that the run leaves no file and no process behind."""

    def run(project):
        with tempfile.TemporaryDirectory() as scratch:
            # Under root, the server runs as nobody.
            os.chmod(scratch, 0o755)
            environment = {**os.environ, "TMPDIR": scratch}
            command = [sys.executable, project / "demo.py"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert os.listdir(scratch) == []
        environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
        assert not any(found.get("TMPDIR") == scratch for found in environments)
        return done

    return run


def test_the_demo_passes(run_demo):
    done = run_demo(ROOT / "example_project")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "its result: refunded 500 cents for order 7" in done.stdout
    assert "stored result: {'message_id': 'mail-2'}" in done.stdout
    assert "the points, added once: [(10,)]" in done.stdout
    assert "its attempts: ['interrupted', 'succeeded']" in done.stdout
    assert "a queued voucher in `tasks show`: {'percent': 10}" in done.stdout


@pytest.mark.packaging
def test_the_demo_fails_when_a_step_differs(run_demo, tmp_path):
    project = shutil.copytree(ROOT / "example_project", tmp_path / "project")
    for tasks in project.glob("release_*/shop/tasks.py"):
        tasks.write_text(tasks.read_text().replace('sensitive_result_keys=["unsubscribe_token"],', ""))
    done = run_demo(project)
    assert done.returncode == 1
    assert "should have happened (stored result)" in done.stderr
