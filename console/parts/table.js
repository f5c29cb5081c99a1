// A table that shows one page of its rows at a time.

import { h, update } from "../dom.js";
import { count } from "../format.js";
import { empty, muted } from "./basics.js";

/** @import {Child} from "../dom.js" */

const PAGE_SIZE = 20;

/** @template Row @typedef {{title: string, cell: (row: Row) => Child, isNumber?: boolean, isUnseen?: boolean}} Column */

/** @template {{name: string}} Row */
export class Table {
  element = h("div", {}, empty("Loading…"));
  page = 0;

  /** @param {Column<Row>[]} columns */
  constructor(columns) {
    this.columns = columns;
  }

  /** @param {Row[]} rows @param {Element} whenEmpty */
  show(rows, whenEmpty) {
    if (rows.length === 0) return update(this.element, whenEmpty);
    const lastPage = Math.ceil(rows.length / PAGE_SIZE) - 1;
    this.page = Math.max(0, Math.min(this.page, lastPage));
    const first = this.page * PAGE_SIZE;
    const shown = [...rows].sort((a, b) => (a.name < b.name ? -1 : 1)).slice(first, first + PAGE_SIZE);

    /** Not `disabled`, which would drop the focus. @param {string} label @param {number} page */
    const turn = (label, page) => {
      const onclick = () => {
        this.page = page;
        this.show(rows, whenEmpty);
      };
      return h("button", { type: "button", "aria-disabled": page < 0 || page > lastPage, onclick }, label);
    };
    const range = muted(`${count(first + 1)}–${count(first + shown.length)} of ${count(rows.length)}`);
    const pager = [h("span", { class: "grow" }, range), turn("Previous", this.page - 1), turn("Next", this.page + 1)];
    const body = h("tbody", {}, shown.map((row) => this.#row(row)));
    update(
      this.element,
      h("div", { class: "scrolls" }, h("table", {}, this.#head(), body)),
      lastPage > 0 && h("nav", { class: "pager row small", "aria-label": "Pages" }, pager),
    );
  }

  #head() {
    const cells = this.columns.map(({ title, isNumber, isUnseen }) =>
      h("th", { scope: "col", class: isNumber && "number" }, h("span", { class: isUnseen && "unseen" }, title)),
    );
    return h("thead", {}, h("tr", {}, cells));
  }

  /** @param {Row} row */
  #row(row) {
    const cells = this.columns.map(({ cell, isNumber }) => h("td", { class: isNumber && "number" }, cell(row)));
    return h("tr", { "data-key": row.name }, cells);
  }
}
