// A function's rate, errors, latency and cold starts.

import { h, svg } from "../dom.js";
import { age, clock, count, counted, duration, rounded } from "../format.js";
import { STEPS, STEP_MS, currentRate, sum } from "../history.js";

/** @import {Bucket} from "../history.js" */
/** @import {Tone} from "../types.js" */

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {Tone} tone
 * @property {(bucket: Bucket) => number | null} value Null leaves a gap.
 * @property {(value: number) => string} format
 * @property {(buckets: Bucket[]) => [string, string]} headline A figure, and what it is.
 * @property {boolean} [hasBars]
 */

/** The picture is one unit wide for each step, and this high. */
const HEIGHT = 100;
const WINDOW = age((STEPS * STEP_MS) / 1000);

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Rate",
    tone: "accent",
    value: ({ calls, elapsed }) => calls / elapsed,
    format: (rate) => `${rounded(rate)}/s`,
    headline: (buckets) => [buckets.length > 0 ? rounded(currentRate(buckets) ?? 0) : "–", "calls/s"],
  },
  {
    title: "Errors",
    tone: "bad",
    hasBars: true,
    value: ({ errors }) => errors,
    format: count,
    headline: (buckets) => [count(sum(buckets, "errors")), `of ${counted(sum(buckets, "calls"), "call")}`],
  },
  {
    title: "Latency",
    tone: "teal",
    value: ({ calls, seconds }) => (calls > 0 ? seconds / calls : null),
    format: duration,
    headline: (buckets) => {
      const calls = sum(buckets, "calls");
      return [calls > 0 ? duration(sum(buckets, "seconds") / calls) : "–", "mean"];
    },
  },
  {
    title: "Cold starts",
    tone: "warn",
    hasBars: true,
    value: ({ coldStarts }) => coldStarts,
    format: count,
    headline: (buckets) => [count(sum(buckets, "coldStarts")), `in ${WINDOW}`],
  },
];

/** @param {Bucket[]} buckets */
export const charts = (buckets) => CHARTS.map((chart) => draw(chart, buckets));

/** A round number that is no less than `peak`, so that the scale seldom jumps. @param {number} peak */
function ceiling(peak) {
  const power = 10 ** Math.floor(Math.log10(peak));
  return power * ([1, 2, 3, 5].find((factor) => factor * power >= peak) ?? 10);
}

/** @param {Chart} chart @param {Bucket[]} buckets */
function draw({ title, tone, value, format, headline, hasBars }, buckets) {
  const firstStep = Math.floor(Date.now() / STEP_MS) - STEPS + 1;
  const shown = buckets.filter(({ step }) => step >= firstStep);
  const peak = Math.max(0, ...shown.map((bucket) => value(bucket) ?? 0));
  const top = ceiling(hasBars ? Math.max(peak, 3) : peak || 1);
  const points = shown.map((bucket) => {
    const reading = value(bucket);
    return { step: bucket.step, reading, x: bucket.step - firstStep + 0.5, y: HEIGHT * (1 - (reading ?? 0) / top) };
  });
  const hovers = points.map(({ step, reading, x }) =>
    svg("rect", { "data-key": step, class: "hover", x: x - 0.5, width: 1, height: HEIGHT },
      svg("title", {}, `${clock(step * STEP_MS)}  ${reading === null ? "no calls" : format(reading)}`),
    ),
  );
  const label = `${title} in the last ${WINDOW}: ${peak > 0 ? `at most ${format(peak)}` : "none"}`;
  const [figure, unit] = headline(shown);
  return h("figure", { class: `card chart ${tone}` },
    h("figcaption", {}, h("h2", {}, title), h("strong", {}, figure), unit),
    h("div", { class: "axis top" }, peak > 0 ? format(top) : "\u00a0"),
    svg("svg", { viewBox: `0 0 ${STEPS} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${STEPS}`).join("") }),
      hasBars ? bars(points) : curve(points),
      hovers,
    ),
    h("div", { class: "axis" }, h("span", {}, `${WINDOW} ago`), h("span", {}, "now")),
  );
}

/** @typedef {{x: number, y: number, reading: number | null}} Point */

/** @param {Point[]} points */
function bars(points) {
  return svg("path", { class: "bars", d: points.map(({ x, y }) => `M${x - 0.35} ${HEIGHT}V${y}h.7V${HEIGHT}z`).join("") });
}

/** Lines through the runs of readings, and a dot for a reading that stands alone. @param {Point[]} points */
function curve(points) {
  /** @type {Point[][]} */
  const runs = [[]];
  for (const point of points) {
    if (point.reading === null) runs.push([]);
    else runs[runs.length - 1].push(point);
  }
  const lines = runs.filter((run) => run.length > 1);
  const through = (/** @type {Point[]} */ run) => `M${run.map(({ x, y }) => `${x} ${y}`).join("L")}`;
  return [
    svg("path", { class: "area", d: lines.map((run) => `${through(run)}V${HEIGHT}H${run[0].x}z`).join("") }),
    svg("path", { class: "line", d: lines.map(through).join("") }),
    svg("path", { class: "dots", d: runs.map((run) => (run.length === 1 ? `${through(run)}h0` : "")).join("") }),
  ];
}
