"""How fast ``queues import`` empties Redis and RabbitMQ, and whether its memory grows with the backlog."""

import contextlib
import json
import os
import time
import uuid
from datetime import datetime, timedelta, timezone

import amqp
import psutil
from celery import Celery

from benchmarks import servers
from benchmarks.report import number, print_ratios, print_table
from benchmarks.rig import Rig

_MESSAGES = int(os.environ.get("BENCH_IMPORT_MESSAGES", 100_000))

# One message in this many has an ETA. On Redis it is unacknowledged, as a killed worker leaves it.
_ETA_EVERY = 5


def speed(postgres, folder, _options):
    rows, ratios = [], []
    for name, serving, fill in (
        ("Redis", servers.redis, _fill_redis),
        ("RabbitMQ", servers.rabbitmq, _fill_rabbitmq),
    ):
        database = postgres.create_database(f"from_{name.lower()}")
        with serving(folder) as url, contextlib.closing(Rig(folder, database)) as rig:
            rig.celery(None, "workhorse", "migrate")
            peaks = []
            for count in (_MESSAGES // 10, _MESSAGES):
                with Celery(broker=url) as app, app.connection_for_write() as connection:
                    app.send_task("shop.mail", ["ada@example.com", "Your order has shipped."])
                    fill(connection.default_channel, count)
                seconds, peak = _import(rig, url, count)
                peaks.append(peak)
                rows.append(
                    [name, f"{count:,}", number(seconds), number(count / seconds), number(peak / 2**20)]
                )
        ratios += [
            (f"time for {_MESSAGES:,} from {name}, to a minute", [seconds / 60], ("<=", 1)),
            (f"memory for those from {name}, to that for a tenth", [peaks[1] / peaks[0]], ("<=", 1.2)),
        ]
    print_table(["From", "Messages", "Seconds", "A second", "Peak memory, MiB"], rows)
    print_ratios(ratios)


def _import(rig, url, count):
    """The whole command's time, and its largest resident size."""
    before, began, peak = rig.count("message"), time.monotonic(), 0
    command = rig.start(None, "workhorse", "queues", "import", url)
    watched = psutil.Process(command.pid)
    while command.alive:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.05)
    seconds = time.monotonic() - began
    if command.popen.returncode or rig.count("message") - before != count:
        raise SystemExit(f"The import did not move {count:,} messages:\n{command.log}")
    return seconds, peak


def _copies(headers, count):
    eta = (datetime.now(timezone.utc) + timedelta(days=30)).isoformat()
    for place in range(count):
        yield {**headers, "id": str(uuid.uuid4()), "eta": None if place % _ETA_EVERY else eta}


def _fill_redis(channel, count):
    """With copies of the one message that is there."""
    payload = json.loads(channel.client.rpop("celery"))
    pipeline = channel.client.pipeline(transaction=False)
    for headers in _copies(payload["headers"], count):
        if headers["eta"]:
            pipeline.hset(
                "unacked", headers["id"], json.dumps([{**payload, "headers": headers}, "", "celery"])
            )
            pipeline.zadd("unacked_index", {headers["id"]: time.time()})
        else:
            pipeline.lpush("celery", json.dumps({**payload, "headers": headers}))
        if len(pipeline) >= 1000:
            pipeline.execute()
    pipeline.execute()


def _fill_rabbitmq(channel, count):
    while not (sent := channel.basic_get("celery", no_ack=True)):
        time.sleep(0.05)
    for headers in _copies(sent.headers, count):
        copy = amqp.Message(sent.body, **{**sent.properties, "application_headers": headers})
        channel.basic_publish(copy, routing_key="celery")
    while channel.queue_declare("celery", passive=True).message_count < count:
        time.sleep(0.05)
