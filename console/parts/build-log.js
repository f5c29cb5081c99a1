// A package's build log: the running build's, or else the last one's.

import { chunks, get, nullIfMissing, request, tenantPath } from "../api.js";
import { h, keepingAtEnd, update } from "../dom.js";
import { follow } from "../live.js";
import { badge, card, empty, errorNotice } from "./basics.js";
import { buildMessage, buildState } from "./object-tables.js";

/** @import {Resource} from "../types.js" */

const MOST_CHARACTERS = 500_000;

/** @param {string} tenant @param {() => string} packageName It may change. @param {AbortSignal} signal */
export function buildLog(tenant, packageName, signal) {
  const state = h("span");
  const box = h("div", { class: "output", tabindex: 0 }, empty("Loading…"));
  /** @param {Element} content */
  const show = (content) => keepingAtEnd(box, () => update(box, content));

  /** @param {AbortSignal} reading */
  async function read(reading) {
    const name = packageName();
    /** @type {Resource | null} */
    const object = await get(tenantPath(tenant, "objects", "packages", name), reading).catch(nullIfMissing);
    const build = object && buildState(object);
    update(state, build && badge(build));
    if (!object) return show(empty(`There is no package ${name}.`, `meitner pkg list -n ${tenant}`));
    if (!build) return show(empty("The package has no source, so it needs no build."));
    if (build === "Pending") return show(empty(buildMessage(object) ?? "The build waits for its turn."));
    const running = build === "Running" &&
      (await request(tenantPath(tenant, "packages", name, "log"), { signal: reading }).catch(nullIfMissing));
    if (!running) return show(object.status?.buildlog ? h("pre", {}, object.status.buildlog) : empty("The build printed nothing."));
    let text = "";
    for await (const chunk of chunks(running)) {
      text = (text + chunk).slice(-MOST_CHARACTERS);
      show(h("pre", {}, text));
    }
  }

  follow(signal, read, (error) => show(errorNotice(error, "Cannot read the build log; trying again.")));
  return card("Build log", box, state);
}
