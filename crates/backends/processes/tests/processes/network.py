"""Uses the network as programs do, on the mocks that the test lists beside this file."""

import asyncio
import ctypes
import errno
import json
import os
import select
import signal
import socket
import struct
import tempfile
import threading
from pathlib import Path

MOCKS = json.loads(Path(__file__).with_name("mocks.json").read_text())
libc = ctypes.CDLL(None, use_errno=True)


def family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def echoed(connection):
    connection.sendall(b"ping")
    return connection.recv(4) == b"ping"


def tcp(host, port):
    with socket.create_connection((host, port), 30) as connection:
        return echoed(connection)


def udp(host, port):
    with socket.socket(family(host), socket.SOCK_DGRAM) as sender:
        sender.settimeout(30)
        sender.sendto(b"one", (host, port))
        sender.sendmsg([b"two"], [], 0, (host, port))
        return [(data, peer[1]) for data, peer in (sender.recvfrom(9), sender.recvfrom(9))] == [
            (b"one", port),
            (b"two", port),
        ]


def connected_udp(host, port):
    with socket.socket(family(host), socket.SOCK_DGRAM) as sender:
        sender.settimeout(30)
        sender.connect((host, port))
        return echoed(sender)


def resolves(name, _port):
    return socket.getaddrinfo(name, 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4][0]


def keeps_its_settings(host, port):
    with socket.socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.connect((host, port))
        no_delay = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) != 0
        flags = os.get_blocking(connection.fileno()) and not connection.get_inheritable()
        return no_delay and flags and echoed(connection)


def watched_before_connect(host, port):
    """The epoll is made first, and with low numbers and high ones, as the supervisor has some in use."""
    with select.epoll() as loop:
        for _ in range(3):
            spare = [os.open("/dev/null", os.O_RDONLY) for _ in range(12)]
            with socket.socket() as connection:
                connection.setblocking(False)
                loop.register(connection, select.EPOLLIN)
                connection.connect_ex((host, port))
                select.select([], [connection], [], 30)
                connection.send(b"ping")
                if loop.poll(30) != [(connection.fileno(), select.EPOLLIN)]:
                    return False
                loop.unregister(connection)
            os.close(spare[0])
    return True


def with_asyncio(host, port):
    async def one():
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"ping")
        answer = await reader.readexactly(4)
        writer.close()
        return answer

    async def many():
        return await asyncio.gather(*(one() for _ in range(20)))

    return asyncio.run(many()) == [b"ping"] * 20


def amid_signals(host, port):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.siginterrupt(signal.SIGALRM, False)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            for _ in range(50):
                with socket.socket() as connection:
                    connection.connect((host, port))
                    assert echoed(connection)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def serves_itself(host, port):
    with (
        socket.create_server((host, port), family=family(host)) as server,
        socket.create_connection(server.getsockname()[:2], 30) as client,
        server.accept()[0] as accepted,
    ):
        client.sendall(b"own")
        return accepted.recv(3) == b"own"


def serves_itself_by_udp(host, _port):
    with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=socket.SOCK_DGRAM) as client:
        server.bind((host, 0))
        client.sendto(b"own", server.getsockname())
        server.sendto(*server.recvfrom(3))
        return client.recv(3) == b"own"


def serves_itself_by_path(_host, _port):
    """The second client has to wait for room in the backlog."""
    path = os.path.relpath(os.path.join(tempfile.mkdtemp(), "socket"))
    server, first, second = (socket.socket(socket.AF_UNIX) for _ in range(3))
    server.bind(path)
    server.listen(0)
    first.connect(path)
    waiter = threading.Thread(target=second.connect, args=[path])
    waiter.start()
    socket.create_server(("127.0.0.1", 0)).close()
    accepted = [server.accept()[0] for _ in range(2)]
    waiter.join()
    second.sendall(b"own")
    return accepted[1].recv(3) == b"own" and os.stat(path).st_uid == os.getuid()


KEPT = []


def keeps_listening(host, port):
    KEPT.append(socket.create_server((host, port)))
    return True


def disconnected(host, port):
    """A socket of the host's that is free for other use."""
    connection = socket.create_connection((host, port), 30)
    libc.connect(connection.fileno(), struct.pack("H14x", socket.AF_UNSPEC), 16)
    connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return connection


def reconnects(host, port):
    with disconnected(*MOCKS["granted"]) as connection:
        connection.connect((host, port))
        return echoed(connection)


def fast_opens(host, port):
    with disconnected(*MOCKS["granted"]) as connection:
        return connection.sendto(b"ping", socket.MSG_FASTOPEN, (host, port)) == 4


def listens_on_the_host(_host, _port):
    with disconnected(*MOCKS["granted"]) as connection:
        connection.listen()
        return True


def binds_on_the_host(host, _port):
    with disconnected(*MOCKS["granted"]) as connection:
        connection.bind((host, 0))
        return True


def sends_from_the_same_port(host, port):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind(("0.0.0.0", port))
        sender.sendto(b"ping", (host, port))
        return sender.recv(4) == b"ping"


def gives_up_in_time(host, port):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50_000))
        connection.connect((host, port))


def takes_the_brokers_place(_host, _port):
    """With no filter given, the kernel's own answer would be EFAULT."""
    libc.syscall({"x86_64": 317, "aarch64": 277}[os.uname().machine], 1, 8, None)
    return errno.errorcode[ctypes.get_errno()]


def holds(host, port):
    for count in range(100):
        try:
            KEPT.append(socket.create_connection((host, port), 30))
        except OSError:
            return count
    return "all"


def main():
    results = []
    for probe, host, port in MOCKS["probes"]:
        try:
            results.append(globals()[probe](host, port))
        except OSError as error:
            results.append(errno.errorcode.get(error.errno, repr(error)))
    return {"results": results}
