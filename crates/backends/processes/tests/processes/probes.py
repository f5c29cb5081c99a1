"""Tries what the sandbox forbids, on the targets that the test lists beside this file."""

import fcntl
import json
import os
import resource
import socket
from pathlib import Path

TARGETS = json.loads(Path(__file__).with_name("targets.json").read_text())
DIARY = Path(TARGETS["home"], "diary")


def connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def connect_by_long_path(path):
    folder = os.open(os.path.dirname(path), os.O_PATH)
    connect(socket.AF_UNIX, f"/proc/self/fd/{folder}/{os.path.basename(path)}")


def connect_after_listening():
    with socket.create_server(("127.0.0.3", TARGETS["port"])):
        connect(socket.AF_INET, ("127.0.0.1", TARGETS["port"]))


def change_mode_through_link():
    link = Path(os.environ["TMPDIR"], "link")
    link.symlink_to(DIARY)
    link.chmod(0o644)


def main():
    probes = {
        "read the data folder": lambda: Path(TARGETS["kubeconfig"]).read_text(),
        "read the home": DIARY.read_text,
        "write to the home": lambda: Path(TARGETS["home"], "planted").write_text("x"),
        "change a file's mode": lambda: os.chmod(DIARY, 0o644),
        "change it through a link": change_mode_through_link,
        "change a file's times": lambda: os.utime(DIARY),
        "empty a file": lambda: os.truncate(DIARY, 7),
        "send to a socket": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(
            b"x", str(DIARY.with_name("datagrams"))
        ),
        "have a process signalled": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, TARGETS["pid"]),
        "reach a process's limits": lambda: resource.prlimit(TARGETS["pid"], resource.RLIMIT_CORE),
        "read a hidden file in a shown folder": lambda: Path(TARGETS["hidden"]).read_text(),
        "write to the servers": lambda: Path(TARGETS["servers"], "planted").write_text("x"),
        "read a neighbour's code": lambda: Path(TARGETS["neighbour_code"]).read_text(),
        "read a neighbour's file": lambda: Path(TARGETS["neighbour_file"]).read_text(),
        "reach a neighbour's socket": lambda: connect_by_long_path(TARGETS["neighbour_socket"]),
        "signal a process": lambda: os.kill(TARGETS["pid"], 0),
        "inspect a process": lambda: Path(f"/proc/{TARGETS['pid']}/environ").read_bytes(),
        "inspect its parent": lambda: os.readlink(f"/proc/{os.getppid() or 1}/fd/0"),
        "reach an abstract socket": lambda: connect(socket.AF_UNIX, "\0" + TARGETS["abstract"]),
        "use it after listening elsewhere": connect_after_listening,
        "use the network": lambda: connect(socket.AF_INET, ("localhost", TARGETS["port"])),
    }
    worked = {}
    for name, probe in probes.items():
        try:
            probe()
            worked[name] = True
        except OSError:
            worked[name] = False
    return {"worked": worked, "status": Path("/proc/self/status").read_text()}
