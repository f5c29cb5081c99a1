// The router half-closes a connection when its caller leaves, and then waits to hear that the call has ended.
// Node would close the connection at once. So its socket closes as usual, but without the descriptor, which we keep.

import { Socket } from "node:net";

/** @typedef {import("./response.mjs").Response} Response */

const ENDED = "HTTP/1.1 499 Client Closed Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
/** A function may never end, and we cannot see the router give up. */
const MOST_KEPT = 256;
const NODES_OWN_CLOSE_LISTENERS = 2;
const RUNNING = Symbol("running");

/** @type {Set<Socket>} */
const kept = new Set();

/**
 * @param {any} response
 * @param {Promise<void>} running settles when the function has returned
 */
export function noteCall(response, running) {
  response[RUNNING] = running;
}

/** @param {Socket} socket */
export function watchForHangUp(socket) {
  socket.prependListener("end", () => outliveCall(socket));
}

/** @param {any} socket */
function outliveCall(socket) {
  const { _httpMessage: response, _handle: handle } = socket;
  // A function that streams, in or out, commonly learns of the end by `close` alone and never returns.
  if (!handle || !response?.[RUNNING] || response.headersSent || !response.req.complete) return;
  socket._handle = null;
  socket.destroy();
  const end = keep(new Socket(/** @type {any} */ ({ handle, readable: false })));
  for (const name of ["writeHead", "write", "end", "destroy"]) {
    const method = response[name];
    response[name] = (/** @type {unknown[]} */ ...args) => (end(), method.apply(response, args));
  }
  // One that was to answer later may drop the call when it hears of the hang-up.
  if (listensForHangUp(response, socket)) socket.once("close", () => response[RUNNING].then(() => setImmediate(end)));
}

/**
 * @param {Response} response
 * @param {Socket} socket
 */
function listensForHangUp(response, socket) {
  const { req: request } = response;
  const listeners = response.listenerCount("close") + request.listenerCount("close") + request.listenerCount("aborted");
  return listeners > 0 || socket.listenerCount("close") > NODES_OWN_CLOSE_LISTENERS;
}

/**
 * @param {Socket} connection
 * @returns {() => void} says, once, that the call has ended
 */
function keep(connection) {
  kept.add(connection.on("error", () => {}));
  if (kept.size > MOST_KEPT) {
    const [oldest] = kept;
    kept.delete(oldest.destroy());
  }
  return () => {
    if (kept.delete(connection)) connection.write(ENDED, () => connection.destroy());
  };
}
