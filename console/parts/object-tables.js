// The tables of a tenant's objects.

import { h } from "../dom.js";
import { count, duration, gist, rounded } from "../format.js";
import { bucketsOf, currentRate } from "../history.js";
import { badge, link, moment, muted, reason } from "./basics.js";
import { Table } from "./table.js";

/** @import {Leaf} from "../dom.js" */
/** @import {Column} from "./table.js" */
/** @import {FunctionActivity, Pool, Resource} from "../types.js" */

/** The first condition that does not hold, or else `fine`. @param {Resource} object @param {string} fine */
function standing({ status, isStopped }, fine) {
  if (isStopped) return badge("Stopped");
  const conditions = status?.conditions ?? [];
  if (conditions.length === 0) return badge("Pending");
  const ready = conditions.find(({ type }) => type === "Ready");
  const unmet = [ready, ...conditions].find((condition) => condition?.status === "False");
  if (!unmet) return badge(fine, "good");
  const tone = unmet === ready && !["Starting", "Loading"].includes(unmet.reason ?? "") ? "bad" : "warn";
  return [badge(unmet.reason, tone), reason(gist(unmet.message ?? ""), "idle")];
}

/** @param {string} tenant @param {Resource} trigger */
function targets(tenant, { spec }) {
  const { type, name, functionweights } = spec?.functionref ?? {};
  const weights = type === "function-weights" ? Object.entries(functionweights ?? {}) : [[name, null]];
  return weights.map(([target, weight]) =>
    h("div", {}, link(target, tenant, "functions", target), weight !== null && muted(` ${weight}%`)),
  );
}

/** @typedef {Resource & {activity?: FunctionActivity}} FunctionRow */

/** @param {string} title @param {(activity: FunctionActivity) => Leaf} cell @returns {Column<FunctionRow>} */
function figure(title, cell) {
  return { title, isNumber: true, cell: ({ activity }) => (activity && cell(activity)) ?? muted("–") };
}

/** @param {string} tenant @returns {Table<FunctionRow>} */
export function functionTable(tenant) {
  return new Table([
    { title: "Name", cell: ({ name }) => link(name, tenant, "functions", name) },
    { title: "State", cell: (row) => standing(row, "Ready") },
    { title: "Environment", cell: ({ spec }) => spec?.environment?.name || muted("container") },
    figure("Calls/s", ({ name }) => {
      const rate = currentRate(bucketsOf(name));
      return rate === null ? null : rounded(rate);
    }),
    figure("Calls", ({ calls }) => count(calls)),
    figure("Errors", ({ errors }) => h("span", { class: errors > 0 && "toned bad" }, count(errors))),
    figure("Mean latency", ({ calls, seconds }) => (calls > 0 ? duration(seconds / calls) : null)),
    figure("Instances", ({ instances }) => count(instances.length)),
  ]);
}

/** @param {string} tenant @returns {Table<Resource>} */
export function routeTable(tenant) {
  /** @param {Resource} route */
  const request = ({ spec }) => {
    const methods = new Set([...(spec?.methods ?? []), spec?.method].filter(Boolean));
    const path = spec?.prefix ? `${spec.prefix}*` : spec?.relativeurl;
    return h("code", {}, muted([...methods].join(",")), " ", spec?.host, path);
  };
  return new Table([
    { title: "Name", cell: ({ name }) => name },
    { title: "Request", cell: request },
    { title: "Function", cell: (route) => targets(tenant, route) },
    { title: "State", cell: (route) => standing(route, "Served") },
  ]);
}

/** @returns {Table<Resource & {pool?: Pool}>} */
export function environmentTable() {
  return new Table([
    { title: "Name", cell: ({ name }) => name },
    { title: "Image", cell: ({ spec }) => h("code", {}, spec?.runtime?.image) },
    { title: "State", cell: (row) => standing(row, "Ready") },
    { title: "Warm", isNumber: true, cell: ({ pool }) => pool?.warm.length ?? 0 },
    { title: "Starting", isNumber: true, cell: ({ pool }) => pool?.starting ?? 0 },
  ]);
}

/** Such as "Failed"; null for a package that needs no build. @param {Resource} object */
export function buildState({ spec, status }) {
  const hasSource = Boolean(spec?.source?.url) || "literal" in (spec?.source ?? {}) || Boolean(spec?.source?.oci);
  const state = status?.buildstatus || "pending";
  return hasSource && state !== "none" ? state[0].toUpperCase() + state.slice(1) : null;
}

/** Why the build is in its state. @param {Resource} object */
export function buildMessage({ status }) {
  return status?.conditions?.find(({ type }) => type === "BuildSucceeded")?.message;
}

/** @param {string} tenant @returns {Table<Resource>} */
export function buildTable(tenant) {
  /** @param {Resource} object */
  const state = (object) => {
    const [build, why] = [buildState(object) ?? "", buildMessage(object)];
    return [badge(build), ["Failed", "Pending"].includes(build) && why && reason(gist(why), "idle")];
  };
  return new Table([
    { title: "Package", cell: ({ name }) => link(name, tenant, "packages", name) },
    { title: "Environment", cell: ({ spec }) => spec?.environment?.name },
    { title: "State", cell: state },
    { title: "Changed", isNumber: true, cell: ({ status }) => status?.lastUpdateTimestamp && moment(status.lastUpdateTimestamp) },
  ]);
}

/** @param {string} tenant @returns {Table<Resource>} */
export function timerTable(tenant) {
  return new Table([
    { title: "Name", cell: ({ name }) => name },
    { title: "Schedule", cell: ({ spec }) => h("code", {}, spec?.cron) },
    { title: "Function", cell: (timer) => targets(tenant, timer) },
    { title: "State", cell: (timer) => standing(timer, "Scheduled") },
  ]);
}
