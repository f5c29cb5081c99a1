// One tenant: its objects beside its state.

import { get, nullIfMissing, tenantPath } from "../api.js";
import { h, update } from "../dom.js";
import { record } from "../history.js";
import { poll } from "../live.js";
import { badge, card, command, empty, filterBox, notice } from "../parts/basics.js";
import { Switch, eventList, limitList, subscriberList } from "../parts/lifecycle.js";
import { buildState, buildTable, environmentTable, functionTable, routeTable, timerTable } from "../parts/object-tables.js";

/** @import {Activity, Resource, Tenant, Visit} from "../types.js" */

const PLURALS = ["functions", "httptriggers", "environments", "packages", "timetriggers"];

/** @param {Visit} visit @param {string} name */
export function tenantPage({ session, signal }, name) {
  const tenantSwitch = new Switch();
  const heading = h("div", { class: "row grow" }, h("h1", {}, name));
  const warning = h("div");
  const side = h("div", { class: "stack" });
  const filter = filterBox("Filter by name", drawObjects);
  const tables = {
    functions: functionTable(name),
    routes: routeTable(name),
    environments: environmentTable(),
    builds: buildTable(name),
    timers: timerTable(name),
  };
  /** In the order of `PLURALS`. @type {Resource[][]} */
  let objects = [];
  /** @type {Activity | null} */
  let activity = null;
  /** A disabled tenant's objects keep their last conditions, which no longer hold. */
  let isStopped = false;

  /** @param {Tenant | null} tenant */
  function drawTenant(tenant) {
    const port = session.routerUrl && new URL(session.routerUrl).port;
    const enable = h("button", { type: "button", class: "quiet", onclick: () => tenantSwitch.enable(name) }, "Enable");
    update(heading,
      h("h1", {}, name),
      badge(tenant?.phase ?? "Disabled"),
      h("code", { class: "muted grow" }, tenant?.hosts.map((host) => (port ? `${host}:${port}` : host)).join(", ")),
      session.managesTenants && (tenant ? tenantSwitch.disableButton(tenant) : enable),
    );
    const next = session.managesTenants ? "Enable it, or run: " : "Ask your operator to run: ";
    const cure = [`Nothing here runs until the namespace is a tenant. ${next}`, command(`meitner tenant enable ${name}`)];
    update(warning, !tenant && notice("warn", cure));
    update(side, tenant && [
      card("Use and limits", limitList(tenant)),
      card("Subscribers", subscriberList(tenant)),
      card("Lifecycle events", eventList(tenant.events)),
    ]);
  }

  function drawObjects() {
    if (objects.length === 0) return;
    const wanted = filter.value.trim().toLowerCase();
    const [functions, routes, environments, packages, timers] = objects.map((all) =>
      all.filter((it) => it.name.includes(wanted)).map((it) => ({ ...it, isStopped })),
    );
    const running = new Map(activity?.functions.map((it) => [it.name, it]));
    const pools = new Map(activity?.pools.map((it) => [it.environment, it]));
    /** @param {string} text @param {string} verb @param {string} flags */
    const none = (text, verb, flags) =>
      wanted ? empty("No name matches the filter.") : empty(text, `meitner ${verb} create -n ${name} ${flags}`);
    tables.functions.show(
      functions.map((it) => ({ ...it, activity: running.get(it.name) })),
      none("No functions yet. With an environment, make one:", "fn", "--name hello --env python --code hello.py"),
    );
    tables.routes.show(routes, none("No routes yet. Give a function an address:", "route", "--function hello --url /hello"));
    tables.environments.show(
      environments.map((it) => ({ ...it, pool: pools.get(it.name) })),
      none("No environments yet. Start here:", "env", "--name python --image ghcr.io/fission/python-env"),
    );
    tables.builds.show(
      packages.filter(buildState),
      none("No builds yet. A package with source is built:", "pkg", "--name app --env python --src app.zip"),
    );
    tables.timers.show(timers, none("No timers yet. Call a function on a schedule:", "timer", "--name tick --function hello --cron @hourly"));
  }

  poll(signal, 1000, async () => {
    const paths = [tenantPath(name), tenantPath(name, "activity")];
    const [tenant, sample] = await Promise.all(paths.map((path) => get(path, signal).catch(nullIfMissing)));
    activity = sample;
    isStopped = !tenant;
    record(name, sample ?? { functions: [], pools: [] });
    drawTenant(tenant);
    drawObjects();
  });
  poll(signal, 2000, async () => {
    objects = await Promise.all(PLURALS.map((plural) => get(tenantPath(name, "objects", plural), signal)));
    drawObjects();
  });
  return h("div", { class: "stack" },
    h("div", { class: "row" }, heading, filter),
    tenantSwitch.element,
    warning,
    h("div", { class: "with-side" },
      h("div", { class: "stack" },
        card("Functions", tables.functions.element),
        card("Routes", tables.routes.element),
        card("Environments and pools", tables.environments.element),
        card("Builds", tables.builds.element),
        card("Timers", tables.timers.element),
      ),
      side,
    ),
  );
}
