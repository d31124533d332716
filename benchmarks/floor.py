"""A transport with no broker behind it, which leaves only Celery's own cost."""

import itertools
import pickle
from pathlib import Path

from kombu.message import Message
from kombu.transport import base


class Channel(base.StdChannel):
    """Publishing keeps only the last message and a count. Consuming replays it that many times."""

    def __init__(self, transport):
        self.connection = transport
        self.published = 0
        self.room = 0
        self.backlog = iter(())

    def _ignore(self, *args, **kwargs):
        """There is nothing to declare."""

    exchange_declare = queue_bind = basic_cancel = close = _ignore

    def queue_declare(self, queue, **_):
        return queue, 0, 0

    def prepare_message(self, body, priority, content_type, content_encoding, headers, properties):
        fields = {"content_type": content_type, "content_encoding": content_encoding}
        return {"body": body, "headers": headers, "properties": properties, **fields}

    def basic_publish(self, message, **_):
        self.last, self.published = message, self.published + 1

    def save(self):
        self.connection.file.write_bytes(pickle.dumps((self.last, self.published)))

    def basic_qos(self, prefetch_size, prefetch_count, apply_global=False):
        self.room = prefetch_count

    def basic_consume(self, callback, **_):
        self.callback = callback
        self.backlog = enumerate(itertools.repeat(*pickle.loads(self.connection.file.read_bytes())))
        self.connection.hub.call_soon(self._deliver)

    def basic_ack(self, delivery_tag, multiple=False):
        self.room += 1
        self._deliver()

    def _deliver(self):
        while self.room and (entry := next(self.backlog, None)):
            number, fields = entry
            self.room -= 1
            headers = {**fields["headers"], "id": str(number)}
            self.callback(Message(**{**fields, "headers": headers}, channel=self, delivery_tag=number))


class Transport(base.Transport):
    implements = base.Transport.implements.extend(asynchronous=True)

    def establish_connection(self):
        self.file = Path(self.client.transport_options["file"])
        return self

    def create_channel(self, connection):
        return Channel(self)

    def close_connection(self, connection):
        """Nothing was opened."""

    def register_with_event_loop(self, connection, loop):
        self.hub = loop
