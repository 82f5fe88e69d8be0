"""Whether a server could listen where it is told to."""

import socket

from autorule.core.errors import UsageError


def require_free(host: str, port: int, setting: str) -> None:
    """Or whatever holds it would answer the health check, in place of the new server."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. "
            f"Stop what holds it, or change {setting}."
        ) from None
