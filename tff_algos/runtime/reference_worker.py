"""A program that runs TFF's worker in a network of its own, behind a Unix socket.

Its arguments are the worker's binary, a free port and the socket's path. It imports only the
standard library, because a process that already has threads can't enter a user namespace.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import threading

_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG = 1
_CHUNK_BYTES = 1 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def main(binary: str, port: str, path: str) -> int:
    """Prints why the worker can't be isolated, or else an empty line, and runs until it ends."""
    reason = _leave_the_network()
    _die_with_parent()  # only now, since a new user namespace may undo it
    print(reason, flush=True)  # fails if the parent has died already
    if reason:
        return 1
    worker = subprocess.Popen(
        [binary, f"--port={port}"], stdout=subprocess.DEVNULL, preexec_fn=_die_with_parent
    )
    signal.signal(signal.SIGTERM, lambda *_: worker.kill())
    threading.Thread(target=_relay, args=(path, int(port)), daemon=True).start()
    return worker.wait()


def _leave_the_network() -> str:
    """Leaves this process with only a loopback interface, or returns why it can't."""
    # Only root may make a network namespace without a user namespace around it.
    if any(_libc.unshare(_CLONE_NEWNET | flag) == 0 for flag in (0, _CLONE_NEWUSER)):
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        except OSError as error:  # AppArmor may grant the namespace, but no rights in it
            return str(error.strerror)
        return ""
    reason = os.strerror(ctypes.get_errno())
    return "" if [name for _, name in socket.if_nameindex()] == ["lo"] else reason


def _die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _relay(path: str, port: int) -> None:
    """Joins each connection to the Unix socket with a new one to the worker."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    while True:
        outside, _ = listener.accept()
        try:
            inside = socket.create_connection(("127.0.0.1", port))
        except OSError:  # the worker is still starting, and gRPC will try again
            outside.close()
            continue
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for ends in ((outside, inside), (inside, outside)):
            threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(_CHUNK_BYTES):
            target.sendall(chunk)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
