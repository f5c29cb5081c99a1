// A tenant's subscribers, limits and events, and enabling and disabling it.

import { request, tenantPath } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { badge, empty, errorNotice, link, moment, muted, notice, reason } from "./basics.js";

/** @import {LifecycleEvent, Limit, Tenant} from "../types.js" */

const SOURCE_FLAG = "--tenant";

/** @param {Limit} limit */
function toneOf({ used, max }) {
  if (max === null || used < 0.8 * max || used === 0) return "accent";
  return used < max ? "warn" : "bad";
}

/** Such as "3 / 20", or "3" without a limit. @param {Limit | undefined} limit */
export function usage(limit) {
  if (!limit) return muted("–");
  const format = limit.name.endsWith("bytes") ? bytes : count;
  const used = h("span", { class: toneOf(limit) !== "accent" && `toned ${toneOf(limit)}` }, format(limit.used));
  return h("span", {}, used, limit.max !== null && muted(` / ${format(limit.max)}`));
}

/** @param {Tenant} tenant */
export function limitList({ limits, problems }) {
  const items = limits.map((limit) =>
    h("li", {},
      h("span", { class: "grow" }, limit.name),
      usage(limit),
      limit.max === null && h("span", { class: "muted small" }, "no limit"),
      !!limit.max && h("progress", { class: toneOf(limit), value: limit.used, max: limit.max, "aria-label": limit.name }),
    ),
  );
  return h("ul", { class: "list padded" }, items, problems.map((problem) => h("li", {}, reason(problem, "warn"))));
}

/** @param {Tenant} tenant */
export function subscriberList({ subscribers }) {
  const items = subscribers.map(({ name, state, error }) =>
    h("li", {}, h("span", { class: "grow" }, name), badge(state), error && reason(error, "bad")),
  );
  return h("ul", { class: "list padded" }, items);
}

/** The latest events, newest first. @param {(LifecycleEvent & {tenant?: string})[]} events */
export function eventList(events) {
  if (events.length === 0) return empty("Nothing has happened yet.");
  const timed = events.map((event) => ({ ...event, ms: Date.parse(event.time) }));
  const items = timed.sort((a, b) => a.ms - b.ms).slice(-14).reverse().map(({ time, tenant, text, tookSeconds }) =>
    h("li", { "data-key": `${tenant} ${time}` },
      moment(time),
      h("span", { class: "grow" }, tenant && [link(tenant, tenant), " "], text),
      tookSeconds !== null && muted(duration(tookSeconds)),
    ),
  );
  return h("ol", { class: "list events padded small" }, items);
}

/** Enables and disables tenants, and says in `element` how that went. */
export class Switch {
  element = h("div", { role: "status" });

  /** @param {string} name @returns {Promise<boolean>} Whether the server took it. */
  enable(name) {
    return this.#send("PUT", name, notice("good", "Enabled ", link(name, name), "."));
  }

  /** @param {Tenant} tenant */
  disableButton({ name, sources }) {
    const onclick = async () => {
      if (sources.includes(SOURCE_FLAG)) {
        const cause = `The server's \`${SOURCE_FLAG}\` flag lists it. Start the server without that.`;
        return update(this.element, errorNotice(cause, `Cannot disable ${name}.`));
      }
      if (!(await confirmDisabling(name))) return;
      const undo = h("a", { href: location.hash || "#/", onclick: () => this.enable(name) }, "Enable it again");
      await this.#send("DELETE", name, notice("idle", `Disabled ${name}; its objects stay. `, undo));
    };
    return h("button", { type: "button", class: "quiet", "aria-label": `Disable ${name}`, onclick }, "Disable");
  }

  /** @param {"PUT" | "DELETE"} method @param {string} name @param {Element} success */
  async #send(method, name, success) {
    try {
      await request(tenantPath(name), { method });
      update(this.element, success);
      return true;
    } catch (error) {
      update(this.element, errorNotice(error, `Cannot ${method === "PUT" ? "enable" : "disable"} ${name}:`));
      return false;
    }
  }
}

/** @param {string} name @returns {Promise<boolean>} */
function confirmDisabling(name) {
  const dialog = h("dialog", { class: "card", "aria-label": `Disable ${name}?` });
  dialog.append(
    h("div", { class: "stack" },
      h("h2", {}, `Disable ${name}?`),
      h("p", {}, "Its routes stop at once, and its instances when their calls have finished. Its functions and other objects stay."),
      h("div", { class: "row" },
        h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
        h("button", { type: "button", class: "danger", onclick: () => dialog.close("disable") }, "Disable"),
      ),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "disable");
    };
  });
}
