use meitner_servers::Kind::Node;

use crate::harness::{Server, example, folder, install_libraries};

#[test]
fn three_calling_conventions_in_both_module_systems() {
    Server::with_package(Node, &example("node/hello.js"), "")
        .get("/")
        .expect(200, "Hello, world!\n")
        .has("text/html");
    let callback =
        "\u{feff}module.exports = (c, done) => { setImmediate(done, 201, [c.request.query], {'X-A': 1}) }";
    Server::with_code(Node, callback).get("/?a=1&a=2").expect(201, r#"[{"a":["1","2"]}]"#).has("x-a: 1");
    let module = "import os from 'node:os'; await 1;
        export default async (c) => ({ status: 200, body: Buffer.from(c.request.get('X-Fission-Params-Id')) })";
    Server::with_code(Node, module).get("/").expect(200, "7").has("application/octet-stream");
    let express = "module.exports = ({ response }) => { response.cookie('a', 'b c').redirect('/é') }";
    Server::with_code(Node, express).get("/").mentions(302, "/%C3%A9").has("set-cookie: a=b%20c; path=/");
}

#[test]
fn entry_points_pick_a_file_and_an_export() {
    let package = folder(&[
        ("a.js", "exports.run = () => ({ status: 200, body: 'a' })"),
        ("index.js", "module.exports = () => ({ status: 200, body: 'index' })"),
        ("lib/b.mjs", "export const run = () => ({ status: 200, body: 'b' })"),
    ]);
    for (entry_point, body) in [("", "index"), ("index.js", "index"), ("a.run", "a"), ("lib/b.run", "b")] {
        Server::with_package(Node, package.path(), entry_point).get("/").expect(200, body);
    }
    let server = Server::start(Node);
    server.load(package.path(), "a.walk").mentions(500, "it exports: run");
    server.load(package.path(), "c").mentions(500, "a.js, index.js");
    server.load_code("\nnull.x").mentions(500, "deployarchive:2");
}

#[test]
fn bodies_are_parsed_and_errors_end_one_request_only() {
    let code = "module.exports = async ({ request: { path, body } }) => {
        if (path === '/throw') throw new Error('thrown');
        if (path === '/stray') Promise.reject(new Error('stray'));
        if (path !== '/nothing') return { status: 200, body: { body } };
    }";
    let server = Server::with_code(Node, code);
    let mut client = server.connect();
    client.call("POST /", "Application/JSON", "\u{feff}[1]").expect(200, r#"{"body":[1]}"#);
    client
        .call("POST /", "application/x-www-form-urlencoded", "a=b+c")
        .expect(200, r#"{"body":{"a":"b c"}}"#);
    client.call("POST /", "application/octet-stream", "A").mentions(200, r#""data":[65]"#);
    client.call("POST /", "application/json", "{").mentions(400, "cannot parse");
    client.call("POST /", "text/plain", &"x".repeat(2 << 20)).mentions(413, "BODY_PARSER_LIMIT");
    client.call("GET /throw", "", "").expect(500, "Internal Server Error");
    client.call("GET /nothing", "", "").expect(500, "Internal Server Error");
    client.call("GET /stray", "", "").expect(200, "{}");
    server.wait_for_log("Error: stray");
    client.call("POST /", "image/png", "unread").expect(200, "{}");
}

#[test]
fn a_stream_is_flushed_piece_by_piece() {
    let server = Server::with_code(Node, "module.exports = (c) => ({ status: 200, body: c.request })");
    let mut client = server.connect();
    client.write("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    client.head().has("chunked");
    for piece in ["a", "b"] {
        client.write(format!("1\r\n{piece}\r\n"));
        assert_eq!(client.chunk(), piece);
    }
}

#[test]
fn libraries_are_asked_for_and_then_found() {
    let chat =
        "module.exports = (ws, clients) => ws.on('message', (text) => ws.send(`${text} ${clients.size}`))";
    let required =
        "const m = require('minimist'); module.exports = () => ({ status: 200, body: m(['a'])._ })";
    let imported = "import m from 'minimist'; export default () => ({ status: 200, body: m(['a'])._ })";
    for (code, name) in [(chat, "ws"), (required, "minimist"), (imported, "minimist")] {
        let dir = folder(&[]);
        let libraries = dir.path().join("libraries");
        let setting = ("MEITNER_LIBRARIES".to_owned(), libraries.display().to_string());
        let server = Server::start_with(Node, |launch| launch.env.push(setting));
        server.load_code(code).mentions(500, name).has(&format!("x-meitner-missing-library: {name}"));
        std::os::unix::fs::symlink(install_libraries(Node), libraries).unwrap();
        server.load_code(code).expect(200, "");
        if code == chat {
            assert_eq!(server.connect().websocket_answer(), "hi 1");
        } else {
            server.get("/").expect(200, r#"["a"]"#);
        }
    }
}
