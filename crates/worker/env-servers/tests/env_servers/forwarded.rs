//! A function sees the URL that its caller used, and its own path.

use meitner_env_servers::Kind::{self, Node, Python, PythonFastapi};

use crate::harness::{Server, install_libraries};

/// The function answers `PATH URL ROOT`, where the root ends with a slash.
fn check(kind: Kind, code: &str) {
    install_libraries(kind);
    let server = Server::with_code(kind, code);
    for (target, prefix, full, answer) in [
        ("/a?b=c", "", "/a?b=c", "/a https://shop.test:8443/a?b=c https://shop.test:8443/"),
        ("/a?b=c", "/api", "/api/a?b=c", "/a https://shop.test:8443/api/a?b=c https://shop.test:8443/api/"),
        ("/api", "/api", "/api/api", "/api https://shop.test:8443/api/api https://shop.test:8443/api/"),
        ("/?b=c", "/a%20b", "/a%20b?b=c", "/ https://shop.test:8443/a%20b?b=c https://shop.test:8443/a%20b/"),
    ] {
        let prefix =
            if prefix.is_empty() { String::new() } else { format!("X-Forwarded-Prefix: {prefix}\r\n") };
        let mut client = server.connect();
        client.write(format!(
            "GET {target} HTTP/1.1\r\nHost: shop.test:8443\r\nX-Forwarded-Proto: https\r\n\
             X-Fission-Full-Url: {full}\r\n{prefix}\r\n"
        ));
        client.reply().expect(200, answer);
    }
    server.get("/a").expect(200, "/a http://test/a http://test/");
}

#[test]
fn flask() {
    let code = "from flask import request, url_for
from werkzeug.urls import iri_to_uri
def main():
    urls = request.url, url_for('function', _external=True)
    return ' '.join([request.path, *map(iri_to_uri, urls)])";
    check(Python, code);
}

#[test]
fn fastapi() {
    let code = "from fastapi import Response
def main(request):
    assert request.url.include_query_params(z=1).path == request.url.components.path
    return Response(f'{request.url.path} {request.url} {request.base_url}')";
    check(PythonFastapi, code);
}

#[test]
fn node() {
    let code = "module.exports = ({ request: { path, protocol, host, hostname, originalUrl, baseUrl } }) => {
        const origin = `${protocol}://${hostname}${host.slice(hostname.length)}`;
        return { status: 200, body: `${path} ${origin}${originalUrl} ${origin}${baseUrl}/` };
    }";
    check(Node, code);
}
