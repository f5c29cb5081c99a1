// The chain from tenant to instance, as `meitner fn describe` prints it.

import { h } from "../dom.js";
import { gist } from "../format.js";
import { command, muted, notice, prose } from "./basics.js";

/** @import {Link} from "../types.js" */

const MARKS = {
  fine: { sign: "✓", tone: "good", label: "Fine" },
  notice: { sign: "!", tone: "warn", label: "Note" },
  broken: { sign: "✕", tone: "bad", label: "Broken" },
  waits: { sign: "·", tone: "idle", label: "Waits" },
};

/** @param {Link[]} links */
export function diagnosis(links) {
  const cause = links.find(({ health }) => health === "broken");
  const items = links.map((link) => {
    const { kind, name, health, detail, cure } = link;
    const { sign, tone, label } = MARKS[health === "broken" && link !== cause ? "waits" : health];
    const showsCure = cure && (link === cause || health === "notice");
    return h("li", { "data-key": kind },
      h("span", { class: `badge mark ${tone}`, role: "img", "aria-label": label }, sign),
      muted(kind),
      h("div", {},
        h("b", {}, kind === "instance" ? `${name} running` : name),
        link === cause || (health === "notice" && kind !== "route")
          ? notice(tone === "bad" ? "bad" : "warn", h("pre", {}, detail.trim()))
          : muted(prose(gist(detail))),
        showsCure && h("p", { class: "small" }, muted("Cure: "), /^(meitner|kubectl) /.test(cure) ? command(cure) : prose(cure)),
      ),
    );
  });
  return h("ol", { class: "chain" }, items);
}
