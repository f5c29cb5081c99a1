// Sends a request to a function, and shows the answer as text.

import { chunks, invoke } from "../api.js";
import { h, update } from "../dom.js";
import { counted, duration } from "../format.js";
import { badge, card, errorNotice, muted } from "./basics.js";

/** @import {Answer} from "../types.js" */

const METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
const MOST_CHARACTERS = 200_000;

/** @param {string} text */
function parseHeaders(text) {
  return text.split("\n").filter((line) => line.trim()).map((line) => {
    const colon = line.indexOf(":");
    if (colon < 1) throw new Error(`write each header as \`Name: value\`, not as \`${line}\``);
    return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
  });
}

/** @param {Answer} answer @param {number} seconds @param {Element} body */
function answerView({ status, headers, cause }, seconds, body) {
  const summary = h("summary", {},
    badge(String(status), status < 400 ? "good" : "bad"),
    muted(` in ${duration(seconds)}, with ${counted(headers.length, "header")}`),
  );
  const lines = headers.map(([name, value]) => `${name}: ${value}`).join("\n");
  return [
    h("div", { class: "padded" },
      h("details", {}, summary, h("pre", { class: "muted" }, `\n${lines}`)),
      cause && errorNotice(cause, "The function could not answer:"),
    ),
    body,
  ];
}

/** @param {string} functionPath @param {AbortSignal} signal */
export function testForm(functionPath, signal) {
  const method = h("select", { "aria-label": "Method" }, METHODS.map((name) => h("option", {}, name)));
  const path = h("input", { class: "grow mono", "aria-label": "Path and query", value: "/", spellcheck: "false" });
  const headers = h("textarea", { class: "mono", rows: 2, placeholder: "Name: value", spellcheck: "false" });
  const body = h("textarea", { class: "mono", rows: 2, spellcheck: "false" });
  const result = h("div", { class: "answer", role: "status" });
  let latest = new AbortController();

  /** @param {AbortSignal} calling */
  async function send(calling) {
    const call = { method: method.value, path: path.value.trim().replace(/^\/?/, "/"), headers: parseHeaders(headers.value) };
    result.replaceChildren(h("p", { class: "padded muted" }, "Waiting for the answer…"));
    const started = performance.now();
    const { answer, response } = await invoke(functionPath, call, body.value, calling);
    const output = h("pre", { class: "output", tabindex: 0 });
    result.replaceChildren(...answerView(answer, (performance.now() - started) / 1000, output));
    let room = MOST_CHARACTERS;
    for await (const chunk of chunks(response)) {
      output.append(chunk.slice(0, room));
      room -= chunk.length;
      if (room < 0) return output.append(muted("\n… cut here; meitner fn test prints all of it"));
    }
    if (room === MOST_CHARACTERS) output.append(muted("No body"));
  }

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    latest.abort();
    const attempt = (latest = new AbortController());
    update(result);
    await send(AbortSignal.any([signal, attempt.signal])).catch((error) => {
      if (!attempt.signal.aborted) result.append(h("div", { class: "padded" }, errorNotice(error, "The call failed:")));
    });
    attempt.abort();
  }

  const form = h("form", { class: "form padded", onsubmit },
    h("div", { class: "row" }, method, path, h("button", { class: "primary", title: "Ctrl+Enter" }, "Send")),
    h("div", { class: "pair" }, h("label", {}, "Headers", headers), h("label", {}, "Body", body)),
  );
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return card("Test", [form, result]);
}
