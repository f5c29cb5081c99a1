// Plays one scenario in headless Chromium: node browser.mjs SCENARIO CONSOLE_URL TENANT
/* global document, getSelection -- in what the page evaluates */

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

import { chromium } from "playwright-core";

const [scenario, url, tenant] = process.argv.slice(2);
const { origin } = new URL(url);
const MARKUP = "<img src=x onerror=alert(1)><b>bold</b>";

const rowOf = (page, name) => page.getByRole("row").filter({ has: page.getByRole("link", { name, exact: true }) });
const region = (page, name) => page.getByRole("region", { name, exact: true });
const button = (scope, name) => scope.getByRole("button", { name, exact: true });

/** Resolves when the page has drawn an answer that it asked for after now: it asks again only after drawing. */
async function refreshed(page, path) {
  await page.waitForRequest(`${origin}/api${path}`);
  await page.waitForRequest(`${origin}/api${path}`);
}

const scenarios = {
  /** `tenant` has the function `greet`, and is not enabled yet. */
  async operator(page) {
    await page.goto(origin);
    await page.getByLabel("Token").fill("wrong");
    await page.keyboard.press("Enter");
    await page.getByText("That token is wrong").waitFor();
    await page.getByLabel("Token").fill(url.split("#token=")[1]);
    await page.keyboard.press("Enter");

    await rowOf(page, "default").waitFor();
    assert.equal(await rowOf(page, tenant).count(), 0);
    await page.getByLabel("Namespace").fill("Not A Name");
    await page.keyboard.press("Enter");
    await page.getByText("is not a valid name").waitFor();
    await page.getByLabel("Namespace").fill(tenant);
    await page.keyboard.press("Enter");
    await rowOf(page, tenant).getByText("Active", { exact: true }).waitFor();

    await rowOf(page, tenant).getByRole("link").focus();
    await page.evaluate(() => getSelection().selectAllChildren(document.activeElement));
    await refreshed(page, "/tenants");
    assert.equal(await page.evaluate(() => getSelection().toString()), tenant);
    await page.keyboard.press("Enter");
    await region(page, "Routes").getByText("Served", { exact: true }).waitFor();
    await region(page, "Functions").getByText("Ready", { exact: true }).waitFor();
    await region(page, "Functions").getByRole("link", { name: "greet" }).click();

    // A figure, where there was a dash: the chart has readings to compare with.
    await page.getByText(/Rate\s*0\s*calls\/s/).waitFor();
    await page.getByRole("img", { name: /^Rate .*: none$/ }).waitFor();
    const test = region(page, "Test");
    await test.getByLabel("Method").selectOption("POST");
    await test.getByLabel("Headers").fill("X-Greeting: hello");
    await test.getByLabel("Body").fill(MARKUP);
    await button(test, "Send").click();
    await Promise.all([
      test.getByText(`hello ${MARKUP}`).waitFor(),
      page.getByRole("log").getByText(`heard ${MARKUP}`).waitFor(),
      page.getByRole("img", { name: /^Rate .*: at most/ }).waitFor(),
    ]);
    assert.equal(await page.getByRole("log").locator("img, b").count(), 0);
    assert.equal(await test.locator("img, b").count(), 0);

    await page.getByRole("link", { name: "Tenants" }).click();
    await button(page, `Disable ${tenant}`).click();
    await button(page.getByRole("dialog"), "Disable").click();
    await page.getByText(`Disabled ${tenant}`).waitFor();
    await rowOf(page, tenant).waitFor({ state: "detached" });
    await page.goto(`${origin}/#/tenants/${tenant}`);
    await region(page, "Functions").getByText("Stopped", { exact: true }).waitFor();
  },

  /** A call to the function `pay` of `tenant` has failed with status 503. */
  async failing(page) {
    await page.goto(url);
    await rowOf(page, tenant).getByRole("link").click();
    await region(page, "Functions").getByRole("link", { name: "pay" }).click();
    const isBroken = page.getByRole("img", { name: "Broken" });
    const broken = region(page, "Diagnosis").getByRole("listitem").filter({ has: isBroken });
    await broken.locator("pre").getByText("status 503").waitFor();
    assert.match(await broken.innerText(), new RegExp(`Cure:\\s*meitner fn logs? -n ${tenant} --name pay`));
  },

  /** The console has the kubeconfig of `tenant`. */
  async tenant(page) {
    await page.goto(url);
    await rowOf(page, tenant).waitFor();
    assert.doesNotMatch(page.url(), /token/);
    assert.equal(await page.locator("tbody tr").count(), 1);
    assert.equal(await page.getByRole("button", { name: /Enable|Disable/ }).count(), 0);
    await page.goto(`${origin}/#/tenants/default`);
    await page.getByRole("alert").getByText("default").waitFor();
    await page.goto(`${origin}/#/tenants/${tenant}`);
    await page.getByText("No functions yet").waitFor();
    await page.getByRole("alert").getByText("default").waitFor({ state: "detached" });
  },

  /** `url` ends in an unused code. */
  async code(page) {
    await page.goto(url);
    await rowOf(page, tenant).waitFor();
    assert.doesNotMatch(page.url(), /code/);
    await page.reload();
    await rowOf(page, tenant).waitFor();
    const [second, third] = [await page.context().newPage(), await page.context().newPage()];
    await second.goto(origin);
    await rowOf(second, tenant).waitFor();
    await third.goto(url);
    await rowOf(third, tenant).waitFor();

    const stranger = await browser.newPage();
    await stranger.goto(url);
    await stranger.getByRole("alert").getByText(/has been used|has expired/).waitFor();
    await button(second, "Sign out").click();
    await page.getByLabel("Token").waitFor();
  },

  /** There are the tenants `default` and t00 to t29. */
  async many(page) {
    await page.goto(url);
    await page.getByText("1–20 of 31").waitFor();
    await button(page, "Next").click();
    await page.getByText("21–31 of 31").waitFor();
    await page.keyboard.press("/");
    await page.keyboard.type("T1");
    await refreshed(page, "/tenants");
    await page.keyboard.type("7");
    assert.deepEqual(await page.locator("tbody td:first-child").allTextContents(), ["t17"]);
  },
};

function findChromium() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const onPath = folders.flatMap((folder) => [join(folder, "chromium"), join(folder, "chromium-browser")]);
  const found = process.env.CHROMIUM || onPath.find(existsSync);
  assert(found, "install chromium, or name a Chromium's program in the variable CHROMIUM");
  return found;
}

const offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const args = ["--disable-gpu", "--disable-quic", "--no-proxy-server", ...offline];
const browser = await chromium.launch({ executablePath: findChromium(), args });
const context = await browser.newContext();
const page = await context.newPage();
const faults = [];
context.setDefaultTimeout(100_000);
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
page.on("request", (request) => request.url().startsWith(`${origin}/`) || faults.push(`loads ${request.url()}`));
try {
  await scenarios[scenario](page);
  assert.deepEqual(faults, []);
} catch (error) {
  console.error(faults, await page.locator("body").innerText());
  throw error;
} finally {
  await browser.close();
}
