//! What a Node function may return.

use meitner_env_servers::Kind::Node;

use crate::harness::Server;

#[test]
fn binary_bodies_are_sent_as_bytes() {
    let code = "const bytes = () => new TextEncoder().encode('abc');
const bodies = {
    blob: () => new Blob(['abc'], { type: 'text/csv' }),
    untyped: () => new Blob(['abc']),
    buffer: () => bytes().buffer,
    array: bytes,
    view: () => new DataView(bytes().buffer),
    response: () => new Response('abc', { headers: { 'content-type': 'text/csv' } }),
};
module.exports = ({ request }) => ({ status: 201, body: bodies[request.path.slice(1)](), headers: request.query })";
    let server = Server::with_code(Node, code);
    for target in ["/untyped", "/buffer", "/array", "/view"] {
        server.get(target).expect(201, "abc").has("application/octet-stream");
    }
    for target in ["/blob", "/response"] {
        server.get(target).expect(201, "abc").has("text/csv");
        server.get(&format!("{target}?content-type=image/png")).expect(201, "abc").has("image/png");
    }
}

#[test]
fn a_result_without_a_status_fails_if_no_answer_can_follow() {
    for function in [
        "async (context) => 'hello'",
        "c => ({ body: 'hello ' + c.request.query.name })",
        "async function named({ request: { query } }) { const response = 'hello'; return response; }",
    ] {
        let server = Server::with_code(Node, &format!("module.exports = {function}"));
        assert_eq!(server.get("/").status, 500, "{function}");
        server.wait_for_log("gave no response");
    }
}

#[test]
fn a_function_that_can_reach_the_response_may_answer_later() {
    let later = "const later = (context) => setTimeout(() => context.response.send('late'), 1);";
    for function in [
        "later",
        "(context) => (later(context), 'hello')",
        "({ response }) => (later({ response }), { body: 'hello' })",
        "({ request, ...rest }) => (later(rest), {})",
        "function (context) { later(arguments[0]); return true; }",
        "later.bind(null)",
    ] {
        Server::with_code(Node, &format!("{later} module.exports = {function}")).get("/").expect(200, "late");
    }
}
