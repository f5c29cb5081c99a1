// Keeps a page up to date, and says so when it is not.

import { Refused } from "./api.js";
import { byId, update } from "./dom.js";
import { errorNotice } from "./parts/basics.js";

/** The error of each failing poll. @type {Map<unknown, unknown>} */
const failures = new Map();

function showOutage() {
  const [first] = failures.values();
  const isForbidden = first instanceof Refused && first.status === 403;
  const lead = isForbidden ? "To see this, start the console with another kubeconfig:" : "Not up to date; trying again.";
  update(byId("outage"), failures.size > 0 && errorNotice(first, lead));
}

/**
 * Runs `refresh` now and then again and again until `signal` aborts. A slow server is asked less often.
 * @param {AbortSignal} signal @param {number} periodMs @param {() => Promise<void>} refresh
 */
export async function poll(signal, periodMs, refresh) {
  while (!signal.aborted) {
    const started = performance.now();
    try {
      await refresh();
      failures.delete(refresh);
    } catch (error) {
      if (!signal.aborted) failures.set(refresh, error);
    }
    showOutage();
    await pause(signal, Math.max(periodMs, Math.min(3 * (performance.now() - started), 5000)));
  }
  failures.delete(refresh);
  showOutage();
}

/**
 * Runs `read` again whenever it ends, but only while the tab shows: a browser gives all tabs six connections together.
 * @param {AbortSignal} signal @param {(signal: AbortSignal) => Promise<void>} read @param {(error: unknown) => void} failed
 */
export async function follow(signal, read, failed) {
  while (!signal.aborted) {
    if (!document.hidden) {
      const turn = new AbortController();
      const untilHidden = AbortSignal.any([signal, turn.signal]);
      document.addEventListener("visibilitychange", () => turn.abort(), { signal: untilHidden });
      await read(untilHidden).catch((error) => untilHidden.aborted || failed(error));
      turn.abort();
    }
    await pause(signal, 2000);
  }
}

/** @param {AbortSignal} signal @param {number} ms @returns {Promise<void>} */
function pause(signal, ms) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", end);
  });
}
