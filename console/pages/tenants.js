// All tenants that the user may see.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { poll } from "../live.js";
import { badge, card, empty, filterBox, link, muted, reason } from "../parts/basics.js";
import { Switch, eventList, usage } from "../parts/lifecycle.js";
import { Table } from "../parts/table.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Tenant, Visit} from "../types.js" */

/** @param {Tenant} tenant */
function subscribers(tenant) {
  const others = tenant.subscribers.filter(({ state }) => state !== "Active");
  const total = tenant.subscribers.length;
  return [
    muted(`${total - others.length} of ${total} active`),
    ...others.map(({ name, state, error }) => reason(`${name}: ${error ?? state}`, error ? "bad" : "idle")),
  ];
}

/** @param {string} title @param {string} limit @returns {Column<Tenant>} */
function usageColumn(title, limit) {
  return { title, isNumber: true, cell: ({ limits }) => usage(limits.find(({ name }) => name === limit)) };
}

/** @type {Column<Tenant>[]} */
const COLUMNS = [
  { title: "Name", cell: ({ name }) => link(name, name) },
  { title: "Phase", cell: ({ phase }) => badge(phase) },
  { title: "Subscribers", cell: subscribers },
  usageColumn("Instances", "max-instances"),
  usageColumn("In flight", "max-in-flight"),
  usageColumn("Builds", "max-builds"),
  usageColumn("Archives", "max-archive-bytes"),
];

/** @param {Switch} tenantSwitch */
function enableForm(tenantSwitch) {
  const name = h("input", { "aria-label": "Namespace", placeholder: "Namespace", required: true, spellcheck: "false" });
  /** @param {Event} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await tenantSwitch.enable(name.value.trim())) name.value = "";
  };
  return h("form", { class: "row", onsubmit }, name, h("button", { class: "primary" }, "Enable tenant"));
}

/** @param {Visit} visit */
export function tenantsPage({ session, signal }) {
  const tenantSwitch = new Switch();
  /** @type {Column<Tenant>} */
  const actions = { title: "Actions", isUnseen: true, isNumber: true, cell: (tenant) => tenantSwitch.disableButton(tenant) };
  const table = new Table(session.managesTenants ? [...COLUMNS, actions] : COLUMNS);
  const filter = filterBox("Filter tenants", () => choose(chosenPhase));
  const chips = h("div", { class: "row grow small", role: "group", "aria-label": "Phase" });
  const events = h("div");
  /** @type {Tenant[]} */
  let tenants = [];
  let chosenPhase = "All";

  /** @param {string} phase */
  function choose(phase) {
    chosenPhase = phase;
    table.page = 0;
    draw();
  }

  function draw() {
    const named = tenants.filter(({ name }) => name.includes(filter.value.trim().toLowerCase()));
    const inPhase = (/** @type {string} */ phase) => named.filter((tenant) => phase === "All" || tenant.phase === phase);
    const phases = new Set(["All", ...[...tenants.map(({ phase }) => phase), chosenPhase].sort()]);
    update(chips, [...phases].map((phase) =>
      h("button", { type: "button", class: "chip", "data-key": phase, "aria-pressed": String(phase === chosenPhase), onclick: () => choose(phase) },
        `${phase} `, muted(count(inPhase(phase).length)),
      ),
    ));
    const next = session.managesTenants ? "Enable one above, or run:" : "Ask your operator to run:";
    const nothing = tenants.length > 0
      ? empty("No tenant matches. Change the filter or the phase.")
      : empty(`There is no tenant to show. ${next}`, "meitner tenant enable NAME");
    table.show(inPhase(chosenPhase), nothing);
    update(events, eventList(named.flatMap(({ name, events }) => events.map((event) => ({ ...event, tenant: name })))));
  }

  poll(signal, 1000, async () => {
    tenants = await get("/tenants", signal);
    draw();
  });
  return h("div", { class: "stack" },
    h("div", { class: "row" }, h("h1", { class: "grow" }, "Tenants"), session.managesTenants && enableForm(tenantSwitch)),
    tenantSwitch.element,
    h("div", { class: "with-side" },
      h("section", { class: "card", "aria-label": "Tenants" }, h("header", {}, chips, filter), table.element),
      card("Lifecycle events", events),
    ),
  );
}
