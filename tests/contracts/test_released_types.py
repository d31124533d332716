import shutil
from pathlib import Path

from celery_workhorse.operations.gate import lockfile
from tests.contracts import released_types

LOCKED = Path(released_types.__file__).with_suffix(".lock.json")


def test_types_that_the_first_release_locked_are_the_same_versions_and_the_file_stays_as_it_is(tmp_path):
    app, path = released_types.build(), Path(shutil.copy(LOCKED, tmp_path))
    assert lockfile.check(app, path).problems == []
    assert path.read_text() == LOCKED.read_text()

    # An update adds the functions' parameters after the versions, and alters no line of those.
    lockfile.update(app, path)
    versions, _, signatures = path.read_text().partition(',\n  "signatures": ')
    assert signatures
    assert versions + "\n}\n" == LOCKED.read_text()
