"""Running programs. As a script, it brings loopback up and then runs its arguments."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

FEDWEAVE = str(Path(sys.executable).with_name("fedweave"))
ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--map-root-user", "--net"]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*UNSHARE, "true"]).returncode


def run(*command, isolated=False, **settings):
    """`isolated` gives it a network of its own where the kernel allows, for TFF's open worker."""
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


if __name__ == "__main__":
    SET_FLAGS, UP = 0x8914, 1
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execv(sys.argv[1], sys.argv[1:])
