"""The public surface, as one fact on each line of ``listing.txt``.

A line is ``KIND NAME`` or ``KIND NAME: DETAIL``. Most lines are promises, and it is a break when one goes.
A line that ends in "is required" is a demand on the caller: it may go, but not appear for a listed name.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

LISTING = Path(__file__).with_name("listing.txt")

_ROOT = Path(__file__).parents[2]
_HEADER = "# The public surface. `make surface` adds what is new. A line of a release is never removed.\n"
_REQUIRED = " is required"


def collect(url, environment=None):
    """The surface of the work tree's code, or of the code that ``environment`` puts first on the path.

    ``url`` names an empty database.
    """
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", "tools.surface.collect", url, "facts"],
            cwd=folder,
            env=os.environ | (environment or {"PYTHONPATH": str(_ROOT)}),
            capture_output=True,
            text=True,
            timeout=150,
        )
        if done.returncode:
            raise RuntimeError(f"Could not collect the public surface:\n{done.stderr}")
        return set(Path(folder, "facts").read_text("utf-8").splitlines())


def read(path=LISTING):
    return {line for line in path.read_text("utf-8").splitlines() if line and not line.startswith("#")}


def breaks(listed, found):
    """What a program that was written against ``listed`` would stumble over."""
    gone = (f"gone or changed: {line}" for line in listed - found if not line.endswith(_REQUIRED))
    return sorted([*gone, *(f"newly required: {line}" for line in _new_demands(listed, found))])


def additions(listed, found):
    return sorted(found - listed - _new_demands(listed, found))


def add(found, path=LISTING):
    """Lists what is new, and returns that. Never removes a line, and never lists a break."""
    listed = read(path)
    added = additions(listed, found)
    lines = sorted([*listed, *added], key=lambda line: line.partition(": "))
    path.write_text(_HEADER + "".join(f"{line}\n" for line in lines), "utf-8")
    return added


def _new_demands(listed, found):
    return {line for line in found - listed if line.endswith(_REQUIRED) and line.partition(": ")[0] in listed}
