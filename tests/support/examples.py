"""Finding and running the Python blocks of the manual.

A block that makes a ``Celery`` app starts an example, and later blocks of the page continue it. Each
example gets a process, a folder and a database of its own. A block whose first line is a comment such as
``# tasks.py`` is saved as that file, for the rest of the page, and imported. One that defines tests is run
by pytest. URLs are replaced by those of the test's servers, and a worker starts when a result is awaited.
"""

import contextlib
import importlib
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from celery import Celery

from celery_workhorse.db.url import connection_parameters
from tests.support import libpq_url

_BLOCK = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# ([\w/]+\.py)\b")
_URL = re.compile(r"""(?<=["'])(workhorse|postgresql(?:\+\w+)?|redis)://[^"'\s]*""")
_VARIABLES = {"host": "PGHOST", "port": "PGPORT", "user": "PGUSER", "dbname": "PGDATABASE"}


class Block(NamedTuple):
    line: int
    code: str

    @property
    def file_name(self):
        named = _FILE_NAME.match(self.code)
        return named and named[1]


class Example(NamedTuple):
    page: Path
    earlier: list[Block]
    blocks: list[Block]

    def __str__(self):
        return f"{self.page.name}:{self.blocks[0].line}"

    def mentions(self, text):
        return any(text in block.code for block in self.blocks)


def examples_in(page):
    text = page.read_text("utf-8")
    examples, seen = [], []
    for found in _BLOCK.finditer(text):
        block = Block(text.count("\n", 0, found.start(2)) + 1, textwrap.dedent(found[2]))
        if not examples or re.search(r"\bCelery\(", block.code):
            examples.append(Example(page, list(seen), []))
        examples[-1].blocks.append(block)
        seen.append(block)
    return examples


def run(example, folder, database_url, redis_url):
    """The body of the example's process. Its output goes to the file ``output``."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    with open("output", "wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(
        {_VARIABLES[name]: value for name, value in connection_parameters(database_url).items()}
    )
    os.environ["WORKHORSE_URL"] = database_url
    if not example.mentions("://"):
        # Celery's default is a broker on this machine that is not the test's.
        os.environ["CELERY_BROKER_URL"] = database_url

    def with_real_urls(block):
        urls = {"workhorse": database_url, "redis": redis_url}
        by_scheme = libpq_url(database_url).removeprefix("postgresql")
        return _URL.sub(lambda found: urls.get(found[1]) or found[1] + by_scheme, block.code)

    for block in example.earlier:
        if block.file_name:
            _save(block.file_name, with_real_urls(block))
    with contextlib.ExitStack() as workers:
        _start_workers_on_demand(workers)
        namespace = {"__name__": "example", "__file__": str(folder / "example.py")}
        for block in example.blocks:
            _forget_tasks(namespace, re.findall(r'name="([^"]+)"', block.code))
            _run_block(example.page, block, with_real_urls(block), namespace)
        if isinstance(namespace.get("app"), Celery):
            # Celery defines tasks lazily, and only that checks a contract against its function.
            namespace["app"].finalize()


def _forget_tasks(namespace, names):
    """Celery ignores a second task of one name, which a page uses to show the next release."""
    if names and isinstance(namespace.get("app"), Celery):
        for name in names:
            namespace["app"].tasks.pop(name, None)


def _run_block(page, block, code, namespace):
    if re.search(r"^def test_", code, re.MULTILINE):
        import pytest

        name = block.file_name or f"test_line_{block.line}.py"
        _save(name, code)
        assert pytest.main([name, "-q", "-p", "no:cacheprovider", "--basetemp=temporary"]) == 0
    elif block.file_name:
        _save(block.file_name, code)
        if block.file_name != "conftest.py":
            module = block.file_name.removesuffix(".py").replace("/", ".")
            sys.modules.pop(module, None)
            imported = vars(importlib.import_module(module))
            namespace.update({name: value for name, value in imported.items() if not name.startswith("__")})
    else:
        # Padded, so that a traceback gives the line in the page.
        exec(compile("\n" * (block.line - 1) + code, page, "exec"), namespace)


def _save(name, code):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(code, "utf-8")
    importlib.invalidate_caches()


def _start_workers_on_demand(workers):
    from celery.contrib.testing.worker import start_worker
    from celery.result import AsyncResult, ResultSet

    from celery_workhorse import aio

    served = set()

    def with_a_worker(wait):
        def get(result, *args, **kwargs):
            if result.app not in served and not result.ready():
                served.add(result.app)
                workers.enter_context(start_worker(result.app, perform_ping_check=False, shutdown_timeout=60))
            return wait(result, *args, **kwargs)

        return get

    AsyncResult.get = with_a_worker(AsyncResult.get)
    ResultSet.get = with_a_worker(ResultSet.get)
    aio.get = with_a_worker(aio.get)
