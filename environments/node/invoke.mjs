// Fission's three calling conventions, chosen by the number of parameters that the function declares.

import { pipeline } from "node:stream";
import { BadBody, parseBody } from "./body.mjs";

/** @typedef {import("./request.mjs").Request} Request */
/** @typedef {import("./response.mjs").Response} Response */

/**
 * @param {Function} fn
 * @param {Request} request
 * @param {Response} response
 */
export async function invoke(fn, request, response) {
  try {
    request.parseUrl();
    const body = parseBody(request);
    if (body) request.body = await body;
    const context = { request, response };
    if (fn.length >= 2) {
      await fn(context, reply.bind(undefined, response));
      return;
    }
    const result = await (fn.length === 0 ? fn() : fn(context));
    if (response.headersSent) return;
    if (fn.length === 0 ? !result?.status : result === undefined || result === null) {
      throw new TypeError("the function gave no response: return { status, body, headers }");
    }
    reply(response, result.status, result.body, result.headers);
  } catch (error) {
    fail(response, error);
  }
}

/**
 * Without a status, the function answers through `context.response` in its own time.
 * @param {Response} response
 * @param {number | undefined} status
 * @param {any} body
 * @param {Record<string, unknown> | undefined} headers
 */
function reply(response, status, body, headers) {
  if (!status) return;
  try {
    if (headers) response.set(headers);
    response.status(Number(status));
    if (typeof body?.pipe !== "function") return void response.send(body);
    response.flushHeaders();
    pipeline(body, response, (error) => {
      if (error && error.code !== "ERR_STREAM_PREMATURE_CLOSE") console.error(error);
    });
  } catch (error) {
    fail(response, error);
  }
}

/**
 * @param {Response} response
 * @param {unknown} error
 */
function fail(response, error) {
  if (error instanceof BadBody) return void response.status(error.status).type("text").send(`${error.message}\n`);
  console.error(error);
  if (!response.headersSent) response.sendStatus(500);
  else if (!response.writableEnded) response.destroy();
}
