// Headers that a function copied from another server's response, and that are not true of its own.

import { createRequire } from "node:module";

const require = createRequire(import.meta.url);
/** @type {Record<string, Buffer | undefined>} */
const MAGIC = { gzip: Buffer.from("1f8b", "hex"), "x-gzip": Buffer.from("1f8b", "hex"), zstd: Buffer.from("28b52ffd", "hex") };
const SAMPLE = 512;

/** @typedef {import("node:http").ServerResponse<any>} ServerResponse */

/**
 * How a body is framed is ours to say. The router drops the other hop-by-hop headers.
 * @param {ServerResponse} response
 * @param {boolean} isStream
 */
export function correctFraming(response, isStream) {
  if (response.hasHeader("trailer")) response.removeHeader("trailer");
  if (!response.hasHeader("transfer-encoding")) return;
  response.removeHeader(isStream ? "content-length" : "transfer-encoding");
  if (isStream) response.setHeader("Transfer-Encoding", "chunked");
}

/**
 * HTTP clients decode a body, but leave its `Content-Encoding` and `Content-Length` in the headers.
 * @param {ServerResponse} response
 * @param {string | Uint8Array} start of the body
 */
export function dropStaleEncoding(response, start) {
  const coding = response.getHeader("content-encoding");
  if (!coding || start.length === 0) return;
  if (mayBeEncoded(String(coding).toLowerCase(), Buffer.from(start.slice(0, SAMPLE)))) return;
  response.removeHeader("content-encoding");
  response.removeHeader("content-length");
}

/**
 * @param {string} coding
 * @param {Buffer} start
 */
function mayBeEncoded(coding, start) {
  const magic = MAGIC[coding];
  if (magic instanceof Buffer) return magic.subarray(0, start.length).equals(start.subarray(0, magic.length));
  if (coding !== "deflate" && coding !== "br") return true;
  // These have no magic number. Plain text can pass for the start of either, but neither passes for text.
  // eslint-disable-next-line no-control-regex
  if (start.length > 4 && !/[\0-\x08\x0e-\x1f\ufffd]/.test(new TextDecoder().decode(start, { stream: true }))) return false;
  const zlib = require("node:zlib");
  const { Z_SYNC_FLUSH, BROTLI_OPERATION_FLUSH } = zlib.constants;
  const [decoders, finishFlush] =
    coding === "br" ? [[zlib.brotliDecompressSync], BROTLI_OPERATION_FLUSH] : [[zlib.inflateSync, zlib.inflateRawSync], Z_SYNC_FLUSH];
  return decoders.some((decode) => {
    try {
      return Boolean(decode(start, { finishFlush, maxOutputLength: 1 << 16 }));
    } catch (/** @type {any} */ error) {
      return error.code === "ERR_BUFFER_TOO_LARGE";
    }
  });
}
