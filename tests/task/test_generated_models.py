"""For generated models: the handler gets what the caller had, or an error names the field.

Eager ``delay`` serializes a call as a real send does. test_eager_parity.py holds the two together.
"""

import logging

from pydantic import create_model

from celery_workhorse import ContractValidationError, Version
from tests.contracts.generated_models import SECRET, TEXT, Generator

SEEDS = range(40)


class Routes:
    """The ways in which an instance of one model can reach a handler. Each gives what the handler got."""

    def __init__(self, app, define, model, seed):
        self.model = model
        self.received = []
        payload = create_model("Payload", item=(model, ...))

        def parsed(item: model):
            self.received.append(item)

        def plain(item):
            self.received.append(item)

        def produce():
            return self.sent

        def produce_with_pydantic() -> model:
            return self.sent

        def task(function, name, pydantic=False, **schemas):
            return define(app, Version(1, **schemas), name=f"{name}{seed}", pydantic=pydantic)(function)

        self._parsed = task(parsed, "parsed", payload=payload, pydantic=True)
        self._plain = task(plain, "plain", payload=payload)
        self._untyped = task(parsed, "untyped", pydantic=True)
        self._produce = task(produce, "produce", result=model)
        self._produce_with_pydantic = task(produce_with_pydantic, "dump", result=model, pydantic=True)

    def run(self, route, sent):
        self.sent = sent
        getattr(self, route)(sent).get()
        return self.received.pop()

    def delay(self, sent):
        return self._parsed.delay(sent)

    def signature(self, sent):
        return self._parsed.s(item=sent).delay()

    def untyped(self, sent):
        return self._untyped.s(sent).delay()

    def as_dict(self, sent):
        self._plain.delay(sent).get()
        data = self.received.pop()
        assert isinstance(data, dict)
        return self._parsed.delay(data)

    def result(self, _):
        return (self._produce.s() | self._untyped.s()).delay()

    def pydantic_result(self, _):
        return (self._produce_with_pydantic.s() | self._untyped.s()).delay()


ARGUMENTS = ["delay", "signature", "as_dict"]
RESULTS = ["result", "pydantic_result"]


def test_every_model_that_loses_nothing_arrives_equal_and_shows_no_secret(eager_app, define):
    features = set()
    for seed in SEEDS:
        generator = Generator(seed)
        model, sent = generator.model()
        routes = Routes(eager_app, define, model, seed)
        features |= generator.features
        for route in ARGUMENTS:
            assert routes.run(route, sent) == sent, (seed, route)
        shown = repr(routes._parsed.si(sent))
        assert SECRET not in shown, seed
    assert {
        "alias path",
        "alias choices",
        "json model",
        "masked secret",
        "computed",
        "typed dict",
    } <= features


def test_every_result_that_loses_nothing_reaches_the_next_step_equal(eager_app, define):
    for seed in SEEDS:
        generator = Generator(seed, secrets=False)
        model, sent = generator.model()
        if {"typed dict", "serialize_by_alias"} <= generator.features:
            # The result's schema may spell such a TypedDict as its dump does not, and then refuses it.
            continue
        routes = Routes(eager_app, define, model, seed)
        for route in ("untyped", *RESULTS):
            assert routes.run(route, sent) == sent, (seed, route)


def test_any_model_arrives_equal_or_the_error_names_the_field(eager_app, define, caplog):
    caplog.set_level(logging.CRITICAL)
    outcomes = {"equal": 0, "refused": 0}
    for seed in SEEDS:
        generator = Generator(seed, lossy=True)
        model, sent = generator.model()
        routes = Routes(eager_app, define, model, seed)
        for route in ("delay", "signature", *RESULTS):
            try:
                received = routes.run(route, sent)
            except ContractValidationError as error:
                received = error
            if not isinstance(received, ContractValidationError):
                assert received == sent, (seed, route)
                outcomes["equal"] += 1
                continue
            text = str(received)
            assert (TEXT in text, SECRET in text, received.__context__) == (False, False, None), (seed, route)
            # A result keeps the form that its model writes, so other fields may be lost there as well.
            names = generator.lossy_fields if route in ARGUMENTS else model.model_fields
            assert any(name in text for name in names), (seed, route, text)
            outcomes["refused"] += 1
    assert min(outcomes.values()) > len(SEEDS), outcomes
