"""Runs the manual's Python blocks. ``tests/support/examples.py`` has the rules."""

import multiprocessing
import re

import click
import pytest

from celery_workhorse.cli import workhorse
from tests.support import examples
from tests.support.site import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Saves each example a second of imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["celery.app.base", "celery.worker", "jsonschema", "psycopg", "pytest"])


@pytest.fixture
def run(request, tmp_path, database_url):
    def run(example):
        redis_url = request.getfixturevalue("redis_url") if example.mentions("redis://") else None
        process = processes.Process(target=examples.run, args=(example, tmp_path, database_url, redis_url))
        process.start()
        process.join(150)
        exit_code = process.exitcode
        process.kill()
        return exit_code, (tmp_path / "output").read_text()

    return run


@pytest.mark.parametrize("example", [one for page in PAGES for one in examples.examples_in(page)], ids=str)
def test_the_manuals_code_runs(example, run):
    exit_code, output = run(example)
    assert exit_code == 0, output


def test_a_wrong_block_fails_at_its_line_in_the_page(tmp_path, run):
    page = tmp_path / "page.md"
    page.write_text("""\
```python
from celery import Celery

app = Celery(broker="workhorse://app@db/shop", backend="workhorse://app@db/shop")
@app.task
def add(a, b): return a + b
```
Some words.
```python
assert add.delay(1, 2).get(timeout=60) == 3
assert add.delay(2, 2).get(timeout=60) == 5
```
""")
    (example,) = examples.examples_in(page)
    exit_code, output = run(example)
    assert exit_code == 1
    assert 'page.md", line 11' in output


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_the_pages_leads_somewhere():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    ]
    assert any(anchor for _, _, anchor in links)
    assert [
        f"{page.name} links to {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ] == []


def test_the_readmes_table_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)\)", table)) == {page.name for page in PAGES[1:]}


def unknown_words(words):
    """The subcommands and flags among these that ``celery workhorse`` does not have."""
    command, unknown = workhorse, []
    for word in words:
        if word.startswith("--"):
            flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
            unknown += [] if word in flags else [word]
        elif isinstance(command, click.Group):
            command = command.get_command(click.Context(command), word)
            if command is None:
                return [word]
    return unknown


def test_every_command_in_a_shell_block_exists_with_its_flags():
    lines = [
        line
        for page in PAGES
        for block in re.findall(r"(?s)```(?:sh|console)\n(.*?)```", page.read_text())
        for line in re.findall(r"\bcelery (?:.* )?workhorse (.+)", block)
        # Not the synopsis.
        if "COMMAND" not in line
    ]
    assert "devdb" in lines
    assert unknown_words(["tasks", "list", "--colour"]) == ["--colour"]
    assert {line: unknown for line in lines if (unknown := unknown_words(line.split()))} == {}
