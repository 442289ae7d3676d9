"""Relays TCP connections from a listening socket to somewhere it cannot otherwise reach."""

import contextlib
import socket
import threading
from collections.abc import Callable


def relay(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    """Serves in the background until `listener` is closed. `connect` opens the far end."""
    threading.Thread(target=_accept, args=(listener, connect), daemon=True).start()


def _accept(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with contextlib.suppress(OSError):
        while True:
            near, _ = listener.accept()
            threading.Thread(target=_serve, args=(near, connect), daemon=True).start()


def _serve(near: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with contextlib.suppress(OSError), near, contextlib.closing(connect()) as far:
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_copy, args=(far, near), daemon=True)
        back.start()
        _copy(near, far)
        back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
