"""Nothing public goes, changes or appears unnoticed. ``tools/surface/`` has the listing and its rules."""

import re

import pytest

from tests.support.site import ROOT
from tools import surface
from tools.surface import from_code


@pytest.fixture(scope="module")
def found(shared_site):
    return surface.collect(shared_site.url)


def test_everything_listed_still_works_as_listed(found):
    breaks = surface.breaks(surface.read(), found)
    assert not breaks, "\n".join(["Programs may rely on these:", *breaks])


def test_everything_public_is_listed(found):
    additions = surface.additions(surface.read(), found)
    assert not additions, "\n".join(["If these are meant to be public, run `make surface`:", *additions])


def test_the_listing_holds_all_of_the_last_release(release, database_url):
    released = surface.collect(database_url, release.environment)
    assert "python celery_workhorse.Contract" in released
    # The changelog says so, and tests/upgrade/ shows that stored failures still raise these classes.
    moved = {line.replace("celery_workhorse.store.errors", "celery_workhorse.db.errors") for line in released}
    assert sorted(moved - surface.read()) == []


def test_every_module_of_the_reference_is_read():
    named = re.findall(r"^\| `(celery_workhorse[\w.]*)` \|", (ROOT / "docs/reference.md").read_text(), re.M)
    assert "celery_workhorse.testing" in named
    assert set(named) - from_code.MODULES.keys() == set()


def test_every_setting_is_in_the_reference(found):
    names = {line.removeprefix("setting ") for line in found if line.startswith("setting ")}
    reference = (ROOT / "docs/reference.md").read_text()
    assert "workhorse_defer_seconds" in names
    assert {name for name in names if f"`{name}`" not in reference} == set(), (
        "Describe it there. If it is no setting, add it to _NOT_SETTINGS in tools/surface/from_code.py, "
        "and keep it out of the listing."
    )


def facts(function):
    return set(from_code.describe("python f", function))


LISTED = facts(lambda a, b=1, *, c=2: None)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (lambda a, b=1: None, "c by keyword"),
        (lambda a, renamed=1, *, c=2: None, "b by keyword"),
        (lambda a, new=0, b=1, *, c=2: None, "b at position 2"),
        (lambda a, *, b=1, c=2: None, "b at position 2"),
        (lambda a, /, b=1, *, c=2: None, "a by keyword"),
        (lambda a, b=5, *, c=2: None, "b defaults to 1"),
        (lambda a, b=1, *, c=2, new: None, "new is required"),
    ],
)
def test_an_incompatible_signature_is_a_break_even_after_the_listing_is_updated(tmp_path, changed, cause):
    listing = tmp_path / "listing.txt"
    listing.write_text("\n".join(LISTED))
    surface.add(facts(changed), listing)

    assert surface.read(listing) >= LISTED
    assert f"python f: {cause}" in "\n".join(surface.breaks(surface.read(listing), facts(changed)))


@pytest.mark.parametrize(
    "changed",
    [lambda a, b=1, new=0, *, c=2: None, lambda a=0, b=1, *, c=2: None, lambda a, b=1, c=2: None],
)
def test_a_compatible_signature_is_only_an_addition(changed):
    assert surface.breaks(LISTED, facts(changed)) == []
    assert surface.additions(LISTED, facts(changed))
