// The part of Express's response that functions use.

import { createReadStream } from "node:fs";
import { STATUS_CODES, ServerResponse } from "node:http";
import { basename, extname, join } from "node:path";
import { mediaType, withCharset } from "./media-types.mjs";
import { correctFraming, dropStaleEncoding } from "./relay.mjs";

/**
 * @typedef {object} CookieOptions
 * @property {number} [maxAge] in milliseconds
 * @property {Date} [expires]
 * @property {string} [path]
 * @property {string} [domain]
 * @property {boolean} [httpOnly]
 * @property {boolean} [secure]
 * @property {boolean | string} [sameSite]
 */

/**
 * RFC 6266: the name in ASCII, and also in UTF-8 where that loses something or could be misread.
 * @param {string} name
 */
function fileNameParameters(name) {
  const ascii = name.replace(/[^ -~]/g, "?");
  const plain = `filename=${JSON.stringify(ascii)}`;
  if (ascii === name && !/%[\da-f]{2}/i.test(name)) return plain;
  const encoded = encodeURIComponent(name).replace(/['()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
  return `${plain}; filename*=UTF-8''${encoded}`;
}

/** @extends {ServerResponse<import("./request.mjs").Request>} */
export class Response extends ServerResponse {
  locals = {};

  /** @param {number} code */
  status(code) {
    if (!Number.isInteger(code) || code < 100 || code > 999) {
      throw new RangeError(`${JSON.stringify(code)} is not a status: use a whole number from 100 to 999`);
    }
    this.statusCode = code;
    return this;
  }

  /**
   * @param {string | Record<string, unknown>} name
   * @param {unknown} [value]
   */
  set(name, value) {
    if (typeof name !== "string") {
      for (const key of Object.keys(name)) this.set(key, name[key]);
      return this;
    }
    if (name.toLowerCase() !== "content-type") {
      return this.setHeader(name, Array.isArray(value) ? value.map(String) : String(value));
    }
    return this.setHeader(name, withCharset(mediaType(String(value))));
  }

  /**
   * @param {string | Record<string, unknown>} name
   * @param {unknown} [value]
   */
  header(name, value) {
    return this.set(name, value);
  }

  /** @param {string} name */
  get(name) {
    return this.getHeader(name);
  }

  /**
   * @param {string} name
   * @param {string | string[]} value
   */
  append(name, value) {
    return this.set(name, [this.getHeader(name) ?? [], value].flat());
  }

  /** @param {string} name */
  vary(name) {
    return this.append("Vary", name);
  }

  /** @param {string} type */
  type(type) {
    return this.set("Content-Type", type);
  }

  /** @param {string} type */
  contentType(type) {
    return this.type(type);
  }

  /**
   * @param {unknown} [body]
   * @returns {this}
   */
  send(body) {
    if (body === undefined || body === null) return this.#finish("", "");
    if (typeof body === "string") return this.#finish("text/html; charset=utf-8", body);
    if (body instanceof ArrayBuffer || body instanceof SharedArrayBuffer) return this.send(Buffer.from(body));
    if (!ArrayBuffer.isView(body)) return this.json(body);
    return this.#finish("application/octet-stream", Buffer.from(body.buffer, body.byteOffset, body.byteLength));
  }

  /** @param {unknown} value */
  json(value) {
    return this.#finish("application/json; charset=utf-8", JSON.stringify(value) ?? "");
  }

  /**
   * @param {string} defaultType
   * @param {string | Buffer} body
   */
  #finish(defaultType, body) {
    correctFraming(this, false);
    if (this.statusCode === 204 || this.statusCode === 304) return this.end();
    if (defaultType && !this.hasHeader("content-type")) this.setHeader("Content-Type", defaultType);
    if (body.length === 0 && this.req.method === "HEAD") return this.end();
    dropStaleEncoding(this, body);
    this.setHeader("Content-Length", Buffer.byteLength(body));
    return this.end(body);
  }

  /** @param {number} code */
  sendStatus(code) {
    return this.status(code)
      .type("text")
      .send(STATUS_CODES[code] ?? String(code));
  }

  /**
   * @param {string} path
   * @param {{root?: string}} [options]
   */
  sendFile(path, options) {
    if (path.split("/").includes("..")) return void this.sendStatus(403);
    if (!this.hasHeader("content-type")) this.type(path.replace(/^.*\//, ""));
    const file = createReadStream(join(options?.root ?? "", path));
    file.on("error", () => (this.headersSent ? this.destroy() : this.sendStatus(404))).pipe(this);
    this.on("close", () => file.destroy());
  }

  /** @param {string} [name] */
  attachment(name) {
    if (!name) return this.set("Content-Disposition", "attachment");
    return this.type(extname(name)).set("Content-Disposition", `attachment; ${fileNameParameters(basename(name))}`);
  }

  /** @param {string} url */
  location(url) {
    return this.set("Location", url.replace(/[^!-~]+/g, encodeURI));
  }

  /**
   * @param {number | string} status or the URL, for status 302
   * @param {string} [url]
   */
  redirect(status, url) {
    this.status(url === undefined ? 302 : Number(status)).location(url ?? String(status));
    return this.type("text").send(`${STATUS_CODES[this.statusCode]}. Redirecting to ${this.get("location")}`);
  }

  /**
   * @param {string} name
   * @param {unknown} value
   * @param {CookieOptions} [options]
   */
  cookie(name, value, { maxAge, expires, path = "/", domain, httpOnly, secure, sameSite } = {}) {
    const text = typeof value === "object" ? `j:${JSON.stringify(value)}` : String(value);
    const end = maxAge === undefined ? expires : new Date(Date.now() + maxAge);
    const parts = [
      `${name}=${encodeURIComponent(text)}`,
      maxAge !== undefined && `Max-Age=${Math.floor(maxAge / 1000)}`,
      domain && `Domain=${domain}`,
      `Path=${path}`,
      end && `Expires=${end.toUTCString()}`,
      httpOnly && "HttpOnly",
      secure && "Secure",
      sameSite && `SameSite=${sameSite === true ? "Strict" : sameSite}`,
    ];
    return this.append("Set-Cookie", parts.filter(Boolean).join("; "));
  }

  /**
   * @param {string} name
   * @param {CookieOptions} [options]
   */
  clearCookie(name, options) {
    return this.cookie(name, "", { ...options, maxAge: undefined, expires: new Date(0) });
  }
}
