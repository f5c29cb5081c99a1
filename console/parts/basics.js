// The small parts that every page uses.

import { tenantPath } from "../api.js";
import { h } from "../dom.js";
import { clock } from "../format.js";

/** @import {Child} from "../dom.js" */
/** @import {Tone} from "../types.js" */

/** Phases, and the states of subscribers, instances and builds. @type {Map<string, Tone>} */
const TONES = new Map([
  ["Active", "good"], ["Idle", "good"], ["Succeeded", "good"], ["Busy", "accent"], ["Running", "accent"],
  ["Registering", "warn"], ["Deregistering", "warn"], ["Onboarding", "warn"], ["Offboarding", "warn"],
  ["Loading", "warn"], ["Draining", "warn"], ["Pending", "warn"], ["Failed", "bad"],
]);

/** @param {string} text @param {Tone} [tone] */
export const badge = (text, tone = TONES.get(text) ?? "idle") => h("span", { class: `badge ${tone}` }, text);

/** @param {Child} text */
export const muted = (text) => h("span", { class: "muted" }, text);

/** @param {string} text */
export const command = (text) => h("code", { class: "command" }, text);

/** A message, with what it has in backticks as code. @param {string} text */
export const prose = (text) => text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));

/** Why something is as it is, on a line of its own. @param {string} text @param {Tone} tone */
export const reason = (text, tone) => h("div", { class: `reason ${tone}` }, prose(text));

/** @param {string} time */
export const moment = (time) => h("time", { class: "muted", datetime: time, title: new Date(time).toString() }, clock(time));

/** @param {string} text @param {string[]} segments The tenant, and what is under it. */
export const link = (text, ...segments) => h("a", { href: `#${tenantPath(...segments)}` }, text);

/** @param {string} title @param {Child} body @param {Child} [tools] */
export function card(title, body, tools) {
  return h("section", { class: "card", "aria-label": title }, h("header", {}, h("h2", {}, title), tools), body);
}

/** @param {Child} text @param {string} [next] The command to run next. */
export const empty = (text, next) => h("div", { class: "empty" }, h("p", {}, text), next && command(next));

/** @param {Tone} tone @param {Child[]} children */
export const notice = (tone, ...children) => h("div", { class: `notice ${tone}` }, ...children);

/** @param {unknown} error @param {string} lead */
export function errorNotice(error, lead) {
  const message = error instanceof Error ? error.message : String(error);
  return notice("bad", h("b", {}, lead), " ", prose(message));
}

/** A search box that `/` leads to. @param {string} label @param {() => void} oninput */
export function filterBox(label, oninput) {
  return h("input", { type: "search", "aria-label": label, "aria-keyshortcuts": "/", placeholder: `${label}  ( / )`, oninput });
}
