use std::fs;

use meitner_env_servers::Kind::{self, Python, PythonFastapi};

use crate::harness::{Server, build, example, folder, install_libraries};

/// A server that sees no libraries until `libraries` appears in its folder.
fn bare(kind: Kind) -> Server {
    Server::start_with(kind, |launch| {
        launch.args.insert(0, "-S".into());
        launch.env.push(("MEITNER_LIBRARIES".into(), "libraries".into()));
    })
}

const RESULTS: &str = "
import datetime, sqlite3
database = sqlite3.connect(':memory:')
results = iter([
    'é', b'raw', {'b': 1, 'a': datetime.date(2020, 1, 2)}, ([1], 201), ('x', {'Content-Type': 'text/csv'}),
    ('gone', '410 Away', [('X-A', 1)]), ('', 204), (piece for piece in ['a', b'b']), None, ('x', {'A': 'b\\nC: d'}),
])
def main():
    database.execute('select 1')
    return next(results)
";

#[test]
fn return_values_mean_the_same_with_and_without_flask() {
    install_libraries(Python);
    for (server, prelude) in [(bare(Python), "\u{feff}"), (Server::start(Python), "import flask")] {
        server.load_code(&format!("{prelude}{RESULTS}").replace('\n', "\r\n")).expect(200, "");
        let mut client = server.connect();
        let mut next = || client.call("POST /", "text/plain", "unread");
        next().expect(200, "é").has("text/html; charset=utf-8");
        next().expect(200, "raw");
        next().expect(200, "{\"a\":\"Thu, 02 Jan 2020 00:00:00 GMT\",\"b\":1}\n").has("application/json");
        next().expect(201, "[1]\n");
        next().expect(200, "x").has("text/csv");
        next().expect(410, "gone").has("x-a: 1");
        next().expect(204, "");
        next().expect(200, "ab").has("chunked");
        for _none_then_bad_header_then_exception in 0..3 {
            next().mentions(500, "Internal Server Error");
        }
        server.wait_for_log("StopIteration");
    }
}

#[test]
fn flask_works_at_import_time_and_when_imported_late() {
    install_libraries(Python);
    let package = folder(&[
        ("early.py", "from flask import *\ncurrent_app.logger.debug('loaded')\ndef run(): abort(403)"),
        ("app/late.py", "def run():\n  from app import helper\n  return helper.read()"),
        (
            "app/helper.py",
            "from flask import request as r\ndef read(): return [r.args['a'], r.json, r.headers['X-Fission-Params-Id']]",
        ),
    ]);
    let early = Server::with_package(Python, package.path(), "early.run");
    early.get("/").mentions(403, "Forbidden");
    early.wait_for_log("loaded");
    let late = Server::with_package(Python, package.path(), "app.late.run");
    for _ in 0..2 {
        late.connect().call("POST /?a=b", "application/json", "1").expect(200, "[\"b\",1,\"7\"]\n");
    }
}

#[test]
fn a_missing_library_is_named_and_found_once_installed() {
    for (kind, code, name) in [
        (Python, "def main():\n  import flask\n  return flask.request.path", "flask"),
        (PythonFastapi, "def main(request): return request.url.path", "uvicorn"),
    ] {
        let server = bare(kind);
        server.load_code(code).mentions(500, name).has(&format!("x-meitner-missing-library: {name}"));
        std::os::unix::fs::symlink(install_libraries(kind), server.dir.path().join("libraries")).unwrap();
        server.load_code(code).expect(200, "");
        server.get("/found").mentions(200, "/found");
    }
}

#[test]
fn a_failed_load_gives_the_cause() {
    let server = bare(Python);
    server.load_code("\n1 / 0").mentions(500, "line 2").mentions(500, "ZeroDivisionError");
    server.load_code("def other(): pass").mentions(500, "no function 'main' (it has: other)");
    server.load_code("raise SystemExit(3)").mentions(500, "SystemExit");
    assert!(!server.load_code("import absent").mentions(500, "absent").head.contains("missing-library"));
}

#[test]
fn vendored_packages_beat_preinstalled_ones_but_not_the_standard_library() {
    install_libraries(Python);
    let package = folder(&[
        ("main.py", "import click, csv, six\ndef main(): return [click.MINE, six.MINE, csv.QUOTE_ALL]"),
        ("click/__init__.py", "MINE = 1"),
        ("six.py", "MINE = 2"),
        ("csv.py", ""),
    ]);
    for server in [Server::start(Python), Server::preloaded(Python)] {
        server.load(package.path(), "").expect(200, "");
        server.get("/").expect(200, "[1,2,1]\n");
    }
}

#[test]
fn werkzeug_alone_works_whether_or_not_flask_was_loaded_ahead() {
    install_libraries(Python);
    for code in [
        "from werkzeug.exceptions import abort\ndef main(): abort(418)",
        "def main():\n  import werkzeug\n  return werkzeug.Response('tea', 418)",
    ] {
        for server in [Server::start(Python), Server::preloaded(Python)] {
            server.load_code(code).expect(200, "");
            server.get("/").mentions(418, "tea");
        }
    }
}

#[test]
fn a_stream_is_flushed_piece_by_piece_and_declared_threads_overlap() {
    let code = "import threading
go = threading.Event()
def pieces():
    yield 'first'
    go.wait()
    yield 'second'
streams = [pieces()]
def main(): return streams.pop() if streams else go.set() or 'set'";
    let server = Server::with_variable(Python, "WSGI_MULTITHREAD", "true");
    server.load_code(code).expect(200, "");
    let mut client = server.connect();
    client.write("GET / HTTP/1.1\r\n\r\n");
    client.head().has("chunked");
    assert_eq!(client.chunk(), "first");
    server.get("/").expect(200, "set");
    assert_eq!(client.chunk(), "second");
}

#[test]
fn websockets() {
    let server =
        Server::with_code(Python, "def main(ws, clients): ws.send(f'{ws.receive()} {len(clients)}')");
    assert_eq!(server.connect().websocket_answer(), "hi 1");
    install_libraries(PythonFastapi);
    let code = "async def main(ws):\n  await ws.accept()\n  await ws.send_text(await ws.receive_text())";
    assert_eq!(Server::with_code(PythonFastapi, code).connect().websocket_answer(), "hi");
}

#[test]
fn fastapi_encodes_results_and_exceptions() {
    install_libraries(PythonFastapi);
    let hello = Server::with_package(PythonFastapi, &example("python-fastapi/hello.py"), "");
    hello.get("/?name=Lise").expect(200, r#"{"greeting":"Hello, Lise!"}"#);
    let code = "import fastapi\ndef main(request): raise fastapi.HTTPException(404, 'no')";
    Server::with_code(PythonFastapi, code).get("/").expect(404, r#"{"detail":"no"}"#);
}

#[test]
fn builds_read_requirements_in_any_encoding_and_pyproject_dependencies() {
    // pip names a file that it cannot find, which shows what it was asked for without a download.
    let wanted = "./absent-1-py3-none-any.whl";
    let utf16 = folder(&[]);
    let bytes: Vec<u8> = format!("\u{feff}{wanted}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(utf16.path().join("requirements.txt"), bytes).unwrap();
    let project = format!("\u{feff}[project]\r\ndependencies = [{wanted:?}]\r\n");
    for source in [utf16, folder(&[("pyproject.toml", &project)])] {
        let log = build(Python, source.path()).unwrap_err();
        assert!(log.contains("/out/absent-1-py3-none-any.whl"), "{log}");
    }
    let log = build(Python, folder(&[("pyproject.toml", "[")]).path()).unwrap_err();
    assert!(log.contains("pyproject.toml is not valid"), "{log}");
}

#[test]
fn a_vendored_framework_replaces_the_preloaded_one() {
    for (kind, name, function) in [
        (Python, "flask", "def main(): return [flask.request.path, flask.__file__]"),
        (PythonFastapi, "fastapi", "def main(request): return [request.url.path, fastapi.__file__]"),
    ] {
        let package = folder(&[("main.py", &format!("import {name}\n{function}"))]);
        let vendored = package.path().join(name);
        std::os::unix::fs::symlink(format!("{}/{name}", install_libraries(kind)), &vendored).unwrap();
        for server in [Server::start(kind), Server::preloaded(kind)] {
            server.load(package.path(), "").expect(200, "");
            server.get("/a").mentions(200, &format!("[\"/a\",\"{}", vendored.display()));
        }
    }
}

#[test]
fn logging_reaches_the_log() {
    let code = "import logging
def main():
    logging.getLogger('shop').info('named')
    logging.info('plain')
    logging.debug('detail')
    return ''";
    let configured = "import logging\nlogging.basicConfig(format='<%(message)s>', level='INFO')\ndef main():\n  \
         logging.debug('detail')\n  logging.info('own')\n  return ''";
    let log_of = |server: Server, code: &str| {
        server.load_code(code).expect(200, "");
        server.get("/").expect(200, "");
        server.log()
    };
    for server in [bare(Python), Server::preloaded(Python)] {
        assert_eq!(log_of(server, code), "named\nINFO:root:plain\n");
    }
    assert_eq!(
        log_of(Server::with_variable(Python, "LOG_LEVEL", "debug"), code),
        "named\nINFO:root:plain\nDEBUG:root:detail\n"
    );
    assert_eq!(log_of(Server::preloaded(Python), configured), "<own>\n");
}
