// One package's build.

import { h } from "../dom.js";
import { command } from "../parts/basics.js";
import { buildLog } from "../parts/build-log.js";

/** @import {Visit} from "../types.js" */

/** @param {Visit} visit @param {string} tenant @param {string} name */
export function packagePage({ signal }, tenant, name) {
  return h("div", { class: "stack tall" },
    h("h1", {}, name),
    buildLog(tenant, () => name, signal),
    h("p", { class: "muted" }, "New source is built at once: ", command(`meitner pkg update -n ${tenant} --name ${name} --src FILE`)),
  );
}
