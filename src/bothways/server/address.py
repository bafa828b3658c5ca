"""Where the server listens. This is settled before the model loads, so that a mistake costs no wait."""

import os
import socket
from ipaddress import ip_address

from bothways import limits
from bothways.errors import BothwaysError

KEY_VARIABLE = "BOTHWAYS_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def listening(host: str, port: int, key: str | None) -> socket.socket:
    limits.check_range("port", port, 0, 65_535)
    if not key and not is_loopback(host):
        raise BothwaysError(
            f"Other machines could reach {host}; put a secret in {KEY_VARIABLE}, or drop --host."
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise BothwaysError(
            f"Cannot listen on {host} port {port}: {cause}; name another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small reply can wait 40 ms
    return listener
