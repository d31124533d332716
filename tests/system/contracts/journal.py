"""What handlers in other processes were called with."""

import pickle
from pathlib import Path


def note(app, name, value):
    with (Path(app.conf.test_folder) / "journal").open("ab", buffering=0) as journal:
        journal.write(pickle.dumps((name, value)).hex().encode() + b"\n")


def noted(site, name):
    path = site.folder / "journal"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    entries = (pickle.loads(bytes.fromhex(line.decode())) for line in lines)
    return [value for key, value in entries if key == name]
