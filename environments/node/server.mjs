// The node environment: serves one function written for Fission's Express server.

import { once } from "node:events";
import { closeSync, writeSync } from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { fileURLToPath } from "node:url";
import { inspect } from "node:util";
import { readBody } from "./body.mjs";
import { noteCall, watchForHangUp } from "./hang-up.mjs";
import { invoke } from "./invoke.mjs";
import { addLibraries, load, missingLibrary, requireLibrary } from "./load.mjs";
import { Request } from "./request.mjs";
import { Response } from "./response.mjs";

const MAX_SPECIALIZE_BODY = 4 << 20;

/** @type {Function | undefined} */
let userFunction;
let loading = false;
/** @type {any} */
let sockets;

/**
 * @param {Request} request
 * @param {Response} response
 */
function handle(request, response) {
  if (userFunction) return noteCall(response, invoke(userFunction, request, response));
  request.parseUrl();
  response.type("text");
  if (request.path === "/healthz") return response.send();
  if (request.method !== "POST" || !/^(\/v2)?\/specialize$/.test(request.path) || loading) {
    return response.status(500).send("no function is loaded yet\n");
  }
  loading = true;
  return specialize(request, response).finally(() => (loading = false));
}

/**
 * @param {Request} request
 * @param {Response} response
 */
async function specialize(request, response) {
  let spec = { filepath: "/userfunc/user", functionName: "" };
  try {
    if (request.path !== "/specialize") spec = JSON.parse(String(await readBody(request, MAX_SPECIALIZE_BODY)));
    if (typeof spec.filepath !== "string") throw new TypeError("no filepath");
  } catch (error) {
    return response.status(400).send(`bad specialize request: ${error}\n`);
  }
  try {
    userFunction = await load(spec.filepath, spec.functionName ?? "");
    return response.send();
  } catch (error) {
    const cause = describe(error);
    console.error(cause);
    const library = missingLibrary(error);
    if (library) response.set("X-Meitner-Missing-Library", library);
    return response.status(500).send(`${cause}\n`);
  }
}

/**
 * The error and its stack, without Node's frames and ours.
 * @param {unknown} error
 */
function describe(error) {
  const text = error instanceof Error && error.stack ? error.stack : inspect(error);
  const ours = fileURLToPath(new URL(".", import.meta.url));
  return text
    .split("\n")
    .filter((line) => !line.includes(ours) && !/^\s+at .*\bnode:/.test(line))
    .join("\n");
}

/**
 * @param {Request} request
 * @param {import("node:stream").Duplex} socket
 * @param {Buffer} head
 */
function upgrade(request, socket, head) {
  socket.on("error", () => socket.destroy());
  try {
    const fn = userFunction;
    if (!fn) throw new Error("no function is loaded yet");
    sockets ??= new (requireLibrary("ws").WebSocketServer)({ noServer: true });
    sockets.handleUpgrade(request, socket, head, async (/** @type {any} */ client) => {
      client.on("error", console.error);
      try {
        await fn(client, sockets.clients);
      } catch (error) {
        console.error(error);
        client.close(1011);
      }
    });
  } catch (error) {
    const library = missingLibrary(error);
    console.error(library ? "WebSockets need `ws`: name the function's first parameter `ws` to get it" : error);
    const header = library ? `X-Meitner-Missing-Library: ${library}\r\n` : "";
    socket.end(`HTTP/1.1 500 Internal Server Error\r\n${header}Content-Length: 0\r\nConnection: close\r\n\r\n`);
  }
}

function httpServer() {
  const classes = /** @type {any} */ ({ IncomingMessage: Request, ServerResponse: Response });
  const limits = { keepAliveTimeout: 0, headersTimeout: 0, requestTimeout: 0, maxHeaderSize: 1 << 20 };
  const server = createServer({ ...classes, ...limits, requireHostHeader: false }, /** @type {any} */ (handle));
  return server.on("connection", watchForHangUp);
}

/** Loads and calls a function of our own, so that the real one does not wait for this code to be compiled. */
async function warmUp() {
  const server = httpServer();
  const address = `\0meitner-warm-up-${process.pid}-${Math.random()}`;
  /** @type {(path: string, body: string) => Promise<unknown>} */
  const post = (path, body) => {
    const headers = `Content-Type: application/json\r\nContent-Length: ${Buffer.byteLength(body)}\r\nConnection: close`;
    const socket = connect(address).resume();
    socket.write(`POST ${path} HTTP/1.1\r\nHost: localhost\r\n${headers}\r\n\r\n${body}`);
    return once(socket, "close");
  };
  try {
    await once(server.listen(address), "listening");
    await post("/v2/specialize", JSON.stringify({ filepath: fileURLToPath(new URL("warm-up.cjs", import.meta.url)) }));
    for (const path of ["/", "/?a=b"]) await post(path, "{}");
  } finally {
    server.close();
    userFunction = undefined;
  }
}

function announceReady() {
  const descriptor = process.env.MEITNER_READY_FD;
  if (!descriptor) return;
  delete process.env.MEITNER_READY_FD;
  writeSync(Number(descriptor), "\n");
  closeSync(Number(descriptor));
}

// The default action also ends a busy process, but a container's first process has none.
if (process.pid === 1) for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => process.exit(0));
// Opens both streams now, and makes writes to a pipe synchronous so that no line is lost at exit.
for (const stream of [process.stdout, process.stderr]) /** @type {any} */ (stream)._handle?.setBlocking?.(true);
addLibraries();
await warmUp().catch((error) => console.error(`The first call will be slower: cannot warm up (${error})`));

const socketPath = process.env.MEITNER_SOCKET;
const place = socketPath ? { path: socketPath } : { port: Number(process.env.RUNTIME_PORT || 8888) };
httpServer()
  .on("upgrade", /** @type {any} */ (upgrade))
  .listen({ ...place, backlog: 4096 }, () => {
    announceReady();
    // As in Fission, one request's stray error does not end the others.
    process.on("uncaughtException", (error) => console.error(error));
  });
