// Asks for the token when the address brought none.

import { keepToken } from "../api.js";
import { h } from "../dom.js";
import { command, notice } from "../parts/basics.js";

/** @param {string} problem Why the last token or code was refused, if it was. @param {() => void} proceed */
export function signInPage(problem, proceed) {
  const token = h("input", { type: "password", required: true, "data-focus": true, autocomplete: "off" });
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(token.value.trim().replace(/^.*#token=/, ""));
    proceed();
  };
  return h("form", { class: "card narrow", onsubmit },
    h("div", { class: "form padded" },
      h("h1", {}, "Sign in"),
      h("p", { class: "muted" }, "Paste the address that ", command("meitner console"), " printed, or the token at its end."),
      problem && h("div", { role: "alert" }, notice("bad", problem)),
      h("label", {}, "Token", token),
      h("button", { class: "primary" }, "Sign in"),
    ),
  );
}
