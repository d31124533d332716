"""Builds the last release from git, so that processes can run it beside the work tree's code."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.support.site import ROOT

COMMIT = "83057bd189297b5efa8496318369eef1953aa026"
VERSION = "0.1.0"


class NotInCheckout(Exception):
    """The message says how to get the release's commit."""


class Release(NamedTuple):
    # The commit's files.
    source: Path
    # Its wheel, unpacked. The libraries that it needs are those of the tests' environment.
    installed: Path

    @property
    def environment(self):
        """For a process that imports the release, and the tests' own modules from the work tree.

        It must not start in the work tree: Python searches the current folder first.
        """
        return {"PYTHONPATH": f"{self.installed}{os.pathsep}{ROOT}"}

    @property
    def schema_migrations(self):
        return sorted(self.installed.glob("celery_workhorse/store/migrations/*.sql"))


def build(folder, checkout=ROOT):
    _require_commit(checkout)
    release = Release(folder / "source", folder / "installed")
    # Without line-ending conversion, whatever the user's settings.
    archive = ["git", "-c", "core.autocrlf=false", "archive", "--output", folder / "source.zip", COMMIT]
    subprocess.run(archive, cwd=checkout, check=True)
    shutil.unpack_archive(folder / "source.zip", release.source)
    make_wheel = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    built = subprocess.run(make_wheel, cwd=release.source, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(release.installed)
    return release


def _require_commit(checkout):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=checkout, capture_output=True, text=True)

    if not shutil.which("git"):
        cause = "git is not on the PATH. Install it"
    elif not (checkout / ".git").exists():
        cause = f"{checkout} is not a git checkout. Get the project with `git clone`"
    elif (found := git("cat-file", "-e", f"{COMMIT}^{{commit}}")).returncode == 0:
        return
    elif git("rev-parse", "--is-shallow-repository").stdout.strip() == "true":
        cause = "this clone is shallow. Run `git fetch --unshallow`"
    else:
        cause = f"git cannot read it ({found.stderr.strip()}). Fetch the project's whole history"
    raise NotInCheckout(
        f"The last release is built from commit {COMMIT[:7]}, but {cause}, and run the tests again."
    )
