from celery import beat, signals

from celery_workhorse import Version


def test_beat_stores_the_contracts_as_it_starts(site, define):
    app = site.app()

    @define(app, Version(1))
    def job(): ...

    signals.beat_init.send(sender=beat.Service(app))
    assert site.query("SELECT task FROM workhorse.contract_policy") == [("job",)]
