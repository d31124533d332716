"""The rows of ``patches.CONTRACTS`` that encryption needs beyond those of contracts and redaction."""

from celery_workhorse.upstream import conditions, patching
from celery_workhorse.upstream.patching import Patch

_CANARY = "system/encryption/test_canary.py::test_{}_holds_the_secret_only_when_encryption_is_off"

ENCRYPTION = [
    Patch(
        targets=["celery.app.trace:build_tracer", "celery.worker.consumer.consumer:build_tracer"],
        how=patching.wrap,
        use=".task.decryption:build_tracer",
        when=conditions.traced_task,
        reason="Decrypts the arguments of a task that has no contract, in the process that runs it.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.canvas:chunks.group"],
        how=patching.wrap,
        use=".task.decryption:split_chunks",
        when=conditions.signature_with_headers,
        reason="The items of an embedded `chunks` go into new messages, and cannot take their ciphertexts.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.backends.base:Backend.apply_chord"],
        how=patching.wrap_with_overrides,
        use=".task.chord_encryption:apply_chord",
        when=conditions.owner,
        reason="Encrypts the copy of a chord's body that our result backend keeps.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.backends.base:Backend.on_chord_part_return"],
        how=patching.wrap_with_overrides,
        use=".task.chord_encryption:on_chord_part_return",
        when=conditions.owner,
        reason="Encrypts the members' real results, which Redis keeps until their chord ends.",
        test=_CANARY.format("redis"),
    ),
]
