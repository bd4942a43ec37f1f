"""Running programs. As a script, it brings loopback up and then runs its arguments."""

import contextlib
import fcntl
import ipaddress
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

FEDWEAVE = str(Path(sys.executable).with_name("fedweave"))
ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--map-root-user", "--net"]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*UNSHARE, "true"]).returncode


def run(*command, isolated=False, **settings):
    """`isolated` gives it a network of its own where the kernel allows."""
    if isolated and can_isolate():
        command = (*UNSHARE, sys.executable, __file__, *command)
    # As in a user's shell, without what importing fedweave has set in this process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environment["PYTHONPATH"] = f"{ROOT}:{ROOT / 'tests'}"
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=600,
        env=environment,
        **settings,
    )


def listening(pid):
    """Returns the hosts on which a process waits for TCP or UDP, from its own network's tables."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    hosts = set()
    for table, waits in (("tcp", "0A"), ("tcp6", "0A"), ("udp", "07"), ("udp6", "07")):
        path = Path(f"/proc/{pid}/net/{table}")
        for fields in map(str.split, path.read_text().splitlines()[1:] if path.exists() else []):
            if fields[3] == waits and f"socket:[{fields[9]}]" in sockets:
                words = np.frombuffer(bytes.fromhex(fields[1].partition(":")[0]), ">u4")
                host = ipaddress.ip_address(words.astype("=u4").tobytes())
                hosts.add(str(getattr(host, "ipv4_mapped", None) or host))
    return hosts


def listeners():
    """Describes this process and each of its descendants that listens."""
    found = []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error):  # it has ended
            if hosts := listening(process.pid):
                is_apart = not Path(f"/proc/{process.pid}/ns/net").samefile("/proc/self/ns/net")
                found.append({"name": process.name(), "hosts": sorted(hosts), "is_apart": is_apart})
    return found


if __name__ == "__main__":
    SET_FLAGS, UP = 0x8914, 1
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execv(sys.argv[1], sys.argv[1:])
