"""Queues a task with release 1 and runs it with release 2. What it shows, it reads back and checks."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg
from celery import Celery

HERE = Path(__file__).parent
CELERY = [sys.executable, "-m", "celery"]
TOKEN = f"secret-{secrets.token_hex(8)}"


def step(title: str) -> None:
    print(f"\n{title}", flush=True)


def show(label: str, found: object, *, ok: bool) -> None:
    print(f"   {label}: {found}", flush=True)
    if not ok:
        sys.exit(f"That is not what should have happened ({label}).")


def expect(label: str, found: object, expected: object) -> None:
    show(label, found, ok=found == expected)


@contextlib.contextmanager
def running(*arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    # In a session of its own, so that Ctrl-C stops the worker first and the database second.
    with subprocess.Popen([*CELERY, *arguments], text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def checkout(release: int, *arguments: str) -> str:
    """The task's id, or the first line of the error."""
    command = [sys.executable, "-m", "shop.checkout", *arguments]
    done = subprocess.run(command, cwd=HERE / f"release_{release}", capture_output=True, text=True)
    return (done.stdout or done.stderr).partition("\n")[0]


def contracts(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [*CELERY, "-A", "shop", "workhorse", "contracts", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def break_a_task_without_a_contract(url: str, scratch: Path) -> None:
    step("2. Release 1 records its tasks in a lock file, and queues a refund. That task has no contract.")
    lock = ["--lock", str(scratch / "contracts.lock")]
    expect("exit code", contracts(HERE / "release_1", "check", *lock, "--update").returncode, 0)
    call = "from shop.refunds import issue_refund; print(issue_refund.delay(7, 5))"
    task_id = subprocess.check_output([sys.executable, "-c", call], cwd=HERE / "release_1", text=True)

    step("3. The refund's function is changed to take cents for euros. The check refuses that.")
    changed = shutil.copytree(HERE / "release_1", scratch / "changed", ignore=shutil.ignore_patterns("*.pyc"))
    refunds = changed / "shop" / "refunds.py"
    refunds.write_text(refunds.read_text().replace("euros", "cents"))
    refused = contracts(changed, "check", *lock)
    show("the check", refused.stdout.strip(), ok=refused.returncode == 1 and "scaffold" in refused.stdout)

    step("4. The command that it names prints a contract. Release 2 has that one, with its steps completed.")
    _, _, printed = contracts(changed, "scaffold", "refunds.issue", *lock).stdout.partition("\nCONTRACT = ")
    pasted = (HERE / "release_2" / "shop" / "refund_contract.py").read_text()
    expect("the same as refund_contract.py", printed == pasted.partition("\nCONTRACT = ")[2], True)

    step("5. The gate tries release 2 on what is queued, and a worker of release 2 runs the old call.")
    expect("the gate", contracts(HERE / "release_2", "check").stdout.strip(), "Safe to deploy. Tried 1 call.")
    worker = ["-A", "shop", "worker", "--pool=solo", "--without-mingle"]
    with running(*worker, cwd=HERE / "release_2", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        result = Celery(backend=url).AsyncResult(task_id.strip()).get(timeout=60)
    expect("its result", result, "refunded 500 cents for order 7")


def enqueue_with_release_1(database: psycopg.Connection[Any]) -> str:
    def orders_and_tasks() -> Any:
        counts = "SELECT (SELECT count(*) FROM orders), (SELECT count(task) FROM workhorse.message)"
        return database.execute(counts).fetchone()

    step("6. Release 1 takes an order, and queues a receipt, which has a contract, in the same transaction.")
    task_id = checkout(1, "ada@example.com", "1")
    queued = database.execute(
        "SELECT task_id, task, contract_version FROM workhorse.message WHERE task IS NOT NULL"
    ).fetchall()
    expect("queued (id, task, version)", queued, [(task_id, "receipts.send", "1")])

    step("7. A bad payload is refused in the caller, and nothing is written.")
    refusal = checkout(1, "not an address", "1")
    show(
        "error", refusal, ok=refusal.startswith("ContractValidationError") and "not an address" not in refusal
    )
    expect("orders and tasks", orders_and_tasks(), (1, 1))

    step("8. An order that rolls back takes its task with it.")
    refusal = checkout(1, "grace@example.com", "99")
    show("error", refusal, ok=refusal.startswith("CheckViolation"))
    expect("orders and tasks", orders_and_tasks(), (1, 1))
    return task_id


def run_with_release_2(database: psycopg.Connection[Any], url: str, task_id: str) -> None:
    step("9. A worker starts on release 2, whose function has a new argument in the middle.")
    client = Celery(backend=url)
    worker = ["-A", "shop", "worker", "--concurrency=2", "--without-mingle", "--loglevel=DEBUG"]
    with tempfile.TemporaryFile("w+") as file:
        with running(*worker, cwd=HERE / "release_2", stdout=file, stderr=file):
            old = client.AsyncResult(task_id)
            old.get(timeout=60)
            client.AsyncResult(checkout(2, "emmy@example.com", "1", "de")).get(timeout=60)
        file.seek(0)
        log = file.read()
    sent = database.execute("SELECT recipient, subject, access_token = %s FROM mail ORDER BY id", [TOKEN])
    first, second, third = sent.fetchall()
    expect(
        "the old task, migrated (to, subject, got its token)",
        first,
        ("ada@example.com", "Your order 1", True),
    )
    expect("a new task", third, ("emmy@example.com", "Ihre Bestellung 4", True))

    step("10. The provider's first answer had no message id. That result was refused, and the task retried.")
    retry = next((line.partition("retry: ")[2] for line in log.splitlines() if "retry: " in line), "")
    show("the worker's log", retry, ok="ContractValidationError" in retry and second == first)
    expect("retries", old.retries, 1)

    step("11. The handler got the token and returned another. Nobody else sees either.")
    expect("stored result", old.result, {"message_id": "mail-2"})
    stored = database.execute(
        "SELECT string_agg(encode(meta, 'escape'), '') FROM workhorse.result"
    ).fetchall()
    expect("secrets in the result table", stored[0][0].count("secret-"), 0)
    expect("tasks that the worker's log shows as succeeded", log.count("] succeeded in"), 2)
    expect(f"secrets in the worker's {len(log.splitlines())} lines of DEBUG log", log.count("secret-"), 0)


def show_the_schema_files(database: psycopg.Connection[Any], url: str) -> None:
    step(
        "12. Version 2 is a draft-07 file. It refers to common.json, which marks a voucher's code as secret."
    )
    [(document,)] = database.execute(
        "SELECT document FROM workhorse.contracts_view WHERE deployed AND task = 'receipts.send'"
    )
    expect("stored with it", list(document["payload"]["$defs"]), ["common.email", "common.voucher"])
    refusal = checkout(2, "not an address", "1", "de")
    show("a bad call", refusal, ok="/$defs/common.email/pattern" in refusal)
    [(code,)] = database.execute("SELECT voucher_code FROM mail WHERE voucher_code IS NOT NULL")
    expect("the handler got the code", code.startswith("secret-"), True)
    task_id = checkout(2, "mary@example.com", "1", "en")
    command = [*CELERY, "-b", url, "workhorse", "tasks", "show", task_id, "--json"]
    shown = json.loads(subprocess.check_output(command))
    expect("a queued voucher in `tasks show`", shown["call"]["payload"]["voucher"], {"percent": 10})


def kill_a_worker_after_its_commit(database: psycopg.Connection[Any], url: str) -> None:
    step("13. A task adds points with finish_on. Its worker is killed after the commit, before the ending.")
    result = Celery(broker=url, backend=url).send_task("points.add", ["ada@example.com", 10])
    worker = ["-A", "shop", "worker", "--pool=solo", "--without-mingle"]
    quiet = subprocess.DEVNULL
    options: dict[str, Any] = {"cwd": HERE / "release_2", "stdout": quiet, "stderr": quiet}
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted"
    with psycopg.connect(os.environ["DATABASE_URL"]) as blocker, running(*worker, **options) as first:
        # This holds up the ending of this task alone.
        blocker.execute("INSERT INTO workhorse.result (task_id) VALUES (%s)", [result.id])
        while first.poll() is None and not database.execute(waiting).fetchone():
            time.sleep(0.05)
        first.kill()
        database.execute(f"SELECT pg_terminate_backend(pid, 10000) FROM ({waiting}) blocked")
        blocker.rollback()
    expect("the task, with its worker dead", result.state, "PENDING")
    # So that the demo need not wait half a minute for the dead worker's lease to run out.
    database.execute("UPDATE workhorse.consumer SET expires_at = now()")
    with running(*worker, **options):
        expect("its result, from another worker", result.get(timeout=60), 10)
    expect("the points, added once", database.execute("SELECT balance FROM points").fetchall(), [(10,)])


def deploy_during_an_export(database: psycopg.Connection[Any], url: str) -> None:
    step("14. A worker gets SIGTERM in the middle of an export. The next one goes on from its checkpoint.")
    result = Celery(broker=url, backend=url).send_task("visits.export", ["march"])
    worker = ["-A", "shop", "worker", "--pool=solo", "--without-mingle"]
    quiet = subprocess.DEVNULL
    options: dict[str, Any] = {"cwd": HERE / "release_2", "stdout": quiet, "stderr": quiet}
    with running(*worker, **options) as first:
        while first.poll() is None and result.state == "PENDING":
            time.sleep(0.02)
    show("the task, with no worker", f"{result.state} {result.info}", ok=result.state == "PROGRESS")
    with running(*worker, **options):
        result.get(timeout=60)
    attempts = database.execute(
        "SELECT outcome FROM workhorse.attempts_view WHERE task_id = %s ORDER BY finished_at", [result.id]
    )
    expect("its attempts", [outcome for (outcome,) in attempts], ["interrupted", "succeeded"])
    rows = database.execute("SELECT count(*), count(DISTINCT visit) FROM exported").fetchone()
    expect("rows exported, and different ones", rows, (3000, 3000))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    step("1. `celery workhorse devdb` starts a private PostgreSQL.")
    with running("workhorse", "devdb", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as devdb:
        assert devdb.stdout and devdb.stderr  # noqa: PT018
        url = devdb.stdout.readline().strip() or sys.exit(devdb.stderr.read())
        os.environ.update(DATABASE_URL=url.replace("workhorse://", "postgresql://"), MAIL_TOKEN=TOKEN)
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as database:
            version = database.info.server_version // 10000
            show(f"PostgreSQL {version}", url, ok=version >= 15)
            database.execute((HERE / "schema.sql").read_bytes())
            with tempfile.TemporaryDirectory() as scratch:
                break_a_task_without_a_contract(url, Path(scratch))
            run_with_release_2(database, url, enqueue_with_release_1(database))
            show_the_schema_files(database, url)
            kill_a_worker_after_its_commit(database, url)
            deploy_during_an_export(database, url)
    step("15. The workers and the database have stopped.")
    expect("the database's exit code", devdb.returncode, 0)


if __name__ == "__main__":
    main()
