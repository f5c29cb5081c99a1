// Whether a `(context)` function can get at `context.response`, and so answer after it has returned.

const NAME = String.raw`[\w$]+`;
const NAMED = new RegExp(String.raw`^(?:async\s+)?(${NAME})\s*=>|^[\w$\s]*\(\s*(${NAME})\s*\)`);
const TAKES_ONLY_REQUEST = new RegExp(String.raw`^[\w$\s]*\(\s*\{\s*request\s*(:\s*(${NAME}|\{[^{}]*\}))?[\s,]*\}\s*\)`);
const OTHER_WAYS = /\b(arguments|eval|socket|connection)\b|\[native code\]/;

/** @type {WeakMap<Function, boolean>} */
const known = new WeakMap();

/**
 * Errs towards yes.
 * @param {Function} fn
 */
export function mayReachResponse(fn) {
  if (!known.has(fn)) known.set(fn, !usesOnlyRequest(Function.prototype.toString.call(fn)));
  return known.get(fn);
}

/** @param {string} source */
function usesOnlyRequest(source) {
  if (OTHER_WAYS.test(source)) return false;
  const head = NAMED.exec(source);
  if (!head) return TAKES_ONLY_REQUEST.test(source);
  const words = source.slice(head[0].length).match(/[\w$]+(\??\.request\b)?/g);
  return !words?.includes(head[1] ?? head[2]);
}
