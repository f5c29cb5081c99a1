use meitner_env_servers::Kind::Node;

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

#[test]
fn main_of_package_json_is_resolved_as_node_does() {
    let script = |name: &str| format!("module.exports = () => ({{ status: 200, body: '{name}' }})");
    let load = |main: &str, top: &str| {
        let package = folder(&[
            ("package.json", &format!(r#"{{"main": "{main}"}}"#)),
            ("dist/app.js", &script("app")),
            ("dist/index.js", &script("index")),
            (top, &script("unrelated")),
        ]);
        let server = Server::start(Node);
        (server.load(package.path(), ""), server)
    };
    for top in ["README", "tool.js", "index.js"] {
        for (main, body) in [("dist/app.js", "app"), ("./dist/app", "app"), ("dist", "index")] {
            let (loaded, server) = load(main, top);
            loaded.expect(200, "");
            server.get("/").expect(200, body);
        }
        load("absent.js", top).0.mentions(500, r#""main" of package.json is "absent.js""#);
    }
}

#[test]
fn a_fetch_response_is_sent() {
    let code = "module.exports = async ({ request }) => {
        if (request.path === '/text') return new Response('x', { status: 201 });
        if (request.path === '/away') return Response.redirect('https://example.com/', 307);
        if (request.path === '/echo') return new Response(require('node:stream').Readable.toWeb(request));
        return new Response(null, { status: 204, headers: [['Set-Cookie', 'a=1, 2'], ['Set-Cookie', 'b=2']] });
    }";
    let server = Server::with_code(Node, code);
    let mut client = server.connect();
    client.call("GET /text", "", "").expect(201, "x").has("content-type: text/plain;charset=utf-8");
    client.call("GET /away", "", "").expect(307, "").has("location: https://example.com/");
    client.call("GET /", "", "").expect(204, "").has("set-cookie: a=1, 2\r\n").has("set-cookie: b=2\r\n");
    client.write("POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    client.head().has("chunked");
    for piece in ["a", "b"] {
        client.write(format!("1\r\n{piece}\r\n"));
        assert_eq!(client.chunk(), piece);
    }
    Server::with_code(Node, "module.exports = (_, __) => new Response('two')").get("/").expect(200, "two");
}

#[test]
fn the_bytes_of_a_parsed_body_are_kept() {
    let code = "module.exports = ({ request }) => ({ status: 200, body: request.rawBody })";
    let server = Server::with_code(Node, code);
    for (content_type, body) in [
        ("application/json", r#"{"a":  1.0}"#),
        ("application/x-www-form-urlencoded", "a=%41"),
        ("text/plain", "\u{feff}é"),
    ] {
        server.connect().call("POST /", content_type, body).expect(200, body);
    }
}

/// The values are those of Express 5.3, except that it quotes a file name only where it must.
#[test]
fn attachments_and_types_are_as_in_express() {
    let code = "module.exports = ({ request, response }) => {
        const [method, name] = request.body;
        response[method](name).send(`${response.get('content-type')} | ${response.get('content-disposition') ?? ''}`);
    }";
    let server = Server::with_code(Node, code);
    for (method, name, headers) in [
        ("type", "webp", "image/webp | "),
        ("type", ".MP4", "video/mp4 | "),
        ("type", "a.md", "text/markdown; charset=utf-8 | "),
        ("type", "woff2", "font/woff2 | "),
        ("type", "constructor", "application/octet-stream | "),
        ("type", "application/json-patch+json", "application/json-patch+json | "),
        ("attachment", "a/b \"c\".pdf", r#"application/pdf | attachment; filename="b \"c\".pdf""#),
        ("attachment", "json", r#"application/octet-stream | attachment; filename="json""#),
        (
            "attachment",
            "报告 (1).zip",
            r#"application/zip | attachment; filename="?? (1).zip"; filename*=UTF-8''%E6%8A%A5%E5%91%8A%20%281%29.zip"#,
        ),
    ] {
        let body = serde_json::json!([method, name]).to_string();
        server.connect().call("POST /", "application/json", &body).expect(200, headers);
    }
}
