from celery_workhorse.contracts.scaffold import first_contract


def test_a_hint_that_raises_when_it_is_evaluated_spoils_only_its_own_argument():
    def job(kind, count: int): ...

    job.__annotations__["kind"] = "{}['missing']"
    source = first_contract(job, [])
    assert "# Anything passes as kind: 'missing'" in source
    assert '"count": {"type": "integer"}' in source
