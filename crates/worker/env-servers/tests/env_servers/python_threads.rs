//! Which thread runs a Python function when calls overlap.

use meitner_env_servers::Kind::Python;

use crate::harness::{Client, Server, install_libraries};

fn begin(server: &Server, target: &str) -> Client {
    let mut client = server.connect();
    client.write(format!("GET {target} HTTP/1.1\r\nHost: test\r\n\r\n"));
    client
}

#[test]
fn overlapping_calls_of_a_function_with_state_take_turns_on_one_thread() {
    for (top, step) in [
        ("import sqlite3\ndatabase = sqlite3.connect(':memory:')", "database.execute('select 1')"),
        ("import threading\nown = threading.local()\nown.value = 1", "own.value"),
        ("", "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)"),
        ("count = 0", "global count; count += 1; mine = count; time.sleep(0.02); assert mine == count"),
    ] {
        let code = format!("import time\n{top}\ndef main():\n  time.sleep(0.05)\n  {step}\n  return 'done'");
        let server = Server::with_code(Python, &code);
        let calls: Vec<Client> = (0..6).map(|_| begin(&server, "/")).collect();
        for mut call in calls {
            call.reply().expect(200, "done");
        }
    }
}

#[test]
fn calls_of_a_function_without_state_still_overlap() {
    install_libraries(Python);
    let code = "import time\nfrom flask import request\nLONG = 3600
def main():
    print('called')
    time.sleep(LONG if request.args else 0)
    return 'done'";
    let server = Server::with_code(Python, code);
    let _slow = begin(&server, "/?slow");
    server.wait_for_log("called");
    server.get("/").expect(200, "done");
}

#[test]
fn slow_peers_and_endless_streams_do_not_hold_the_one_thread() {
    install_libraries(Python);
    let code = "import sqlite3
from flask import request, stream_with_context
database = sqlite3.connect(':memory:')
def rows():
    try:
        while True:
            yield database.execute('select ?', [request.path]).fetchone()[0]
    finally:
        print('closed', request.path)
def main():
    database.execute('select 1')
    if 'stream' in request.args:
        return stream_with_context(rows())
    return 'x' * 5_000_000 if 'large' in request.args else request.get_data()";
    let server = Server::with_code(Python, code);
    let mut streams = ["/a", "/b"].map(|path| (path, begin(&server, &format!("{path}?stream"))));
    for (_, stream) in &mut streams {
        stream.head().has("chunked");
    }
    let mut download = begin(&server, "/?large");
    let uploads = [
        ("POST / HTTP/1.1\r\nContent-", "Length: 2\r\n\r\nab"),
        ("POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\na", "b"),
        ("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n", "1\r\nb\r\n0\r\n\r\n"),
    ];
    for (start, end) in uploads {
        let mut upload = server.connect();
        upload.write(start);
        server.connect().call("POST /", "text/plain", "quick").expect(200, "quick");
        upload.write(end);
        upload.reply().expect(200, "ab");
    }
    assert_eq!(download.reply().body.len(), 5_000_000);
    for (path, mut stream) in streams {
        assert!((0..1000).all(|_| stream.chunk() == path));
        drop(stream);
        server.wait_for_log(&format!("closed {path}"));
    }
    let large = "y".repeat(3_000_000);
    assert!(server.connect().call("POST /", "text/plain", &large).body == large);
}
