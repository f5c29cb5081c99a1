// What a function's instances print, as they print it.

import { lines, request } from "../api.js";
import { h, keepingAtEnd, update } from "../dom.js";
import { follow } from "../live.js";
import { card, empty, errorNotice, filterBox, moment } from "./basics.js";

/** @import {LogLine} from "../types.js" */

const MOST_LINES = 1000;

/** @param {string} functionPath @param {AbortSignal} signal */
export function logTail(functionPath, signal) {
  const hint = h("div", {}, empty("Nothing printed yet. Send a test request to start an instance."));
  const list = h("div", { class: "mono" });
  const trouble = h("div");
  // Not announced line by line: a busy log would drown a screen reader.
  const box = h("div", { class: "output log", role: "log", "aria-live": "off", tabindex: 0 }, hint, list, trouble);
  const filter = filterBox("Filter lines", () => keepingAtEnd(box, () => shown.forEach(applyFilter)));
  const pause = h("button", { type: "button", class: "quiet", onclick: togglePause }, "Pause");
  /** @type {{raw: string, element: HTMLElement}[]} */
  const shown = [];
  /** @type {string[]} */
  let held = [];
  let isPaused = false;

  /** @param {{element: HTMLElement}} line */
  function applyFilter({ element }) {
    element.hidden = !element.textContent?.toLowerCase().includes(filter.value.toLowerCase());
  }

  function togglePause() {
    isPaused = !isPaused;
    update(pause, isPaused ? "Resume" : "Pause");
    flush();
  }

  function flush() {
    const selection = getSelection();
    const isSelecting = selection && !selection.isCollapsed && list.contains(selection.anchorNode);
    if (isPaused || isSelecting || held.length === 0) return;
    keepingAtEnd(box, () => {
      hint.remove();
      for (const raw of held.splice(0)) {
        /** @type {LogLine} */
        const { time, instance, text } = JSON.parse(raw);
        const source = h("span", { class: "muted", title: instance }, `[${instance.slice(-5)}]`);
        const line = { raw, element: h("div", { class: "log-line" }, moment(time), " ", source, "  ", text) };
        applyFilter(line);
        shown.push(line);
        list.append(line.element);
      }
      for (const { element } of shown.splice(0, shown.length - MOST_LINES)) element.remove();
    });
  }

  /** @param {AbortSignal} reading */
  async function read(reading) {
    const response = await request(`${functionPath}/logs`, { signal: reading });
    update(trouble);
    // Each connection starts with the latest lines, which may be here already.
    const seen = new Set([...shown.map(({ raw }) => raw), ...held]);
    for await (const batch of lines(response)) {
      held = held.concat(batch.filter((raw) => !seen.has(raw))).slice(-MOST_LINES);
      flush();
    }
  }

  document.addEventListener("selectionchange", flush, { signal });
  follow(signal, read, (error) => keepingAtEnd(box, () => update(trouble, errorNotice(error, "The log broke off; trying again."))));
  return card("Log", box, [filter, pause]);
}
