"""Tasks under Sentry or OpenTelemetry, as the setting ``test_observer`` says. Nothing leaves the process."""

import logging

from celery_workhorse import Contract, ContractTask, Version

MODULE = __name__

logger = logging.getLogger(__name__)


def start_sentry(filtered):
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    from celery_workhorse.contrib.sentry import before_send

    seen = []

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            seen.extend(item.get_bytes().decode() for item in envelope.items if item.type == "event")

    everything = {"data_collection": {"user_info": True, "queues": True, "stack_frame_variables": True}}
    if sentry_sdk.VERSION.startswith("2."):
        everything = {"send_default_pii": True, "include_local_variables": True}
    sentry_sdk.init(
        transport=InMemory(),
        **everything,
        attach_stacktrace=True,
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration(), LoggingIntegration(logging.INFO, logging.ERROR)],
        before_send=before_send if filtered else None,
    )
    return lambda: seen


def start_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()
    return lambda: [span.to_json() for span in exporter.get_finished_spans()]


def register(app):
    observer = app.conf.get("test_observer")
    if observer == "opentelemetry":
        observed = start_opentelemetry()
    elif observer:
        observed = start_sentry(filtered=observer == "sentry")

    def contracted(name, keys, **options):
        payload = {"properties": {"user": {"type": "string"}}}
        version = Version(1, payload=payload, sensitive_payload_keys=keys, sensitive_result_keys=keys)
        return app.task(name=name, base=ContractTask, contract=Contract(version), **options)

    @app.task(name="observed")
    def report():
        return observed()

    @app.task(name="helper")
    def helper():
        logger.error("from a task that is called directly")

    @contracted("raises", ["pin"], autoretry_for=(ValueError,), max_retries=1, default_retry_delay=0)
    def raises(user, pin):
        raise ValueError(f"{user} was refused with {pin}")

    @contracted("reports", ["pin"])
    def reports(user, pin):
        logger.info("GET /login?pin=%s", pin)
        try:
            raise ValueError(pin.upper())
        except ValueError:
            logger.exception("could not sign in", extra={"attempt": {"with": pin}})
        helper()

    @contracted("returns", ["pin"])
    def returns(user, pin):
        return {"user": user, "pin": pin}

    @app.task(name="inherits")
    def inherits(session):
        raise KeyError("in the next step")

    @contracted("open", [])
    def without_secrets(user, pin):
        raise ValueError(f"{user} was refused with {pin}")
