"""Every way in which a secret can be sent, and a search for it in a server's files."""

import base64

from celery import chain, chord, group

from tests.system.encryption.tasks import MODULE, Card, secret, wait_for_routes

_WAL_PAGE_BYTES, _WAL_HEADER_BYTES = 8192, 24


def every_route(app):
    """Sends on each route that any broker has. Returns the routes' names."""
    tasks, routes = app.tasks, []

    def own(route):
        routes.append(route)
        return route, secret(route)

    def issued(route):
        routes.append(route)
        return tasks["issue"].s(route)

    use, step, receive, plain, fails = (tasks[name] for name in ("use", "step", "receive", "plain", "fails"))
    use.delay(*own("delay"))
    use.delay(**dict(zip(("route", "token"), own("keyword"), strict=True)))
    use.apply_async(own("countdown"), countdown=0.2)
    use.apply_async(own("msgpack"), serializer="msgpack")
    use.apply_async(own("pickle"), serializer="pickle")
    app.send_task("use", own("send_task"))
    tasks["nested"].delay(own("nested")[0], [{"number": secret("nested"), "holder": "ann"}])
    card = Card(holder=own("model")[0], number=secret("model"))
    tasks["typed"].delay(holder=card.holder, number=card.number)
    tasks["retries"].delay(*own("retry"))
    tasks["retries"].delay(own("retry_anew")[0], "other", anew=True)
    tasks["replaces"].delay(own("replace")[0])
    tasks["versioned"].delay(*own("downgrade"))
    tasks["versioned"].apply_async(kwargs={"route": "migrate", "pin": own("migrate")[1]}, contract_version=1)
    group(use.s(*own("group")), plain.s()).delay()
    use.starmap([own("starmap")]).delay()
    use.chunks([own("chunks"), own("chunks_2")], 1).delay()
    chain(plain.s(), step.s(*own("chain")), step.s(*own("chain_end"))).delay()
    chain(plain.s(), app.signature("step", own("chain_by_name"))).delay()
    chain(plain.s(), use.starmap([own("later_starmap")])).delay()
    plain.apply_async(link=use.chunks([own("later_chunks"), own("later_chunks_2")], 1))
    plain.apply_async(link=step.s(*own("callback")))
    fails.apply_async(link_error=tasks["errback"].s(*own("errback")))
    fails.apply_async(link_error=tasks["sent_errback"].s(token=own("sent_errback")[1]))
    chain(issued("result"), receive.s()).delay()
    chain(issued("result_retried"), receive.s(retry=True)).delay()
    issued("result_linked").apply_async(link=receive.s())

    tasks["replaces"].delay(own("replace_by_group")[0], many=True)
    chord([use.s(*own("member")), plain.s()], step.s(*own("body"))).delay()
    chord([issued("part"), issued("part_2")], receive.s()).delay()
    chord([issued("unused_part"), plain.s()], use.si(*own("immutable_body"))).delay()
    routes.remove("unused_part")
    chord([fails.s()], plain.s().on_error(tasks["errback"].s(*own("chord_errback")))).delay()
    chain(plain.s(), group(step.s(*own("later_member")), plain.s()), step.s(*own("later_body"))).delay()
    plain.apply_async(link=chord([step.s()], plain.s(), args=own("shared_arguments")))
    # Only the member that returns first knows that its result has a secret.
    first = tasks["becomes_issue"].s(own("replaced_member")[0]).set(task_id="replaced_member")
    chord([first, tasks["after"].s("replaced_member")], receive.s()).delay()
    return routes


def run_every_route(site, **settings):
    """Returns the app, and the routes, whose handlers have all run."""
    site.settings.update(
        accept_content=["json", "msgpack", "pickle"],
        result_accept_content=["json"],
        result_extended=True,
        task_send_sent_event=True,
        worker_send_task_events=True,
        **settings,
    )
    site.worker(MODULE, "--without-gossip")
    schedule = {"often": {"task": "use", "schedule": 0.2, "args": ("beat", secret("beat"))}}
    beat = site.beat(MODULE, beat_schedule=schedule)
    wait_for_routes(site, ["beat"])
    beat.kill()
    app = site.app(MODULE)
    routes = ["beat", *every_route(app)]
    wait_for_routes(site, routes)
    return app, routes


def spellings(text):
    """Plain, in hexadecimal as PostgreSQL logs bytes, and in base64 at each of its three alignments."""
    data = text.encode()
    return [data, data.hex().encode(), *(base64.b64encode(data[skip:])[:-4] for skip in range(3))]


def routes_in(files, routes):
    """The routes whose secret is somewhere in the raw bytes of these files."""
    found = set()
    for path in files:
        try:
            data = path.read_bytes()
        except (IsADirectoryError, FileNotFoundError):
            continue
        if path.parent.name == "pg_wal":
            # A record runs on over the header of the next page, which can cut a secret in two.
            pages = range(0, len(data), _WAL_PAGE_BYTES)
            data = b"".join(data[start + _WAL_HEADER_BYTES : start + _WAL_PAGE_BYTES] for start in pages)
        if any(spelling in data for spelling in _STARTS):
            found |= {route for route in routes if any(one in data for one in spellings(secret(route)))}
    return found


# Every secret starts with one of these, so most files need no search for each route.
_STARTS = [
    b"canary",
    b"canary".hex().encode(),
    *(base64.b64encode(b"canary."[skip:][:3]) for skip in range(3)),
]
