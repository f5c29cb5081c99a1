//! One instance holds all of a function's WebSockets, and takes its ordinary calls too.

use meitner_env_servers::Kind::{self, Node, Python, PythonFastapi};

use crate::harness::{Client, Server, install_libraries};

const CLIENTS: usize = 200;

/// The function greets a socket, sends each message to all, and answers an ordinary call with `plain`.
fn check(kind: Kind, code: &str) -> Server {
    install_libraries(kind);
    let server = Server::with_code(kind, code);
    let mut clients: Vec<Client> = (0..CLIENTS).map(|_| join(&server)).collect();
    for text in ["one", "two", "three", "four"] {
        server.get("/").expect(200, "plain");
        // Some leave without a word while the message goes round.
        clients.last_mut().unwrap().send_message(text);
        clients.drain(..CLIENTS / 5);
        for client in &mut clients {
            assert_eq!(client.message(), text);
        }
    }
    server
}

fn join(server: &Server) -> Client {
    let mut client = server.connect();
    client.open_websocket();
    assert_eq!(client.message(), "hello");
    client
}

const CHAT: &str = "
def main(ws=None, clients=None):
    record()
    if ws is None:
        return 'plain'
    ws.send('hello')
    while text := ws.receive():
        record()
        for client in clients:
            client.send(text)
";

#[test]
fn python() {
    check(Python, &format!("def record(): pass{CHAT}"));
    check(
        Python,
        &format!("from flask import request\nseen = []\ndef record(): seen.append(request.path){CHAT}"),
    );
}

#[test]
fn python_with_a_sqlite_connection() {
    let record = "import sqlite3\nfrom flask import request\ndatabase = sqlite3.connect(':memory:')
def record(): database.execute('select ?', [request.path])";
    check(Python, &format!("{record}{CHAT}"));
}

#[test]
fn a_python_client_that_does_not_read_is_dropped() {
    let code = "def main(ws, clients):
    ws.send('hello')
    if ws.receive():
        clients[0].send('x' * 10_000_000)
        ws.send(str(len(list(clients))))";
    let server = Server::with_code(Python, code);
    let (_deaf, mut sender) = (join(&server), join(&server));
    sender.send_message("go");
    assert_eq!(sender.message(), "1");
}

#[test]
fn fastapi() {
    let code = "from fastapi import Request, Response
async def main(ws, clients):
    if isinstance(ws, Request):
        return Response('plain')
    await ws.accept()
    await ws.send_text('hello')
    async for text in ws.iter_text():
        for client in clients:
            await client.send_text(text)";
    check(PythonFastapi, code);
}

#[test]
fn node() {
    let code = "module.exports = (ws, clients) => {
        if (ws.request) return clients(200, 'plain');
        ws.on('message', (text) => clients.forEach((client) => client.send(String(text))));
        ws.send('hello');
    }";
    check(Node, code);
}
