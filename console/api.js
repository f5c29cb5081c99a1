// Requests to `meitner console`, which passes them on to the server.

/** @import {Answer, Call} from "./types.js" */

const TOKEN_KEY = "meitner-token";
const DEADLINE_MS = 60_000;

export class Refused extends Error {
  /** @param {number} status 0 if there was no answer. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => localStorage.getItem(TOKEN_KEY) !== null;

/** Keeps it for all tabs at this address. @param {string} token */
export const keepToken = (token) => localStorage.setItem(TOKEN_KEY, encodeURIComponent(token));

/** Tells when another tab has signed in or out. @param {() => void} listener */
export const onTokenChange = (listener) => addEventListener("storage", ({ key }) => key === TOKEN_KEY && listener());

/** Exchanges the code that the browser was started with for the token. @param {string} code */
export async function signIn(code) {
  const options = { method: "POST", signal: AbortSignal.timeout(DEADLINE_MS) };
  const response = await send("/sign-in", encodeURIComponent(code), options);
  keepToken((await response.json()).token);
}

/** Forgets the token, and has the sign-in form shown. @param {string} reason */
export function signOut(reason) {
  localStorage.removeItem(TOKEN_KEY);
  dispatchEvent(new CustomEvent("signedout", { detail: reason }));
}

/** A path under a tenant, both in the API and in the page's fragment. @param {string[]} segments */
export const tenantPath = (...segments) => `/tenants/${segments.map(encodeURIComponent).join("/")}`;

/** @param {string} path @param {RequestInit} [options] */
export async function request(path, options = {}) {
  const token = localStorage.getItem(TOKEN_KEY);
  try {
    return await send(path, token, options);
  } catch (error) {
    // Another tab may have got a newer token meanwhile.
    if (error instanceof Refused && error.status === 401 && token === localStorage.getItem(TOKEN_KEY)) {
      signOut("That token is wrong, or from an earlier run of the console.");
    }
    throw error;
  }
}

/** @param {string} path @param {string | null} secret @param {RequestInit} options */
async function send(path, secret, options) {
  const headers = { ...options.headers, authorization: `Bearer ${secret}` };
  const response = await fetch(`api${path}`, { ...options, headers }).catch(() => {
    throw new Refused(0, "`meitner console` does not answer. If it has ended, start it again");
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  throw new Refused(response.status, failure.error ?? `${response.status} ${response.statusText}`);
}

/** @param {string} path @param {AbortSignal} signal @returns {Promise<any>} */
export async function get(path, signal) {
  const response = await request(path, { signal: AbortSignal.any([signal, AbortSignal.timeout(DEADLINE_MS)]) });
  return response.json();
}

/** For `catch`: turns "not found" into null. @param {unknown} error */
export function nullIfMissing(error) {
  if (error instanceof Refused && error.status === 404) return null;
  throw error;
}

/** A body's text, as it comes. @param {Response} response */
export async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}

/** A body's whole lines, as many at a time as have come. @param {Response} response */
export async function* lines(response) {
  let unfinished = "";
  for await (const chunk of chunks(response)) {
    const batch = (unfinished + chunk).split("\n");
    unfinished = batch.pop() ?? "";
    yield batch;
  }
}

/**
 * Calls a function as `meitner fn test` does.
 * @param {string} functionPath @param {Call} call @param {string} body @param {AbortSignal} signal
 * @returns {Promise<{answer: Answer, response: Response}>}
 */
export async function invoke(functionPath, call, body, signal) {
  const bytes = new TextEncoder().encode(JSON.stringify(call));
  const headers = { "x-meitner-call": btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) };
  const response = await request(`${functionPath}/invoke`, { method: "POST", headers, body, signal });
  const answer = Uint8Array.from(atob(response.headers.get("x-meitner-answer") ?? ""), (it) => it.charCodeAt(0));
  return { answer: JSON.parse(new TextDecoder().decode(answer)), response };
}
