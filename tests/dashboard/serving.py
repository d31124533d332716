"""Starting the dashboard, and using its pages as a browser would."""

import html
import os
import re
import shutil

from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until


def program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"This test needs {name}: apt-get install {package}"
    return found


def serve(site, module=None, *options, **settings):
    """Runs the command, and returns its process, which has the ``port``."""
    server = site.start(module, "workhorse", "dashboard", "--port=0", *options, **settings)
    server.port = int(wait_until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)/", server.log), 60)[1])
    return server


def form_of(page, label):
    """The address and the fields that the button with this label sends."""
    for address, content in re.findall(
        r'(?s)<form[^>]* method="post" action="([^"]*)"[^>]*>(.*?)</form>', page
    ):
        if button := re.search(f"<button([^>]*)>{re.escape(label)}</button>", content):
            sent = "".join(re.findall('<input type="hidden"[^>]*>', content)) + button[1]
            return html.unescape(address), dict(re.findall(r'name="(\w+)" value="([^"]*)"', sent))
    raise AssertionError(f"No button {label!r} in {page}")


def press(client, page, label, **ticked):
    address, fields = form_of(page, label)
    return client.post(address, data={**fields, **ticked}, follow_redirects=True, buffered=True)


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def samples_of(metrics):
    """The value of each (name, labels)."""
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }


def follow(client, page, label):
    """The page behind the first link whose text begins so."""
    address = re.search(f'href="([^"]*)"[^>]*>{re.escape(label)}', page)
    assert address, f"No link {label!r} in {page}"
    return client.get(html.unescape(address[1]), buffered=True).text
