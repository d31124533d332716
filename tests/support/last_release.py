"""Builds the last release, or an earlier one, from git, so that processes can run it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.support.site import ROOT


class Released(NamedTuple):
    version: str
    commit: str
    schema_version: int


# Every release whose stored data must still open, oldest first.
RELEASES = [
    Released("0.1.0", "83057bd189297b5efa8496318369eef1953aa026", 4),
    Released("0.2.0", "1d037313d60979ec92bfdb483bd53fd6ab37d2fe", 26),
]
LAST = RELEASES[-1]


class NotInCheckout(Exception):
    """The message says how to get the release's commit."""


class Release(NamedTuple):
    released: Released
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


def build(folder, released=LAST, checkout=ROOT):
    commit = released.commit
    _require_commit(released, checkout)
    release = Release(released, folder / "source", folder / "installed")
    # Without line-ending conversion, whatever the user's settings.
    archive = ["git", "-c", "core.autocrlf=false", "archive", "--output", folder / "source.zip", commit]
    subprocess.run(archive, cwd=checkout, check=True)
    shutil.unpack_archive(folder / "source.zip", release.source)
    make_wheel = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    built = subprocess.run(make_wheel, cwd=release.source, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(release.installed)
    return release


def _require_commit(released, checkout):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=checkout, capture_output=True, text=True)

    if not shutil.which("git"):
        cause = "git is not on the PATH. Install it"
    elif not (checkout / ".git").exists():
        cause = f"{checkout} is not a git checkout. Get the project with `git clone`"
    elif (found := git("cat-file", "-e", f"{released.commit}^{{commit}}")).returncode == 0:
        return
    elif git("rev-parse", "--is-shallow-repository").stdout.strip() == "true":
        cause = "this clone is shallow. Run `git fetch --unshallow`"
    else:
        cause = f"git cannot read it ({found.stderr.strip()}). Fetch the project's whole history"
    raise NotInCheckout(
        f"Release {released.version} is built from commit {released.commit[:7]}, but {cause}, "
        "and run the tests again."
    )
