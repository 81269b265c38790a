// A window on a timeline's rows. Only the rows near the reader are in the page, and only those that change are rebuilt.

import { arrange, count, h, succeed } from "./dom.js";
import { isAtEnd } from "./text.js";

const STEP = 200;
const page = document.documentElement;
const topEdge = () => parseFloat(getComputedStyle(page).scrollPaddingTop) || 0;
const withoutOutput = (row) => JSON.stringify({ ...row, item: { ...row.item, aggregatedOutput: null } });

// Each row is {key, value, render}. It is rebuilt when its value differs.
export class Rows {
  rows = [];
  from = 0;
  to = Infinity;
  built = new Map();
  list = h("div.entries");
  earlier = h("button.more", { onclick: () => this.showEarlier() });
  later = h("button.more", { onclick: () => this.showLater() });

  indexOf = (key) => this.rows.findIndex((row) => row.key === key);
  nodeAt = (index) => this.built.get(this.rows[index]?.key)?.node;

  get isAtEnd() {
    return this.to >= this.rows.length && innerHeight + scrollY >= page.scrollHeight - 60;
  }

  // The first row in view, and how far it is from the top.
  get place() {
    const edge = topEdge();
    for (const [key, { node }] of this.built) {
      const { top, bottom } = node.getBoundingClientRect();
      if (bottom > edge) return { key, top };
    }
    return null;
  }

  keep(place) {
    const node = this.built.get(place?.key)?.node;
    const moved = node ? node.getBoundingClientRect().top - place.top : 0;
    if (Math.abs(moved) >= 1) scrollBy(0, moved);
  }

  // Takes new rows, and draws what is around them. A reader at the end follows them, and any other stays in place.
  update(rows, drawAround) {
    const [follows, place, height] = [this.isAtEnd, this.place, page.scrollHeight];
    const first = this.rows[this.from]?.key;
    this.rows = rows;
    const from = this.from && this.indexOf(first) >= 0 ? this.indexOf(first) : Math.min(this.from, Math.max(rows.length - STEP, 0));
    [this.from, this.to] = [from, this.to + from - this.from];
    if (follows && rows.length - this.from > 3 * STEP) this.from = rows.length - 2 * STEP;
    if (!follows && this.to === Infinity && rows.length > this.from + this.built.size + STEP) this.to = this.from + this.built.size + STEP;
    this.draw();
    drawAround();
    if (follows && page.scrollHeight !== height) scrollTo(0, page.scrollHeight);
    else this.keep(place);
  }

  showAround(index) {
    this.from = Math.max(Math.min(index - STEP / 2, this.rows.length - STEP), 0);
    this.to = index + STEP >= this.rows.length ? Infinity : index + STEP;
    this.draw();
    return this.nodeAt(index);
  }

  showEarlier() {
    const [place, first] = [this.place, this.from];
    this.from = Math.max(this.from - STEP, 0);
    this.draw();
    this.keep(place);
    this.nodeAt(first - 1).focus({ preventScroll: true });
  }

  showLater() {
    const last = this.to;
    this.to = last + STEP >= this.rows.length ? Infinity : last + STEP;
    this.draw();
    this.nodeAt(last).focus({ preventScroll: true });
  }

  draw() {
    const [before, started] = [this.built, []];
    this.built = new Map();
    for (const row of this.rows.slice(this.from, this.to)) {
      const old = before.get(row.key);
      const node = old ? this.renew(old, row) : row.render();
      if (!old && node.dataset.status === "running") started.push(node);
      this.built.set(row.key, { node, value: row.value });
    }
    arrange(this.list, [...this.built.values()].map(({ node }) => node));
    for (const node of started) node.querySelector(".output")?.scrollTo(0, 1e9);
    this.earlier.textContent = `Show earlier (${count(this.from)} more)`;
    this.earlier.hidden = this.from === 0;
    this.later.hidden = this.to >= this.rows.length;
    this.later.textContent = this.later.hidden ? "" : `Show later (${count(this.rows.length - this.to)} more)`;
  }

  renew({ node, value }, row) {
    if (value === row.value || JSON.stringify(value) === JSON.stringify(row.value)) return node;
    const output = node.querySelector(".output");
    if (output && withoutOutput(value) === withoutOutput(row.value)) {
      output.show(String(row.value.item.aggregatedOutput ?? ""));
      return node;
    }
    const [renewed, scrolled] = [row.render(), !output || isAtEnd(output) ? 1e9 : output.scrollTop];
    succeed(node, renewed);
    renewed.querySelector(".output")?.scrollTo(0, scrolled);
    return renewed;
  }
}
