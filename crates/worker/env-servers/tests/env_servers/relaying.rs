//! Functions that answer with the headers of another server's response.

use meitner_env_servers::Kind::{self, Node, Python, PythonFastapi};

use crate::harness::{Server, install_libraries};

const TEXT: &str = r#"{"from":"upstream"}"#;

/// A body that a client has decoded loses its coding. One that is still encoded, at `/encoded`, keeps it.
fn check(kind: Kind, code: &str, ways: &[&str], codings: &[&str]) {
    let server = Server::with_code(kind, code);
    let mut client = server.connect();
    for way in ways {
        for coding in codings {
            for framing in ["chunked", "length"] {
                let reply = client.call(&format!("GET /{way}?coding={coding}&framing={framing}"), "", "");
                let says = |header: &str| reply.head.contains(header);
                assert!(says("content-length") != says("transfer-encoding"), "{way} {coding}: {reply:?}");
                assert_eq!(says("content-encoding"), way.starts_with("encoded"), "{way} {coding}: {reply:?}");
                reply.has("x-upstream: 1");
                if !way.starts_with("encoded") {
                    reply.expect(200, TEXT);
                }
            }
        }
    }
}

#[test]
fn node() {
    let code = r#"const zlib = require('node:zlib');
    const encoders = { identity: Buffer.from, gzip: zlib.gzipSync, deflate: zlib.deflateSync, br: zlib.brotliCompressSync };
    const encode = (coding) => encoders[coding]('{"from":"upstream"}');
    const upstream = require('node:http').createServer((request, response) => {
        const [, coding, framing] = request.url.split('/');
        response.setHeader('X-Upstream', 1);
        if (coding !== 'identity') response.setHeader('Content-Encoding', coding);
        if (framing === 'chunked') response.flushHeaders();
        response.end(encode(coding));
    }).listen(0, '127.0.0.1');
    const listening = require('node:events').once(upstream, 'listening');
    module.exports = async ({ request: { path, query }, response }) => {
        await listening;
        const got = await fetch(`http://127.0.0.1:${upstream.address().port}/${query.coding}/${query.framing}`);
        const headers = Object.fromEntries(got.headers);
        if (path === '/fetched') return got;
        if (path === '/rewrapped') return new Response(got.body, got);
        if (path === '/parts') return { status: got.status, body: got.body, headers: got.headers };
        if (path === '/text') return { status: 200, body: await got.text(), headers };
        if (path === '/express') return void response.set(headers).send(Buffer.from(await got.arrayBuffer()));
        if (path === '/encoded') return { status: 200, body: encode(query.coding), headers };
        return new Response(encode(query.coding), got);
    }"#;
    let ways = ["text", "express", "fetched", "rewrapped", "parts"];
    check(Node, code, &ways, &["identity", "gzip", "deflate", "br"]);
    check(Node, code, &["encoded", "encoded-stream"], &["gzip", "deflate", "br"]);
}

/// What `requests` or `httpx` gives.
const UPSTREAM: &str = r#"
import gzip, zlib
def upstream(path, query):
    text = b'{"from":"upstream"}'
    headers = {'X-Upstream': '1', 'Connection': 'keep-alive'}
    encoded = {'identity': bytes, 'gzip': gzip.compress, 'deflate': zlib.compress}[query['coding']](text)
    if query['coding'] != 'identity':
        headers['Content-Encoding'] = query['coding']
    headers.update({'Transfer-Encoding': 'chunked'} if query['framing'] == 'chunked' else {'Content-Length': str(len(encoded))})
    body = encoded if 'encoded' in path else text
    return iter([b'', body]) if 'stream' in path else body, 200, headers
"#;

fn check_python(kind: Kind, function: &str) {
    install_libraries(kind);
    let code = format!("{UPSTREAM}{function}");
    check(kind, &code, &["whole", "stream"], &["identity", "gzip", "deflate"]);
    check(kind, &code, &["encoded", "encoded-stream"], &["gzip", "deflate"]);
}

#[test]
fn flask() {
    check_python(
        Python,
        "from flask import request\ndef main(): return upstream(request.path, request.args)",
    );
}

#[test]
fn fastapi() {
    let function = "from fastapi.responses import Response, StreamingResponse
def main(request):
    kind = StreamingResponse if 'stream' in request.url.path else Response
    return kind(*upstream(request.url.path, request.query_params))";
    check_python(PythonFastapi, function);
}
