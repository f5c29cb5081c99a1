// Fission's three calling conventions, chosen by the number of parameters that the function declares.

import { BadBody, parseBody } from "./body.mjs";
import { mayReachResponse } from "./reach.mjs";
import { isFetchResponse, sendFetchResponse, sendResult } from "./result.mjs";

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
    const parsing = parseBody(request);
    if (parsing) await parsing;
    const context = { request, response };
    const callback = fn.length >= 2 && reply.bind(undefined, response);
    const result = await (callback ? fn(context, callback) : fn.length === 0 ? fn() : fn(context));
    if (response.headersSent) return;
    if (isFetchResponse(result)) return sendFetchResponse(response, result);
    if (callback) return;
    if (result === undefined || result === null || (!result.status && (fn.length === 0 || !mayReachResponse(fn)))) {
      throw new TypeError("the function gave no response: return { status, body, headers } or a Response");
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
    sendResult(response, status, body, headers);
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
