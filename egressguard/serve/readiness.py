"""Telling systemd that the guard serves, for a unit with `Type=notify`.

A restart at SIGUSR2 keeps the process and its listeners, so there is nothing more to tell then.
"""

import logging
import os
import socket

logger = logging.getLogger(__name__)


def notify_ready() -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            # A leading @ stands for the zero byte of an abstract socket's name.
            manager.sendto(b"READY=1", f"\0{address[1:]}" if address.startswith("@") else address)
    except OSError as error:
        logger.warning("cannot tell the service manager that the guard is ready (%s)", error)
