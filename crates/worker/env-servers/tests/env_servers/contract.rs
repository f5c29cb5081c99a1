//! What every server promises, checked with a function that logs `called` and echoes `METHOD PATH BODY`.

use meitner_env_servers::Kind;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Server, install_libraries, wait_until};

pub fn check(mut server: Server) {
    let mut client = server.connect();
    for request in ["PATCH /a/b", "POST /specialize", "POST /v2/specialize", "PUT /healthz", "DELETE /docs"] {
        client.call(request, "text/plain", "é").expect(200, &format!("{request} é"));
    }
    let large = "x".repeat(900_000);
    assert!(client.call("POST /", "text/plain", &large).body == format!("POST / {large}"));
    client.write(
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n",
    );
    client.write("2\r\nab\r\n1\r\nc\r\n0\r\n\r\n");
    client.reply().expect(200, "POST / abc");

    // A request that is stuck holds up no other.
    client.write("POST /slow HTTP/1.1\r\nHost: a\r\nContent-Type: text/plain\r\nContent-Length: 2\r\n\r\na");
    server.connect().call("POST /quick", "text/plain", "b").expect(200, "POST /quick b");
    client.write("b");
    client.reply().expect(200, "POST /slow ab");

    server.wait_for_log("called");
    assert!(!server.log().contains("/quick"), "there is an access log");
    kill_process(Pid::from_child(&server.child), Signal::TERM).unwrap();
    wait_until(|| server.child.try_wait().unwrap().is_some());
    wait_until(|| std::os::unix::net::UnixStream::connect(server.dir.path().join("socket")).is_err());
}

#[test]
fn python() {
    install_libraries(Kind::Python);
    let code = "from flask import request
def main():
    print('called')
    return f'{request.method} {request.path} {request.get_data(as_text=True)}'";
    check(Server::with_code(Kind::Python, code));
}

#[test]
fn python_fastapi() {
    install_libraries(Kind::PythonFastapi);
    let code = "from fastapi import Response
async def main(request):
    print('called')
    return Response(f'{request.method} {request.url.path} '.encode() + await request.body())";
    check(Server::with_code(Kind::PythonFastapi, code));
}

#[test]
fn node() {
    let code = "module.exports = async ({ request: { method, path, body } }) => {
        console.log('called');
        return { status: 200, body: `${method} ${path} ${body}` };
    }";
    check(Server::with_code(Kind::Node, code));
}

#[test]
fn binary() {
    let code = "\u{feff}echo called >&2\r\nprintf '%s %s ' $REQUEST_METHOD $REQUEST_URI\r\ncat\r\n";
    check(Server::with_code(Kind::Binary, code));
}

#[test]
fn nothing_is_served_before_a_load_and_a_bad_one_is_explained() {
    for kind in Kind::ALL {
        if kind == Kind::PythonFastapi {
            install_libraries(kind);
        }
        let server = Server::start(kind);
        server.get("/").mentions(500, "no function is loaded");
        server.connect().call("POST /v2/specialize", "application/json", "{").mentions(400, "bad specialize");
        server.load(&server.dir.path().join("absent"), "").mentions(500, "absent").has("text/plain");
    }
}
