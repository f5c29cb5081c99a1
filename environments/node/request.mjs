// The part of Express's request that functions use.

import { IncomingMessage } from "node:http";
import { parse } from "node:querystring";
import { mediaType } from "./media-types.mjs";

const SHORT_NAMES = new Map([
  ["multipart", "multipart/*"],
  ["urlencoded", "application/x-www-form-urlencoded"],
]);

/**
 * @param {string} pattern such as `text/*`
 * @param {string} type
 */
function matches(pattern, type) {
  return pattern === type || pattern === "*/*" || (pattern.endsWith("/*") && type.startsWith(pattern.slice(0, -1)));
}

export class Request extends IncomingMessage {
  /** @type {unknown} */
  body = undefined;
  /** @type {Buffer | undefined} */
  rawBody = undefined;
  /** @type {Record<string, unknown>} */
  query = {};
  /** @type {Record<string, string>} */
  params = {};
  originalUrl = "";
  baseUrl = "";
  path = "";
  protocol = "http";
  secure = false;

  /** Fills in what follows from the URL, and from what the router says of the caller's. */
  parseUrl() {
    const url = this.url ?? "/";
    const mark = url.indexOf("?");
    this.path = mark < 0 ? url : url.slice(0, mark);
    if (mark >= 0) this.query = parse(url.slice(mark + 1));
    const headers = /** @type {Record<string, string | undefined>} */ (this.headers);
    const prefix = headers["x-forwarded-prefix"];
    if (prefix) this.baseUrl = prefix.replace(/\/$/, "");
    // Prefix plus path would add a slash to `/a`. A redirect to `//name` would lead to the host of that name.
    this.originalUrl = prefix ? (headers["x-fission-full-url"]?.replace(/^\/+/, "/") ?? this.baseUrl + url) : url;
    this.secure = /^https/i.test(headers["x-forwarded-proto"] ?? "");
    if (this.secure) this.protocol = "https";
  }

  get host() {
    return this.headers.host;
  }

  get hostname() {
    return this.headers.host?.replace(/:\d+$/, "");
  }

  get ip() {
    return this.socket.remoteAddress ?? "127.0.0.1";
  }

  get xhr() {
    return String(this.get("x-requested-with")).toLowerCase() === "xmlhttprequest";
  }

  /** @param {string} name */
  get(name) {
    const lower = name.toLowerCase();
    return this.headers[lower === "referrer" ? "referer" : lower];
  }

  /** @param {string} name */
  header(name) {
    return this.get(name);
  }

  /** @param {...(string | string[])} names */
  is(...names) {
    if (!this.headers["content-length"] && !this.headers["transfer-encoding"]) return null;
    const type = (this.headers["content-type"] ?? "").split(";")[0].trim().toLowerCase();
    const name = names.flat().find((name) => matches(SHORT_NAMES.get(name) ?? mediaType(name), type));
    return name?.includes("*") ? type : (name ?? false);
  }

  /** @param {...(string | string[])} names */
  accepts(...names) {
    const accepted = (this.headers.accept ?? "*/*")
      .split(",")
      .map((entry) => ({ type: entry.split(";")[0].trim(), quality: Number(/q=([\d.]+)/.exec(entry)?.[1] ?? 1) }))
      .filter(({ quality }) => quality > 0)
      .sort((a, b) => b.quality - a.quality)
      .map(({ type }) => type);
    if (names.length === 0) return accepted;
    return accepted.flatMap((type) => names.flat().filter((name) => matches(type, mediaType(name))))[0] ?? false;
  }
}
