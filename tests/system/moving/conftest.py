import pytest
from kombu import pools

from benchmarks import servers
from tests.support.operating import Console
from tests.system.moving.tasks import MODULE


class Move:
    """A site with an old broker beside it."""

    def __init__(self, site, url):
        self.site = site
        self.url = url
        self.old_settings = {"broker_url": url, "result_backend": None}
        Console(site.app())("migrate")

    def old_app(self, **settings):
        return self.site.app(MODULE, **{**self.old_settings, **settings})

    def old_worker(self, *arguments, **settings):
        return self.site.worker(MODULE, *arguments, **{**self.old_settings, **settings})

    def run(self, *words, code=0, **settings):
        return Console(self.site.app(MODULE, **settings)).json(
            "queues", "import", self.url, *words, code=code
        )

    def ids(self):
        return [id for (id,) in self.site.query("SELECT task_id FROM workhorse.message ORDER BY id")]


@pytest.fixture(scope="session")
def rabbitmq_server(tmp_path_factory):
    with servers.rabbitmq(tmp_path_factory.mktemp("rabbitmq")) as url:
        yield url


@pytest.fixture
def from_rabbitmq(site, rabbitmq_server):
    move = Move(site, rabbitmq_server)
    move.old_settings["broker_transport_options"] = {"confirm_publish": True}
    yield move
    for process in site.processes:
        process.kill()
    with move.old_app().connection_for_write() as connection:
        for queue in ("celery", "mail", *(f"celery_delayed_{level}" for level in range(28))):
            connection.default_channel.queue_delete(queue)
        connection.default_channel.exchange_delete("celery")
    # A pooled connection remembers what it has declared.
    pools.reset()


@pytest.fixture
def from_redis(site, redis_url):
    return Move(site, redis_url)


@pytest.fixture(params=["redis", pytest.param("rabbitmq", marks=pytest.mark.faults)])
def move(request):
    return request.getfixturevalue(f"from_{request.param}")
