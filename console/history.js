// Turns successive readings of a tenant's counters into a time series for each function.

/** @import {Activity, Counts} from "./types.js" */

export const STEP_MS = 2000;
export const STEPS = 60;

/** @typedef {Counts & {step: number, elapsed: number}} Bucket What happened in `elapsed` seconds, up to a step's end. */
/** @typedef {{time: number, counts: Counts, buckets: Bucket[]}} Series */

/** @type {Counts} */
const NONE = { calls: 0, errors: 0, seconds: 0, coldStarts: 0 };
const COUNTERS = /** @type {(keyof Counts)[]} */ (Object.keys(NONE));

/** Of the tenant last looked at, so that it lasts from the tenant's page to its functions' pages. */
let known = { tenant: "", functions: /** @type {Map<string, Series>} */ (new Map()) };

/** @param {string} tenant @param {Activity} activity */
export function record(tenant, activity) {
  const time = Date.now();
  const step = Math.floor(time / STEP_MS);
  const functions = new Map();
  for (const counts of activity.functions) {
    const before = known.tenant === tenant ? known.functions.get(counts.name) : undefined;
    const buckets = before?.buckets.filter((bucket) => bucket.step > step - STEPS) ?? [];
    const elapsedMs = time - (before?.time ?? time);
    // Counters start again with the tenant or the server.
    if (before && elapsedMs > 0 && elapsedMs < STEPS * STEP_MS && COUNTERS.every((it) => counts[it] >= before.counts[it])) {
      if (buckets.at(-1)?.step !== step) buckets.push({ ...NONE, step, elapsed: 0 });
      const bucket = buckets[buckets.length - 1];
      for (const counter of COUNTERS) bucket[counter] += counts[counter] - before.counts[counter];
      bucket.elapsed += elapsedMs / 1000;
    }
    functions.set(counts.name, { time, counts, buckets });
  }
  known = { tenant, functions };
}

/** Of the tenant last recorded. @param {string} functionName */
export const bucketsOf = (functionName) => known.functions.get(functionName)?.buckets ?? [];

/** @param {Bucket[]} buckets @param {keyof Bucket} field */
export const sum = (buckets, field) => buckets.reduce((total, bucket) => total + bucket[field], 0);

/** Calls per second in the last ten seconds; null before the second reading. @param {Bucket[]} buckets */
export function currentRate(buckets) {
  const recent = buckets.slice(-10_000 / STEP_MS);
  return recent.length > 0 ? sum(recent, "calls") / sum(recent, "elapsed") : null;
}
