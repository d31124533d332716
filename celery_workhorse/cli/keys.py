"""``celery workhorse keys``."""

import click

from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.encryption.keyring import new_key
from celery_workhorse.operations.keys import keys as stored_keys


@click.group()
def keys() -> None:
    """Make, list and rotate the keys that encrypt sensitive values."""


@keys.command()
def new() -> None:
    """Print a new key for workhorse_encryption_keys. It is stored nowhere."""
    output.print_line(new_key())


@keys.command("list")
@options.as_json
@click.pass_context
def list_(ctx: click.Context, as_json: bool) -> None:
    """Show what is stored under each key id, and which workers hold that key."""
    found = stored_keys.listing(admin_of(ctx), output.progress)
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ("key", "position", "messages", "dead letters", "chords", "records", "schedules", "workers"),
        (
            (
                key.key_id,
                output.as_text(key.position),
                key.stored.messages,
                key.stored.dead_letters,
                key.stored.chord_parts + key.stored.chord_bodies,
                key.stored.finish_records,
                key.stored.schedules,
                [f"{name} (encrypts)" if name in key.encrypting else name for name in key.workers],
            )
            for key in found.keys
        ),
        empty="Nothing is encrypted, and neither this app nor a live worker has a key.",
    )
    for remark in found.remarks():
        output.print_line(remark)


@keys.command()
@options.dry_run
@options.as_json
@click.pass_context
def rotate(ctx: click.Context, dry_run: bool, as_json: bool) -> None:
    """Encrypt every stored sensitive value with the newest key. Exits 1 if any is left.

    It works in batches, and can be stopped and run again. It refuses to start while a live worker has keys
    but not the newest.
    """
    done = stored_keys.rotate(admin_of(ctx), dry_run=dry_run, meter=output.progress)
    if as_json:
        output.print_json(done)
        ctx.exit(output.PROBLEM if done.left else 0)
    if any(done.rotated):
        verb = "Would encrypt" if dry_run else "Encrypted"
        output.print_line(f"{verb} {done.rotated.in_words()} with the key {done.key_id}.")
    elif not done.left:
        output.print_line(f"Every stored sensitive value is encrypted with the key {done.key_id}.")
    output.print_skipped(done.left, done.reasons, dry_run)
    ctx.exit(output.PROBLEM if done.left else 0)
