"""Uploads that stop half way, on raw loopback sockets."""

import socket
from contextlib import contextmanager


@contextmanager
def stall_upload(port, path, declared_bytes, sent_bytes):
    """Send only the first `sent_bytes` of a request's body, and yield the open socket."""
    with socket.create_connection(("127.0.0.1", port), 60) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: tracker\r\nContent-Length: {declared_bytes}\r\n\r\n"
        client.sendall(head.encode() + bytes(sent_bytes))
        yield client
