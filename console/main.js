// Signs in, and shows the page that the address's fragment names.

import { get, hasToken, keepToken, onTokenChange, signIn, signOut, tenantPath } from "./api.js";
import { byId, h, update } from "./dom.js";
import { poll } from "./live.js";
import { functionPage } from "./pages/function.js";
import { packagePage } from "./pages/package.js";
import { signInPage } from "./pages/sign-in.js";
import { tenantPage } from "./pages/tenant.js";
import { tenantsPage } from "./pages/tenants.js";
import { empty } from "./parts/basics.js";

/** @import {Session, Visit} from "./types.js" */

const THEME_KEY = "meitner-theme";
const THEMES = ["auto", "light", "dark"];
const ADDRESS = /^#\/tenants\/([a-z0-9-]+)(?:\/(functions|packages)\/([a-z0-9][a-z0-9.-]*))?$/;

let stay = new AbortController();
/** @type {Session | null} */
let session = null;

/** @param {string} [whySignedOut] */
function navigate(whySignedOut = "") {
  const given = new URLSearchParams(location.hash.slice(1));
  const [token, code] = [given.get("token"), given.get("code")];
  if (token || code) history.replaceState(null, "", "#/");
  if (token) keepToken(token);
  stay.abort();
  stay = new AbortController();
  if (code) {
    signIn(code).then(() => navigate(), (error) => navigate(error.message));
    return show(empty("Signing in…"), []);
  }
  const { signal } = stay;
  byId("sign-out").hidden = !hasToken();
  if (!hasToken()) session = null;
  update(byId("server"), session && `${new URL(session.server).host} · ${session.version}`);
  if (session) return show(...page({ session, signal }));
  if (!hasToken()) return show(signInPage(whySignedOut, navigate), []);
  show(empty("Connecting…"), []);
  poll(signal, 2000, async () => {
    session = await get("/session", signal);
    navigate();
  });
}

/** A page, and the names and paths that lead to it. @param {Visit} visit @returns {[Element, string[][]]} */
function page(visit) {
  const trail = [["Tenants", "/"]];
  const [, tenant, kind, name] = ADDRESS.exec(location.hash) ?? [];
  if (["", "#/"].includes(location.hash)) return [tenantsPage(visit), trail];
  if (!tenant) return [empty(["There is no such page. ", h("a", { href: "#/" }, "See the tenants")]), trail];
  trail.push([tenant, tenantPath(tenant)]);
  if (!name) return [tenantPage(visit, tenant), trail];
  trail.push([name, tenantPath(tenant, kind, name)]);
  return [(kind === "functions" ? functionPage : packagePage)(visit, tenant, name), trail];
}

/** @param {Element} content @param {string[][]} trail */
function show(content, trail) {
  const crumbs = trail.flatMap(([name, path], index) => [
    h("span", { "aria-hidden": "true" }, "/"),
    h("a", { href: `#${path}`, "aria-current": index === trail.length - 1 && "page" }, name),
  ]);
  update(byId("trail"), crumbs);
  document.title = ["Meitner", ...trail.slice(1).map(([name]) => name)].reverse().join(" · ");
  document.querySelector("dialog")?.close();
  byId("page").replaceChildren(content);
  /** @type {HTMLElement} */ (content.querySelector("[data-focus]") ?? byId("page")).focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** @param {string} theme */
function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem(THEME_KEY, theme);
  update(byId("theme"), `Theme: ${theme}`);
  byId("theme").onclick = () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
}

/** @param {KeyboardEvent} event */
function focusFilter(event) {
  const filter = document.querySelector("input[type=search]");
  const isTyping = document.activeElement?.matches("input, textarea, select");
  if (event.key !== "/" || isTyping || !(filter instanceof HTMLInputElement)) return;
  event.preventDefault();
  filter.focus();
}

setTheme(localStorage.getItem(THEME_KEY) ?? "auto");
byId("sign-out").onclick = () => signOut("");
addEventListener("keydown", focusFilter);
addEventListener("hashchange", () => navigate());
onTokenChange(() => navigate());
addEventListener("signedout", (event) => navigate(/** @type {CustomEvent<string>} */ (event).detail));
navigate();
