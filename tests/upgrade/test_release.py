"""What the other tests take for a release really is that."""

import os
import subprocess
import sys

import pytest

from tests.support import last_release
from tests.support.site import ROOT

pytestmark = pytest.mark.upgrade


def git(*arguments, cwd=ROOT):
    return subprocess.check_output(["git", *map(str, arguments)], cwd=cwd, text=True)


def test_the_build_has_the_commits_files_and_no_others(any_release):
    release = any_release
    listed = git("ls-tree", "-r", release.released.commit, "celery_workhorse").splitlines()
    committed = {path: digest for _, _, digest, path in map(str.split, listed)}
    files = [
        path
        for path in (release.installed / "celery_workhorse").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    ]
    digests = git("hash-object", "--no-filters", *files).split()

    assert "celery_workhorse/__init__.py" in committed
    assert (
        dict(zip((str(path.relative_to(release.installed)) for path in files), digests, strict=True))
        == committed
    )


def test_an_old_process_loads_the_build_and_its_entry_points(any_release, tmp_path):
    release = any_release
    script = """
from importlib import metadata
import celery_workhorse
(command,) = metadata.entry_points(group="celery.commands", name="workhorse")
print(celery_workhorse.__file__, command.dist.locate_file(""), command.dist.version, sep="\\n")
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | release.environment, text=True
    )
    assert printed.splitlines() == [
        str(release.installed / "celery_workhorse" / "__init__.py"),
        str(release.installed),
        release.released.version,
    ]


@pytest.mark.usefixtures("release")
def test_a_copy_without_the_releases_commit_is_told_how_to_get_it(tmp_path):
    with pytest.raises(last_release.NotInCheckout, match=r"not a git checkout.*git clone"):
        last_release.build(tmp_path, checkout=tmp_path)
    git("clone", "--quiet", "--depth=1", "--no-checkout", ROOT.as_uri(), tmp_path / "shallow")
    with pytest.raises(last_release.NotInCheckout, match=r"shallow.*git fetch --unshallow"):
        last_release.build(tmp_path, checkout=tmp_path / "shallow")
