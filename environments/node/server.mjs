// The node environment: serves one function written for Fission's Express server.

import { closeSync, writeSync } from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { fileURLToPath } from "node:url";
import { inspect } from "node:util";
import { readBody } from "./body.mjs";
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
  if (userFunction) return invoke(userFunction, request, response);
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
  let wish = { filepath: "/userfunc/user", functionName: "" };
  try {
    if (request.path !== "/specialize") wish = JSON.parse(String(await readBody(request, MAX_SPECIALIZE_BODY)));
    if (typeof wish.filepath !== "string") throw new TypeError("no filepath");
  } catch (error) {
    return response.status(400).send(`bad specialize request: ${error}\n`);
  }
  try {
    userFunction = await load(wish.filepath, wish.functionName ?? "");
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

/** @param {(request: Request, response: Response) => unknown} listener */
function httpServer(listener) {
  const classes = /** @type {any} */ ({ IncomingMessage: Request, ServerResponse: Response });
  const limits = { keepAliveTimeout: 0, headersTimeout: 0, requestTimeout: 0, maxHeaderSize: 1 << 20 };
  return createServer({ ...classes, ...limits, requireHostHeader: false }, /** @type {any} */ (listener));
}

/** Runs once, against a server of its own, the code that would otherwise be compiled during the first call. */
async function warmUp() {
  const fn = await load(fileURLToPath(new URL(".", import.meta.url)), "warm-up");
  const server = httpServer((request, response) => invoke(fn, request, response));
  const address = `\0meitner-warm-up-${process.pid}-${Math.random()}`;
  await new Promise((resolve, reject) => {
    server.on("error", reject).listen(address, () => {
      connect(address)
        .on("error", reject)
        .on("close", resolve)
        .resume()
        .write(
          "POST /?a=b HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}" +
            "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        );
    });
  }).finally(() => server.close());
}

function announceReady() {
  const descriptor = process.env.MEITNER_READY_FD;
  if (!descriptor) return;
  delete process.env.MEITNER_READY_FD;
  writeSync(Number(descriptor), "\n");
  closeSync(Number(descriptor));
}

for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => process.exit(0));
// Opens both streams now, and makes writes to a pipe synchronous so that no line is lost at exit.
for (const stream of [process.stdout, process.stderr]) /** @type {any} */ (stream)._handle?.setBlocking?.(true);
addLibraries();
await warmUp().catch((error) => console.error(`The first call will be slower: cannot warm up (${error})`));

const socketPath = process.env.MEITNER_SOCKET;
const place = socketPath ? { path: socketPath } : { port: Number(process.env.RUNTIME_PORT || 8888) };
httpServer(handle)
  .on("upgrade", /** @type {any} */ (upgrade))
  .listen({ ...place, backlog: 4096 }, () => {
    announceReady();
    // As in Fission, one request's stray error does not end the others.
    process.on("uncaughtException", (error) => console.error(error));
  });
