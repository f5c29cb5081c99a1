// Sends what a function gave as its result: a status, body and headers, or a fetch Response.

import { Readable, Transform, pipeline } from "node:stream";
import { correctFraming, dropStaleEncoding } from "./relay.mjs";

/** @typedef {import("./response.mjs").Response} Response */

/**
 * By its shape, since libraries have their own, and the first use of the global class loads all of fetch.
 * @param {any} value
 * @returns {value is globalThis.Response}
 */
export function isFetchResponse(value) {
  return typeof value?.arrayBuffer === "function" && typeof value.headers?.get === "function";
}

/**
 * @param {Response} response
 * @param {globalThis.Response} result
 */
export function sendFetchResponse(response, result) {
  sendResult(response, result.status, result, undefined);
}

/**
 * Copies the headers, and returns the body.
 * @param {Response} response
 * @param {globalThis.Response} result
 */
function unwrap(response, result) {
  if (result.bodyUsed) throw new TypeError("the body of the Response was read already: return a new Response, or a clone()");
  copyHeaders(response, result.headers);
  const wasFetched = Boolean(result.url);
  const wasDecoded = wasFetched && /^((x-gzip|gzip|deflate|br)( *, *|$))+$/i.test(result.headers.get("content-encoding") ?? "");
  if (wasDecoded) response.removeHeader("content-encoding");
  // `new Response(changedBody, upstream)` has the length of another body.
  if (wasDecoded || (!wasFetched && result.body)) response.removeHeader("content-length");
  return result.body;
}

/**
 * @param {Response} response
 * @param {unknown} status
 * @param {unknown} body
 * @param {any} headers
 */
export function sendResult(response, status, body, headers) {
  const content = isFetchResponse(body) ? unwrap(response, body) : body;
  if (headers?.[Symbol.iterator]) copyHeaders(response, headers);
  else if (headers) response.set(headers);
  response.status(Number(status));
  sendBody(response, content);
}

/**
 * @param {Response} response
 * @param {Iterable<[string, string]>} headers
 */
function copyHeaders(response, headers) {
  for (const [name, value] of headers) {
    if (name.toLowerCase() === "set-cookie") response.append(name, value);
    else response.setHeader(name, value);
  }
}

/**
 * @param {Response} response
 * @param {any} body
 */
function sendBody(response, body) {
  if (typeof body?.arrayBuffer === "function" && typeof body.stream === "function") return sendBlob(response, body);
  const stream = typeof body?.getReader === "function" ? Readable.fromWeb(body) : body;
  if (typeof stream?.pipe !== "function") return void response.send(body);
  // Newer versions of `pipeline` would throw, and leave the stream running.
  if (response.destroyed) {
    stream.destroy?.();
    return void response.end();
  }
  correctFraming(response, true);
  const stages = [stream];
  if (response.hasHeader("content-encoding")) stages.push(checkEncoding(response));
  else response.flushHeaders();
  pipeline([...stages, response], (/** @type {NodeJS.ErrnoException | null} */ error) => {
    if (error && error.code !== "ERR_STREAM_PREMATURE_CLOSE") console.error(error);
  });
}

/**
 * @param {Response} response
 * @param {Blob} blob
 */
function sendBlob(response, blob) {
  if (!response.hasHeader("content-type")) response.setHeader("Content-Type", blob.type || "application/octet-stream");
  response.setHeader("Content-Length", blob.size);
  sendBody(response, blob.stream());
}

/**
 * Looks at the first piece of a body, before the headers leave.
 * @param {Response} response
 */
function checkEncoding(response) {
  return new Transform({
    transform(piece, _, done) {
      if (piece.length === 0) return done();
      if (!response.headersSent) dropStaleEncoding(response, piece);
      done(null, piece);
    },
  });
}
