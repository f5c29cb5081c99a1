// Reads and parses request bodies as Express's four standard parsers do.

import { createRequire } from "node:module";
import { parse } from "node:querystring";

const require = createRequire(import.meta.url);
/** @type {Record<string, "gunzipSync" | "inflateSync" | "brotliDecompressSync" | undefined>} */
const DECOMPRESSORS = { gzip: "gunzipSync", deflate: "inflateSync", br: "brotliDecompressSync" };
const LIMIT = parseSize(process.env.BODY_PARSER_LIMIT || "1mb");

/** A body that the function never sees. */
export class BadBody extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} text such as `1mb` */
function parseSize(text) {
  const match = /^([\d.]+) *([kmg]?)b?$/i.exec(text.trim());
  if (!match) throw new Error(`BODY_PARSER_LIMIT is ${JSON.stringify(text)}: use a size such as 10mb`);
  return Math.floor(Number(match[1]) * 1024 ** ["", "k", "m", "g"].indexOf(match[2].toLowerCase()));
}

/**
 * @param {import("node:http").IncomingMessage} request
 * @param {number} limit
 * @returns {Promise<Buffer>}
 */
export function readBody(request, limit) {
  return new Promise((resolve, reject) => {
    /** @type {Buffer[]} */
    const chunks = [];
    let size = 0;
    request.on("data", (chunk) => {
      size += chunk.length;
      if (size <= limit) chunks.push(chunk);
    });
    // Refusing only at the end lets the sender finish, and so read the answer.
    request.on("end", () => {
      if (size <= limit) resolve(Buffer.concat(chunks));
      else reject(new BadBody(413, `the body is over ${limit} bytes; raise BODY_PARSER_LIMIT`));
    });
    request.on("error", (error) => reject(new BadBody(400, error.message)));
  });
}

/**
 * @param {Buffer} bytes
 * @param {string} contentType
 */
function decode(bytes, contentType) {
  const charset = /charset="?([\w-]+)/.exec(contentType)?.[1] ?? "utf-8";
  return charset === "utf-8" ? bytes.toString().replace(/^\uFEFF/, "") : new TextDecoder(charset).decode(bytes);
}

/** @param {string} text */
function parseJson(text) {
  const value = text === "" ? {} : JSON.parse(text);
  if (typeof value !== "object" || value === null) throw new SyntaxError("expected a JSON object or array");
  return value;
}

/**
 * @param {string} contentType
 * @returns {((bytes: Buffer) => unknown) | undefined}
 */
function parserFor(contentType) {
  const type = contentType.split(";", 1)[0].trim();
  if (type === "application/json") return (bytes) => parseJson(decode(bytes, contentType));
  if (type === "application/x-www-form-urlencoded") return (bytes) => ({ ...parse(decode(bytes, contentType)) });
  if (type === "application/octet-stream") return (bytes) => bytes;
  if (type.startsWith("text/")) return (bytes) => decode(bytes, contentType);
  return undefined;
}

/**
 * Sets `body` and `rawBody`. Returns nothing, and leaves the stream unread, unless the body is of a known type.
 * @param {import("./request.mjs").Request} request
 * @returns {Promise<void> | undefined}
 */
export function parseBody(request) {
  const { headers } = request;
  if (!headers["content-type"] || !(headers["content-length"] || headers["transfer-encoding"])) return undefined;
  const parser = parserFor(headers["content-type"].toLowerCase());
  if (!parser) return undefined;
  return readBody(request, LIMIT).then((bytes) => {
    try {
      const decompress = DECOMPRESSORS[headers["content-encoding"]?.toLowerCase() ?? ""];
      const raw = decompress ? require("node:zlib")[decompress](bytes, { maxOutputLength: LIMIT }) : bytes;
      request.rawBody = raw;
      request.body = parser(raw);
    } catch (error) {
      throw new BadBody(400, `cannot parse the body: ${error}`);
    }
  });
}
