"""The zygote from which one tenant's instances are forked, so that each need not start Python and Flask.

It runs outside any sandbox, and so never reads a request itself and never runs a function's code. The
first process of a new sandbox connects and sends the steps to enter it (`ForkRequest` in the sandbox crate):

    zygote ── waiter ── instance

The waiter is needed because only a child enters a PID namespace. It says how the instance ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, NoReturn

MAX_DESCRIPTORS = 32
PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS = 4, 38
CAPABILITIES_V3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)
_setns, _prctl, _capset, _syscall = _libc.setns, _libc.prctl, _libc.capset, _libc.syscall


def serve(listener: socket.socket, prepare: Callable[[], None]) -> None:
    """Returns only in a new instance, once that is in its sandbox. Calls `prepare` before each fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        sandbox, _ = listener.accept()
        with sandbox:
            prepare()
            try:
                if os.fork():
                    continue
            except OSError as error:
                _tell(sandbox, {"NotStarted": f"cannot fork: {error}"})
                continue
            try:
                listener.close()
                return _become_instance(sandbox)
            except BaseException as error:
                _end(sandbox, {"NotStarted": f"cannot enter the sandbox: {error!r}"})


def _become_instance(sandbox: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    start, descriptors, _, _ = socket.recv_fds(sandbox, 1, MAX_DESCRIPTORS)
    with sandbox.makefile("rb") as rest:
        request = json.loads(start + rest.readline())
    _join(request["namespaces_before_fork"], descriptors)
    if instance := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        code = os.waitstatus_to_exitcode(os.waitpid(instance, 0)[1])
        _end(sandbox, {"Exited": code} if code >= 0 else {"Signalled": -code})
    _enter(request, descriptors)
    for standard in (1, 2):
        os.dup2(descriptors[request["output"]], standard)
    ready = descriptors[request["ready"]]
    _close_all_but({0, 1, 2, ready, sandbox.fileno()})
    if platform := sys.modules.get("platform"):
        vars(platform)["_uname_cache"] = None  # It holds the host's name.
    os.environ.clear()
    os.environ.update(request["variables"], MEITNER_READY_FD=str(ready))


def _enter(request: dict[str, Any], descriptors: list[int]) -> None:
    """The steps that the sandbox's first process took, in its order."""
    os.setsid()
    os.umask(0o022)
    for cgroup in request["cgroups"]:
        os.write(descriptors[cgroup], b"0")
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")
    _join(request["namespaces"], descriptors)
    if (user := request["user"]) is not None:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    _join(request["namespaces_as_user"], descriptors)
    for limit, value in request["limits"]:
        resource.setrlimit(limit, (value, value))
    _call(_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_capset, struct.pack("II", CAPABILITIES_V3, 0), bytes(24))
    if landlock := request["landlock"]:
        _call(_syscall, landlock["call"], descriptors[landlock["ruleset"]], 0)
    _filter_system_calls(request["seccomp"], descriptors)
    # Running a program would do this. Without it, /proc/self is root's.
    _call(_prctl, PR_SET_DUMPABLE, 1, 0, 0, 0)
    os.chdir(request["working_folder"])


def _filter_system_calls(seccomp: dict[str, Any], descriptors: list[int]) -> None:
    steps = seccomp["filter"]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    calls = _call(_syscall, seccomp["call"], seccomp["mode"], seccomp["flags"], program)
    if seccomp["broker"] is not None:
        with socket.socket(fileno=descriptors[seccomp["broker"]]) as broker:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", calls))
            broker.sendmsg([b"\0"], [rights], seccomp["send_flags"])


def _close_all_but(kept: set[int]) -> None:
    """Also what a library has opened in the zygote, which only running a program would close."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept:
        with contextlib.suppress(OSError):  # The listing's own is closed already.
            os.close(descriptor)


def _join(namespaces: list[int], descriptors: list[int]) -> None:
    for namespace in namespaces:
        _call(_setns, descriptors[namespace], 0)


def _call(function: Any, *arguments: int | bytes) -> int:
    result: int = function(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")
    return result


def _tell(sandbox: socket.socket, status: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # The sandbox is gone, and needs no answer.
        sandbox.sendall(json.dumps(status).encode() + b"\n")


def _end(sandbox: socket.socket, status: dict[str, Any]) -> NoReturn:
    try:
        _tell(sandbox, status)
    finally:
        os._exit(1)
