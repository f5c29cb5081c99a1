//! A function sees its caller leave, and the router still learns when the call ends.

use meitner_env_servers::Kind::{Node, PythonFastapi};

use crate::harness::{Client, Server, install_libraries};

fn leave(server: &Server, target: &str) -> Client {
    let mut client = server.connect();
    client.write(format!("GET {target} HTTP/1.1\r\nHost: test\r\n\r\n"));
    server.wait_for_log(&format!("began {target}"));
    client.half_close();
    client
}

/// The function goes on until `/finish` is called.
fn answers_once_finished(server: &Server, target: &str) {
    let mut client = leave(server, target);
    server.wait_for_log(&format!("left {target}"));
    assert_eq!(server.get("/finish").status, 200);
    client.reply().expect(499, "");
    assert!(server.log().contains(&format!("finished {target}")));
}

#[test]
fn node_answers_when_the_function_ends() {
    let code = "const { Readable } = require('stream');
let finish;
module.exports = async ({ request, response }) => {
    const { path } = request;
    if (path === '/finish') return finish(), { status: 200 };
    console.log('began', path);
    await Promise.all([request, response, request.socket].map((it) => new Promise((go) => it.on('close', go))));
    if (request.aborted) console.log('left', path);
    await new Promise((resolve) => (finish = resolve));
    console.log('finished', path);
    if (path === '/throw') throw new Error('cancelled');
    if (path !== '/stream') return { status: 200, body: 'late' };
    const body = new Readable({ read() { setImmediate(() => this.push('more')); } });
    return { status: 200, body: body.on('close', () => console.log('stopped')) };
}";
    let server = Server::with_code(Node, code);
    for target in ["/return", "/throw", "/stream"] {
        answers_once_finished(&server, target);
    }
    server.wait_for_log("stopped");
}

#[test]
fn a_node_callback_is_awaited_unless_the_function_listens_for_the_hang_up() {
    let code = "let finish;
module.exports = ({ request, response }, callback) => {
    const { path } = request;
    if (path === '/finish') return finish(), callback(200);
    if (path === '/later') {
        const watch = setInterval(() => request.aborted && (clearInterval(watch), console.log('left', path)), 1);
        finish = () => (console.log('finished', path), callback(200, 'late'));
    } else {
        ({ request, response, socket: request.socket })[path.slice(1)].on('close', () => {});
    }
    console.log('began', path);
}";
    let server = Server::with_code(Node, code);
    answers_once_finished(&server, "/later");
    for target in ["/request", "/response", "/socket"] {
        leave(&server, target).reply().expect(499, "");
    }
}

#[test]
fn fastapi_answers_when_the_function_ends() {
    let code = "import asyncio
from fastapi.responses import StreamingResponse
finish = asyncio.Event()
async def endless():
    while True:
        yield 'more'
        await asyncio.sleep(0.01)
async def main(request):
    path = request.url.path
    if path == '/finish': return finish.set()
    finish.clear()
    print('began', path, flush=True)
    while not await request.is_disconnected(): await asyncio.sleep(0.001)
    print('left', path, flush=True)
    await finish.wait()
    print('finished', path, flush=True)
    if path == '/throw': raise ValueError('cancelled')
    if path != '/stream': return 'late'
    async def stopped(): print('stopped', flush=True)
    return StreamingResponse(endless(), background=stopped)";
    install_libraries(PythonFastapi);
    let server = Server::with_code(PythonFastapi, code);
    for target in ["/return", "/throw", "/stream"] {
        answers_once_finished(&server, target);
    }
    server.wait_for_log("stopped");
}
