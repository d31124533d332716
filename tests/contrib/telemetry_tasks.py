"""Tasks under Sentry or OpenTelemetry, as the setting ``test_observer`` says. Nothing leaves the process."""

import gzip
import json
import logging
import threading
from urllib.parse import urlencode

from celery_workhorse import Contract, ContractTask, Unique, Version

MODULE = __name__

logger = logging.getLogger(__name__)


def start_sentry(observer):
    """With "all" in the observer's name it traces, and keeps every kind of item with its headers."""
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    from celery_workhorse.contrib.sentry import before_send, enable_redaction

    seen, keeps_all = [], "all" in observer

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                text = item.get_bytes().decode(errors="replace")
                if keeps_all:
                    seen.append([item.type, f"{envelope.headers} {item.headers} {text}"])
                elif item.type == "event":
                    seen.append(text)

    def sign(event, _hint):
        return {**event, "logger": "the app's own hook"}

    options = {"data_collection": {"user_info": True, "queues": True, "stack_frame_variables": True}}
    if sentry_sdk.VERSION.startswith("2."):
        options = {"send_default_pii": True, "include_local_variables": True, "enable_logs": True}
    if keeps_all:
        options.update(traces_sample_rate=1, release="1", before_send=sign)
    elif observer == "sentry":
        options.update(before_send=before_send)
    sentry_sdk.init(
        transport=InMemory(),
        **options,
        attach_stacktrace=True,
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration(), LoggingIntegration(logging.INFO, logging.ERROR)],
    )
    if observer == "all, redacted":
        enable_redaction()

    def observed():
        sentry_sdk.flush()
        return seen

    return observed


def tell_sentry_everything(user, pin):
    import sentry_sdk
    from sentry_sdk import crons, metrics

    sentry_sdk.get_current_scope().set_transaction_name(f"sign in {user} with {pin['text']}")
    sentry_sdk.set_user({"id": pin["text"]})
    sentry_sdk.start_session()
    sentry_sdk.set_tag("short", pin["short"])
    sentry_sdk.set_context("login", {"number": pin["number"], pin["text"]: user})
    sentry_sdk.set_attribute("pin", pin["text"])
    sentry_sdk.add_breadcrumb(message=f"GET /login?{urlencode(pin)}".replace(f"short={pin['short']}", ""))
    sentry_sdk.add_attachment(bytes=f"{user}: {pin['text']!r}".encode(), filename=f"{pin['number']}.txt")
    sentry_sdk.add_attachment(bytes=gzip.compress(pin["text"].encode(), 0), filename="login.gz")
    with sentry_sdk.start_span(name=f"check {user} against {json.dumps(pin['text'])}"):
        sentry_sdk.logger.info("{user} has {pin}", user=user, pin=pin["text"])
        logger.info("%s has %s", user, pin["number"])
        metrics.count("logins", 1, attributes={"user": user, "pin": pin["text"]})
    crons.capture_checkin(monitor_slug=f"{user}-{pin['number']}", status="ok")
    sentry_sdk.capture_message(f"{user} has {pin['text']}", fingerprint=[pin["text"]])

    def in_a_thread(shouted):
        sentry_sdk.capture_message("from a thread")

    thread = threading.Thread(target=in_a_thread, args=[pin["text"].upper()])
    thread.start()
    thread.join()
    sentry_sdk.end_session()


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
        observed = start_sentry(observer)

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

    @app.task(name="plain")
    def plain(user, config):
        raise ValueError(f"{user} was refused with {config.pop('password')}")

    @contracted("open", [])
    def without_secrets(user, pin):
        raise ValueError(f"{user} was refused with {pin}")

    contracted("tells", ["pin"])(tell_sentry_everything)

    def refuse(payload):
        raise LookupError(f"no account has {payload['pin']}")

    first, second = Version(1, sensitive_payload_keys=["pin"]), Version(2, migrate=refuse)

    @app.task(name="migrates", base=ContractTask, contract=Contract(first, second))
    def migrates(user, pin):
        raise AssertionError("It must not start.")

    def refuse_to_start(task, task_id, args, kwargs):
        raise PermissionError(f"may not start with {kwargs['pin']}")

    @contracted("guarded", ["pin"], before_start=refuse_to_start)
    def guarded(user, pin):
        raise AssertionError("It must not start.")

    renamed = Version(
        2, migrate=lambda old: {"user": old["user"], "code": old["pin"]}, sensitive_payload_keys=["code"]
    )

    @app.task(name="waits", base=ContractTask, contract=Contract(first, renamed), unique=Unique(), bind=True)
    def waits(self, user, code):
        raise self.retry(kwargs={"user": user, "code": code}, countdown=3600 * self.request.retries)

    @app.task(name="complains")
    def complains():
        logger.error("before a step with a secret")
