"""``workhorse_encryption_keys``: what it takes, what it refuses, and that no key is ever shown."""

import base64
import json
import sys
import traceback

import pytest

from celery_workhorse import ConfigurationError
from celery_workhorse.encryption.keyring import Keyring
from tests.contrib import telemetry_tasks
from tests.support.operating import Console
from tests.support.site import build_app
from tests.system.encryption.tasks import MODULE, NEW_KEY, OLD_KEY, keys

SETTING = "workhorse_encryption_keys"


def ids_of(setting, **others):
    return Keyring.of(build_app(None, {SETTING: setting, **others})).ids


def test_keys_new_prints_another_usable_key_each_time_and_needs_no_database():
    console = Console(build_app(None, {}))
    assert len(ids_of([console("keys", "new"), console("keys", "new")])) == 2


def test_a_key_is_the_same_however_it_was_saved():
    raw = bytes(range(224, 256))
    key = base64.urlsafe_b64encode(raw).decode()
    spellings = [key, base64.b64encode(raw).decode(), key.encode(), key[:-1], f"\ufeff{key}\r\n"]
    spellings.append(spellings[-1].encode())
    assert spellings[0] != spellings[1]
    assert len({ids_of((spelling,)) for spelling in spellings}) == 1


@pytest.mark.parametrize("setting", [None, []])
def test_no_key_turns_it_off(setting):
    assert ids_of(setting) == ()


@pytest.mark.parametrize(
    ("setting", "others", "cause"),
    [
        (NEW_KEY, {}, "must be a list of keys, the newest first, and it is a str"),
        ({NEW_KEY, OLD_KEY}, {}, "it is a set"),
        ([NEW_KEY, OLD_KEY[:-2]], {}, "malformed key in position 2"),
        ([f"{NEW_KEY},{OLD_KEY}"], {}, "malformed key in position 1"),
        ([NEW_KEY, None], {}, "malformed key in position 2"),
        ([NEW_KEY, ""], {}, "malformed key in position 2"),
        ([NEW_KEY, OLD_KEY, f"{NEW_KEY}\n"], {}, "same key in positions 1 and 3"),
        ([NEW_KEY], {"task_protocol": 1}, "needs task_protocol = 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_bad_setting_is_refused_as_the_tasks_load_and_no_key_is_shown(setting, others, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        build_app(MODULE, {SETTING: setting, "test_folder": ".", **others}).finalize()
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__)]
    ours = [frame.f_locals for frame in frames if "/celery_workhorse/" in frame.f_code.co_filename]
    shown = repr([caught.value, caught.value.__context__, ours])
    assert ours
    assert [key[:20] in shown for key in (NEW_KEY, OLD_KEY)] == [False, False]


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    with pytest.raises(ConfigurationError, match=r"celery-workhorse\[encryption\]"):
        ids_of([NEW_KEY])
    assert ids_of(None) == ()


def test_keys_that_are_assigned_after_the_first_send_take_effect(site):
    app = site.app(MODULE)
    app.tasks["use"].delay("before", "first secret")
    app.conf.workhorse_encryption_keys = [NEW_KEY]
    app.tasks["use"].delay("after", "second secret")
    bodies = site.query("SELECT body FROM workhorse.message ORDER BY id")
    assert [b" secret" in body for (body,) in bodies] == [True, False]


def test_a_namespace_applies():
    from celery import Celery

    app = Celery(set_as_current=False)
    app.config_from_object({"CELERY_WORKHORSE_ENCRYPTION_KEYS": [NEW_KEY]}, namespace="CELERY")
    assert Keyring.of(app).ids == ids_of([NEW_KEY])


@pytest.mark.parametrize("command", [["worker"], ["beat", "--schedule=/dev/null/schedule"]], ids=str)
def test_a_worker_or_a_beat_with_a_bad_key_does_not_start(site, command):
    done = site.celery(MODULE, *command, **keys(NEW_KEY, OLD_KEY[:-2]))
    output = done.stdout + done.stderr
    assert (done.returncode != 0, "malformed key in position 2" in output) == (True, True)
    assert [key[:20] in output for key in (NEW_KEY, OLD_KEY)] == [False, False]


def test_inspect_conf_which_flower_shows_the_report_and_the_log_have_no_key(site):
    site.settings.update(keys(NEW_KEY))
    worker = site.worker(MODULE, "--pool=solo", "--loglevel=DEBUG")
    app = site.app(MODULE)
    app.tasks["use"].delay("route", "secret").get(30)
    reply = app.control.inspect(timeout=30, limit=1).conf(with_defaults=True)
    assert reply[worker.hostname][SETTING] == "********"
    assert SETTING in app.bugreport()
    assert NEW_KEY[:20] not in f"{reply} {app.bugreport()} {worker.log} {vars(app)['_workhorse_keyring']}"


@pytest.mark.parametrize(("observer", "leaks"), [("sentry", False), ("bare sentry", True)])
def test_sentry_gets_no_key_from_a_frame_that_holds_the_settings(site, observer, leaks):
    script = """
import json, sentry_sdk
from tests.support.app import app

def configure(given):
    raise ValueError

try:
    configure(app.conf.workhorse_encryption_keys)
except ValueError:
    sentry_sdk.capture_exception()
print(json.dumps(app.tasks["observed"]()))
"""
    done = site.python(telemetry_tasks.MODULE, script, test_observer=observer, **keys(NEW_KEY))
    (event,) = json.loads(done.stdout)
    assert ('"given"' in event, NEW_KEY[:20] in event) == (True, leaks)
