"""A package index for pip, npm and Go, and proxies in front of it. All are on loopback and want a password.

Run with a certificate and its key. Prints the ports as JSON. The proxies lead to this index and nowhere else.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import select
import socket
import ssl
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LOGIN = b"me:open@sesame"
BASIC = "Basic " + base64.b64encode(LOGIN).decode()
PORTS: dict[str, int] = {}


def zipped(files: dict[str, str]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarball(name: str) -> bytes:
    data = io.BytesIO()
    manifest = json.dumps({"name": name, "version": "1.0.0"}).encode()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    return data.getvalue()


METADATA = "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n"
WHEEL_NAME = "greeting-1.0-py3-none-any.whl"
WHEEL = zipped(
    {
        "greeting.py": "",
        "greeting-1.0.dist-info/METADATA": METADATA,
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
)
GO_MOD = "module example.test/greeting\n"
GO_FILES = {"go.mod": GO_MOD, "greeting.go": 'package greeting\nconst Text = "hello"\n'}
FILES = {
    f"/stored/{WHEEL_NAME}": WHEEL,
    f"/files/{WHEEL_NAME}.metadata": METADATA.encode(),
    "/files/greeting.tgz": tarball("greeting"),
    "/files/@team/greeting.tgz": tarball("@team/greeting"),
    "/npm/locked/-/locked-1.0.0.tgz": tarball("locked"),
    "/go/example.test/greeting/@v/v1.0.0.info": b'{"Version": "v1.0.0"}',
    "/go/example.test/greeting/@v/v1.0.0.mod": GO_MOD.encode(),
    "/go/example.test/greeting/@v/v1.0.0.zip": zipped(
        {f"example.test/greeting@v1.0.0/{name}": text for name, text in GO_FILES.items()}
    ),
    "/account": b"private",
    # Artifactory gives out the caller's settings for npm, with the password.
    "/npm/auth": LOGIN,
    "/npm/auth/team": LOGIN,
    "/npm/profile": b'{"password": "%s"}' % LOGIN,
    "/simple/profile/": b"<p>%s</p>" % LOGIN,
    "/go/auth": LOGIN,
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status: int, body: bytes, kind: str = "application/octet-stream", to: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if to:
            self.send_header("Location", to)
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status: int) -> None:
        """Quotes the request, as some real error pages do."""
        self.answer(status, str(self.headers).encode(), "text/plain")

    def serve_index(self, scheme: str, is_open: bool) -> None:
        path = unquote(urlsplit(self.path).path)
        if not is_open and self.headers["Authorization"] != BASIC:
            self.refuse(401)
        elif path == "/simple/greeting/":
            link = f"../../files/{WHEEL_NAME}#sha256={hashlib.sha256(WHEEL).hexdigest()}"
            page = f'<!DOCTYPE html><a data-dist-info-metadata="true" href="{link}">{WHEEL_NAME}</a>'
            self.answer(200, page.encode(), "text/html")
        elif path == f"/files/{WHEEL_NAME}":
            self.answer(302, b"", to=f"/stored/{WHEEL_NAME}")
        elif path == "/npm/login":
            self.answer(302, b"", to="/npm/auth/team")
        elif path in ("/npm/greeting", "/team/@team/greeting"):
            name = path.split("/", 2)[2]
            login = "" if is_open else "me:open%40sesame@"
            dist = {"tarball": f"{scheme}://{login}{self.headers['Host']}/files/{name}.tgz"}
            versions = {"1.0.0": {"name": name, "version": "1.0.0", "dist": dist}}
            self.answer(200, json.dumps({"name": name, "versions": versions}).encode(), "application/json")
        elif path in FILES:
            self.answer(200, FILES[path])
        else:
            self.refuse(404)


class Index(Handler):
    def do_GET(self) -> None:
        # Under this name it is a public index, which only the proxies can reach.
        self.serve_index("https", self.headers["Host"].startswith("public.test"))


class Proxy(Handler):
    def do_GET(self) -> None:
        if self.headers["Proxy-Authorization"] == BASIC:
            self.serve_index("http", self.headers["Host"] == "public.test")
        else:
            self.refuse(407)

    def do_TRACE(self) -> None:
        self.refuse(200)

    def do_CONNECT(self) -> None:
        if self.headers["Proxy-Authorization"] != BASIC:
            self.refuse(407)
            return
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self.tunnel()

    def tunnel(self) -> None:
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", PORTS["index"])) as index:
            other = {self.connection: index, index: self.connection}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(65536)):
                        return
                    other[ready].sendall(data)


class Socks(Proxy):
    def handle(self) -> None:
        def field() -> bytes:
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1)
        field()
        self.wfile.write(b"\x05\x02")
        self.rfile.read(1)
        if field() + b":" + field() == LOGIN:
            self.wfile.write(b"\x01\x00")
            self.rfile.read(4)
            field()
            self.rfile.read(2)
            self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
            self.tunnel()


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1], sys.argv[2])
    handlers: dict[str, type[Handler]] = {"index": Index, "http": Proxy, "https": Proxy, "socks5": Socks}
    for name, handler in handlers.items():
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if name in ("index", "https"):
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        PORTS[name] = server.server_address[1]
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps(PORTS), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
