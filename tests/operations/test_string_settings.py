"""A server on which a backslash in an SQL string begins an escape."""

from celery_workhorse import Contract, ContractTask, Version
from celery_workhorse.db.database import Database
from tests.support.operating import Console, wait_for_dead_letters

MODULE = __name__


def register(app):
    @app.task(name="plain")
    def plain(value=None):
        raise ValueError("C:\\orders is full")

    @app.task(name="issue", base=ContractTask, contract=Contract(Version(1, sensitive_result_keys=["pin"])))
    def issue():
        return {"pin": "1234"}

    @app.task(name="secret", base=ContractTask, contract=Contract(Version(1, sensitive_payload_keys=["pin"])))
    def secret(pin):
        raise ValueError("C:\\orders is full")


def test_the_commands_answer_alike_without_standard_conforming_strings(site):
    app = site.app(MODULE)
    worker = site.worker(MODULE, "--pool=solo")
    failed = app.tasks["plain"].delay()
    app.tasks["secret"].delay("1234")
    # Only its message says that it has sensitive keys.
    (app.tasks["issue"].s() | app.tasks["plain"].s()).delay()
    wait_for_dead_letters(site, 3)
    worker.stop()
    ((database,),) = site.query("SELECT current_database()")

    def answers(setting):
        site.query(f"ALTER DATABASE {database} SET standard_conforming_strings = {setting}")
        Database.close_all()
        console = Console(app)
        assert failed.id in console("dead", "list", "--text", "C:\\orders")
        return [
            console(*words.split(), "--json")
            for words in (
                "dead list",
                "dead list --text full",
                "dead list --text raised",
                "dead list --error ValueError",
                f"dead show {failed.id}",
                f"tasks show {failed.id}",
                "tasks list --state failed",
                "contracts show secret 1",
                "queues list",
            )
        ]

    assert answers("on") == answers("off")
