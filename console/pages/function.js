// One function: whether it works, what it is doing, and a way to call it.

import { get, nullIfMissing, tenantPath } from "../api.js";
import { h, update } from "../dom.js";
import { age, count, counted } from "../format.js";
import { bucketsOf, record } from "../history.js";
import { poll } from "../live.js";
import { badge, card, empty, muted } from "../parts/basics.js";
import { buildLog } from "../parts/build-log.js";
import { charts } from "../parts/charts.js";
import { diagnosis } from "../parts/diagnosis.js";
import { logTail } from "../parts/log-tail.js";
import { Table } from "../parts/table.js";
import { testForm } from "../parts/test-form.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Activity, Instance, Link, Visit} from "../types.js" */

/** @type {Column<Instance>[]} */
const INSTANCE_COLUMNS = [
  { title: "Name", cell: ({ name }) => h("code", {}, name) },
  { title: "State", cell: ({ state }) => badge(state) },
  { title: "In flight", isNumber: true, cell: ({ inFlight }) => count(inFlight) },
  { title: "Age", isNumber: true, cell: ({ ageSeconds }) => age(ageSeconds) },
];

/** @param {string} name @returns {Link} */
function noTenant(name) {
  const detail = "the namespace is not a tenant, so nothing in it runs";
  return { kind: "tenant", name, health: "broken", detail, cure: `the operator can run \`meitner tenant enable ${name}\`` };
}

/** @param {Visit} visit @param {string} tenant @param {string} name */
export function functionPage({ signal }, tenant, name) {
  const path = tenantPath(tenant, "functions", name);
  const verdict = h("span");
  const totals = h("span", { class: "muted" });
  const graphs = h("div", { class: "quarters" }, charts([]));
  const chain = h("div", {}, empty("Loading…"));
  const instances = new Table(INSTANCE_COLUMNS);
  const queue = h("span", { class: "small" });
  const build = h("div");
  let packageName = "";

  poll(signal, 1000, async () => {
    /** @type {Activity} */
    const activity = (await get(tenantPath(tenant, "activity"), signal).catch(nullIfMissing)) ?? { functions: [], pools: [] };
    const own = activity.functions.find((it) => it.name === name);
    record(tenant, activity);
    update(graphs, charts(bucketsOf(name)));
    update(totals, own && `${counted(own.calls, "call")}, ${counted(own.errors, "error")} and ${counted(own.coldStarts, "cold start")} in all`);
    update(queue, own && muted(`${count(own.queued)} queued`));
    instances.show(own?.instances ?? [], empty("None runs. The next call starts one."));
  });
  poll(signal, 2000, async () => {
    /** @type {Link[]} */
    const links = (await get(`${path}/diagnosis`, signal).catch(nullIfMissing)) ?? [noTenant(tenant)];
    const cause = links.find(({ health }) => health === "broken");
    const note = links.find(({ kind, health }) => health === "notice" && kind !== "route");
    if (cause) update(verdict, badge(`Broken at the ${cause.kind}`, "bad"));
    else update(verdict, note ? badge(`Note on the ${note.kind}`, "warn") : badge("Ready", "good"));
    update(chain, diagnosis(links));
    packageName = links.find(({ kind }) => kind === "package")?.name ?? packageName;
    if (packageName && !build.firstChild) build.append(buildLog(tenant, () => packageName, signal));
  });
  return h("div", { class: "stack" },
    h("div", { class: "row" }, h("h1", {}, name), verdict, h("span", { class: "grow" }), totals),
    graphs,
    h("div", { class: "halves" },
      h("div", { class: "stack" }, card("Diagnosis", chain), logTail(path, signal)),
      h("div", { class: "stack" }, testForm(path, signal), card("Instances", instances.element, queue), build),
    ),
  );
}
