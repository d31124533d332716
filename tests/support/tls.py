"""A TLS endpoint in front of a server, as hosted databases have one."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading

import trustme

from tests.support import socket_of

_SSL_REQUEST_BYTES = 8


def _gather(end):
    """PostgreSQL writes 8 kB at a time. Joined, that makes TLS records of the full 16 kB."""
    data = end.recv(1 << 20)
    while data and select.select([end], [], [], 0.002)[0] and (more := end.recv(1 << 20)):
        data += more
    return data


@contextlib.contextmanager
def behind_tls(server, database, folder):
    """Yields the database's URL, with a certificate that the client verifies."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(root := folder / "root.crt")

    def relay(plain, *_):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as upstream:
            plain.recv(_SSL_REQUEST_BYTES)
            plain.sendall(b"S")
            upstream.connect(socket_of(server))
            with context.wrap_socket(plain, server_side=True) as client:
                while True:
                    source = select.select([client, upstream], [], [])[0][0]
                    if not (data := _gather(source)):
                        return
                    (upstream if source is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as endpoint:
        endpoint.daemon_threads = True
        threading.Thread(target=endpoint.serve_forever, args=(0.05,)).start()
        try:
            port = endpoint.server_address[1]
            yield f"workhorse://postgres@127.0.0.1:{port}/{database}?sslmode=verify-full&sslrootcert={root}"
        finally:
            endpoint.shutdown()
