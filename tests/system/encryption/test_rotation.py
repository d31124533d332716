"""``keys list``, ``keys rotate``, and a whole rotation while tasks flow."""

import contextlib
import itertools
import json
import threading

import psycopg
import pytest
from celery import chord, group

from celery_workhorse.encryption.keyring import Keyring
from tests.support import libpq_url, wait_until
from tests.support.operating import Console, dead_letter, url_only
from tests.support.site import build_app
from tests.system.contracts.journal import noted
from tests.system.encryption.tasks import (
    MODULE,
    NEW_KEY,
    OLD_KEY,
    TYPED,
    keys,
    received,
    secret,
    wait_for_routes,
)

OLD, NEW = Keyring.of(build_app(None, keys(OLD_KEY, NEW_KEY))).ids


def stored_under(console):
    listing = console.json("keys", "list")
    counts = {key["key_id"]: key["stored"] for key in listing["keys"]} | {"plain": listing["plain"]}
    found = {
        name: {kind: count for kind, count in stored.items() if count} for name, stored in counts.items()
    }
    return {name: stored for name, stored in found.items() if stored}


def everything_stored(site):
    columns = {
        "message": "envelope, body",
        "dead_letter": "envelope, body",
        "chord": "body",
        "chord_part": "value",
        "finish_record": "result",
    }
    return str([site.query(f"SELECT {names} FROM workhorse.{table}") for table, names in columns.items()])


def fill_every_table(site, name, **settings):
    """Leaves secrets in messages, a dead letter, an open chord and a record. Returns their routes."""
    tasks = site.app(MODULE, **settings).tasks
    later = {"queue": "later"}

    def own(word):
        return f"{name}_{word}", secret(f"{name}_{word}")

    dead_letter(site, tasks["use"].apply_async(own("dead"), **later))
    tasks["versioned"].apply_async(own("downgraded"), serializer="msgpack", compression="gzip", **later)
    tasks["use"].starmap([own("mapped")]).apply_async(**later)
    members = [tasks["issue"].s(own("part")[0]), tasks["plain"].s().set(**later)]
    chord(members, tasks["receive"].s() | tasks["step"].s(*own("body"))).delay()
    (tasks["finishes"].s(own("record")[0], then_wait=True) | tasks["receive"].s()).delay()
    worker = site.worker(MODULE, "--pool=solo", "--prefetch-multiplier=1", **settings)
    wait_until(lambda: own("record")[0] in noted(site, "finished"))
    worker.kill()
    # So that the next worker of this function does not take it.
    site.query("UPDATE workhorse.message SET queue = 'later' WHERE task = 'finishes'")
    site.query("UPDATE workhorse.consumer SET expires_at = now()")
    return [own(word)[0] for word in ("dead", "downgraded", "mapped", "part", "body", "record")]


def test_all_that_is_stored_is_listed_and_moves_to_the_newest_key(site):
    site.settings["accept_content"] = ["json", "msgpack"]
    routes = [*fill_every_table(site, "plain"), *fill_every_table(site, "old", **keys(OLD_KEY))]
    site.query(
        "SELECT workhorse.enqueue('use', %s, '1', 'later')",
        json.dumps({"route": "sql", "token": secret("sql")}),
    )
    typed = site.app(MODULE, **keys(OLD_KEY)).tasks["use"].apply_async(("typed", TYPED), queue="later")
    console = Console(site.app(MODULE, **keys(NEW_KEY, OLD_KEY)))
    each = {"messages": 4, "dead_letters": 1, "chord_parts": 1, "chord_bodies": 1, "finish_records": 1}
    assert stored_under(console) == stored_under(url_only(site)) == {OLD: each, "plain": each}
    (finding,) = (
        one for one in console.json("doctor", code=1)["findings"] if one["check"] == "plain_secrets"
    )
    assert "4 messages, 1 dead letter, 1 chord part" in finding["trouble"]

    assert "Would encrypt 8 messages, 2 dead letters" in console("keys", "rotate", "--dry-run")
    assert "canary" in everything_stored(site)
    assert f"2 finish_on records with the key {NEW}" in console("keys", "rotate")
    assert stored_under(console) == {NEW: {kind: 2 * count for kind, count in each.items()}}
    assert "canary" not in everything_stored(site)
    assert "Every stored sensitive value" in console("keys", "rotate")
    assert "plain_secrets" not in console("doctor", code=1)
    assert site.count("audit WHERE action = 'rotate'") == len(each)

    site.worker(MODULE, "--queues=celery,later", **keys(NEW_KEY))
    console("dead", "redrive", "--all")
    wait_for_routes(site, [*routes, "sql"])
    typed.get(30)
    assert received(site) == {"typed": [TYPED], **{route: [secret(route)] for route in [*routes, "sql"]}}
    assert noted(site, "finished") == ["plain_record", "old_record"]
    assert [text in console.transcript for text in ("canary", NEW_KEY, OLD_KEY)] == [False] * 3


def test_rotate_says_what_it_leaves_and_refuses_while_a_worker_lacks_the_key(site):
    lost = site.app(MODULE, **keys(OLD_KEY)).tasks["use"].apply_async(("lost", "x"), queue="later")
    site.app(MODULE).tasks["use"].apply_async(("plain", "x"), queue="later")
    console = Console(site.app(MODULE, **keys(NEW_KEY)))
    printed = console("keys", "rotate", code=1)
    assert "Encrypted 1 message" in printed
    assert f"{lost.id}: A sensitive value of use cannot be decrypted. Its key, {OLD}," in printed
    assert "has no workhorse_encryption_keys" in url_only(site)("keys", "rotate", code=2)

    worker = site.worker(MODULE, "--pool=solo", **keys(OLD_KEY))
    assert f"{worker.hostname} lacks the newest key" in console("keys", "rotate", code=1)
    listed = [
        (key["key_id"], key["position"], key["workers"]) for key in console.json("keys", "list")["keys"]
    ]
    assert listed == [(NEW, 1, []), (OLD, None, [worker.hostname])]
    assert f"{worker.hostname} (encrypts)" in console("keys", "list")


def test_a_message_that_waits_for_an_old_key_runs_once_it_has_been_rotated(site):
    result = site.app(MODULE, **keys(OLD_KEY)).tasks["use"].delay("waited", secret("waited"))
    site.worker(MODULE, "--pool=solo", **keys(NEW_KEY))
    wait_until(lambda: site.query("SELECT blocked_on FROM workhorse.tasks_view") == [(f"needs key {OLD}",)])
    assert f"has the key {OLD}" in url_only(site)("doctor", code=1)
    Console(site.app(MODULE, **keys(NEW_KEY, OLD_KEY)))("keys", "rotate")
    assert result.get(30) == "waited"


def test_rotate_can_be_killed_and_run_again(site):
    use = site.app(MODULE, **keys(OLD_KEY)).tasks["use"]
    routes = [f"r{number}" for number in range(600)]
    group(use.s(route, secret(route)) for route in routes).delay()
    site.settings.update(keys(NEW_KEY, OLD_KEY))
    console = Console(site.app(MODULE))
    # The second batch has changed its rows, and waits to write its audit entry, when the command is killed.
    site.query("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF EXISTS (SELECT FROM workhorse.audit WHERE action = 'rotate') THEN
                PERFORM pg_advisory_xact_lock(1);
            END IF;
            RETURN new;
        END $$;
        CREATE TRIGGER hold BEFORE INSERT ON workhorse.audit FOR EACH ROW EXECUTE FUNCTION hold()""")
    waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
    with psycopg.connect(libpq_url(site.url)) as holder:
        holder.execute("SELECT pg_advisory_xact_lock(1)")
        command = site.start(MODULE, "workhorse", "keys", "rotate")
        wait_until(lambda: site.query(waiting), 60)
        command.kill()
    assert stored_under(console) == {NEW: {"messages": 500}, OLD: {"messages": 100}}

    assert "Encrypted 100 messages" in console("keys", "rotate")
    site.worker(MODULE, "--loglevel=WARNING", **keys(NEW_KEY))
    wait_for_routes(site, routes)
    assert received(site) == {route: [secret(route)] for route in routes}


class Load(threading.Thread):
    """Sends tasks of several kinds, with whichever app is its current one."""

    def __init__(self, site, app):
        super().__init__()
        self.site, self.app, self.routes, self.stopping = site, app, [], threading.Event()
        self.sending = threading.Lock()

    def run(self):
        for number in itertools.count():
            if self.stopping.wait(0.1):
                return
            with self.sending:
                self.send(self.app.tasks, *(f"{kind}{number}" for kind in "abcdef"))

    def send(self, tasks, a, b, c, d, e, f):
        tasks["retries"].delay(a, secret(a))
        # These wait for the end of the test, so they have to be rotated.
        (tasks["use"].s(b, secret(b)) | tasks["step"].s(c, secret(c)).set(queue="later")).delay()
        members = [tasks["issue"].s(d), tasks["issue"].s(e).set(queue="later")]
        chord(members, tasks["receive"].s() | tasks["step"].s(f, secret(f))).delay()
        self.routes += [a, b, c, d, e, f]

    def use(self, app):
        with self.sending:
            self.app = app
        self.flow()

    def flow(self):
        route = f"a{len(self.routes) // 6 + 2}"
        wait_for_routes(self.site, [route])

    def close(self):
        self.stopping.set()
        self.join()


@pytest.mark.faults
def test_no_task_fails_while_the_key_is_rotated_under_load(site):
    def start_worker(*held, queues="celery"):
        return site.worker(MODULE, "--pool=threads", "--without-gossip", f"--queues={queues}", **keys(*held))

    worker, load = start_worker(OLD_KEY), Load(site, site.app(MODULE, **keys(OLD_KEY)))
    load.start()
    with contextlib.closing(load):
        load.flow()
        for held in ([OLD_KEY, NEW_KEY], [NEW_KEY, OLD_KEY]):
            successor = start_worker(*held)
            load.use(site.app(MODULE, **keys(*held)))
            assert worker.stop() == 0
            worker = successor
        console = Console(load.app)
        assert stored_under(console)[OLD].keys() >= {"messages", "chord_parts", "chord_bodies"}
        console("keys", "rotate")
        assert stored_under(console).keys() == {NEW}

        start_worker(NEW_KEY, queues="celery,later")
        assert worker.stop() == 0
        load.use(site.app(MODULE, **keys(NEW_KEY)))
    wait_for_routes(site, load.routes)
    assert received(site) == {route: [secret(route)] for route in load.routes}
    assert (site.count("dead_letter"), site.count("result WHERE state = 'FAILURE'")) == (0, 0)
