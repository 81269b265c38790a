// A timeline's turns, with the ways to move among them.

import { sessionPath } from "./api.js";
import { badge, count, dollars, duration, facts, fill, h, moment, notice, plural, refill, sessionLink, toneOf } from "./dom.js";
import { plan, renderEntry } from "./entries.js";
import { has, markIn, patternOf } from "./finding.js";
import { keepPlace, savedPlace } from "./place.js";
import { gapNote } from "./reasons.js";
import { Rows } from "./rows.js";
import { load } from "./status.js";

const MOST_LINKS = 12;
const titleOf = (turn) => (turn.number ? `Turn ${count(turn.number)}` : "Outside a turn");
const addressOf = (page, more) => sessionLink(page.session, "transcript", page.timeline, more);

function renderTurn(turn, page) {
  const about = facts(
    moment(turn.started_ms),
    turn.started_ms && turn.ended_ms > turn.started_ms && duration(turn.ended_ms - turn.started_ms),
    turn.model,
    turn.usage && plural(turn.usage.total_tokens, "token"),
    turn.dollars != null && dollars(turn.dollars),
  );
  return h(
    "div.turn",
    { tabindex: -1 },
    h("h2", null, h("a", { href: addressOf(page, { turn: turn.id }), title: "The address of this turn" }, titleOf(turn))),
    badge(turn.status),
    turn.gaps.length > 0 && badge("incomplete", "has a gap"),
    h("span.muted", null, about),
    turn.error && h("p.error", null, turn.error.message ?? turn.error.code),
    turn.plan && plan(turn.plan),
  );
}

function rowsOf(page, opened) {
  return page.turns.flatMap(({ entries, ...turn }) => {
    const ids = new Set(turn.gaps.length ? entries.map((entry) => entry.id) : []);
    const gaps = Map.groupBy(turn.gaps, (gap) => (ids.has(gap.after) ? gap.after : null));
    const gapRows = (after) => (gaps.get(after) ?? []).map((gap) => ({ key: `gap ${turn.id} ${turn.gaps.indexOf(gap)}`, value: gap, render: () => gapNote(gap) }));
    return [
      { key: `turn ${turn.id}`, value: turn, render: () => renderTurn(turn, page) },
      ...gapRows(null),
      ...entries.flatMap((entry) => [{ key: `item ${entry.id}`, value: entry, render: () => renderEntry(entry, page, opened) }, ...gapRows(entry.id)]),
    ];
  });
}

function origin({ session, timeline, head, nameOf }) {
  const branch = head.timelines.find((each) => each.timeline === timeline);
  if (!branch?.parent) return null;
  const parent = h("a", { href: sessionLink(session, "transcript", branch.parent, { turn: branch.after_turn }) }, nameOf(branch.parent));
  const how = { fork: "Forked from ", superseded: "Set apart from " }[branch.reason] ?? "Started by ";
  return h("p.muted", null, how, parent, ". ", branch.explanation ?? "These are its own turns.");
}

const looseGaps = (page) => page.head.gaps.filter((gap) => gap.timeline === page.timeline);

// Says above the turns what is wrong among them, and leads to each place.
export function warnings(page) {
  const lead = (links) => [links.slice(0, MOST_LINKS).map((each) => [" ", each]), links.length > MOST_LINKS && ` and ${count(links.length - MOST_LINKS)} more`];
  const gaps = page.turns.filter((turn) => turn.gaps.length).map((turn) => h("a", { href: addressOf(page, { turn: turn.id, gap: 1 }) }, titleOf(turn)));
  const repairs = page.turns.flatMap((turn) =>
    turn.entries.filter((entry) => entry.repairs.length).map(({ id, item }) => {
      const name = String(item.command ?? item.tool ?? item.type).slice(0, 40);
      return h("a", { href: addressOf(page, { item: id }) }, h("code", null, name), ` (${titleOf(turn)})`);
    }),
  );
  return [
    gaps.length > 0 && h("p.warning.bad", null, h("b", null, "Items may be missing."), " See the gap in:", lead(gaps)),
    repairs.length > 0 && h("p.warning.warn", null, h("b", null, "Its history was repaired."), " The repair changed:", lead(repairs)),
  ];
}

function outline(page, lines) {
  const line = (turn) => {
    const state = turn.gaps.length ? "incomplete" : turn.status;
    const dot = state !== "completed" && h(`span.${toneOf(state)}`, { title: state }, "●");
    return h("a", { href: addressOf(page, { turn: turn.id }) }, h("span.muted", null, count(turn.number)), h("span.clip", null, turn.title), dot);
  };
  const turns = page.turns.filter((turn) => turn.number);
  return turns.length > 0 && [h("h2", null, "Turns"), turns.map((turn) => lines.get(turn) ?? lines.set(turn, line(turn)).get(turn))];
}

class Transcript {
  rows = new Rows();
  above = h("div");
  elsewhere = h("p.muted.elsewhere");
  tally = h("span.muted.tally", { role: "status" });
  empty = notice("Nothing has been said here yet");
  lines = new WeakMap();
  current = null;

  constructor(page) {
    this.page = page;
    this.opened = new Map(savedPlace()?.opened);
    this.words = h("input", { type: "search", "aria-label": "Find in this session", placeholder: "Find in this session", value: page.params.get("find") });
    this.words.addEventListener("keydown", (event) => event.key === "Enter" && this.find(event.shiftKey ? -1 : 1));
    this.words.addEventListener("input", () => fill(this.tally));
    const number = h("input.goto", { type: "number", min: 1, "aria-label": "Go to turn", placeholder: "Turn" });
    number.addEventListener("keydown", (event) => event.key === "Enter" && this.goToTurn(number.valueAsNumber));
    const button = (text, label, onclick) => h("button.quiet", { "aria-label": label, title: label, onclick }, text);
    const steps = [button("↑", "Previous match", () => this.find(-1)), button("↓", "Next match", () => this.find(1))];
    const ends = [button("Start", null, () => this.goToStart()), button("End", null, () => this.goToEnd())];
    const tools = h("div.tools", { role: "search" }, this.words, steps, this.tally, number, ends, this.elsewhere);
    fill(page.content, tools, this.above, this.rows.earlier, this.rows.list, this.rows.later, this.empty);
  }

  drawAround() {
    refill(this.above, origin(this.page), warnings(this.page), looseGaps(this.page).map(gapNote));
    refill(this.page.outline, outline(this.page, this.lines));
    this.empty.hidden = this.page.turns.length > 0;
  }

  open() {
    const { page, rows } = this;
    rows.rows = rowsOf(page, this.opened);
    this.drawAround();
    const [saved, turn] = [savedPlace(), page.params.get("turn")];
    const block = page.turns.find((each) => each.id === turn) ?? page.turns.find((each) => turn && each.turn_id === turn);
    const named = [`item ${page.params.get("item")}`, page.params.has("gap") && `gap ${block?.id} 0`, `turn ${block?.id}`].map(rows.indexOf).find((index) => index >= 0);
    if (saved?.follows) this.goToEnd();
    else if (rows.indexOf(saved?.place?.key) >= 0) {
      rows.showAround(rows.indexOf(saved.place.key));
      rows.keep(saved.place);
    } else if (named !== undefined) this.goToNamed(named);
    else if (this.words.value.trim() && this.matches().length) this.find(1);
    else if (page.turns.at(-1)?.status === "inProgress") this.goToEnd();
    else this.goToStart();
    const follows = () => rows.isAtEnd && page.turns.at(-1)?.status === "inProgress";
    keepPlace(() => ({ place: rows.place, follows: follows(), opened: [...this.opened] }), page.signal);
  }

  update() {
    this.rows.update(rowsOf(this.page, this.opened), () => this.drawAround());
  }

  goToStart() {
    this.rows.showAround(0);
    scrollTo(0, 0);
  }

  goToEnd() {
    this.rows.showAround(this.rows.rows.length);
    scrollTo(0, document.documentElement.scrollHeight);
  }

  goToTurn(number) {
    const turn = this.page.turns.findLast((each) => each.number && each.number <= number);
    if (turn) location.hash = addressOf(this.page, { turn: turn.id });
    if (turn) this.reveal(this.rows.indexOf(`turn ${turn.id}`));
  }

  // A hit in a call that the transcript shows as something else is found by its words, from its turn on.
  goToNamed(index) {
    const matches = this.words.value.trim() ? this.matches() : [];
    const isItem = this.rows.rows[index].key.startsWith("item");
    const match = isItem ? matches.find((each) => each === index) : matches.find((each) => each >= index);
    (match === undefined ? this.reveal(index) : this.showMatch(match, matches)).focus({ preventScroll: true });
  }

  matches() {
    const pattern = patternOf(this.words.value);
    return this.rows.rows.flatMap(({ value }, index) => (value.item && has(value, pattern) ? [index] : []));
  }

  find(step) {
    const words = this.words.value.trim();
    if (!words) return;
    const isNew = words !== this.searched;
    const [matches, at] = [this.matches(), isNew ? -1 : this.rows.indexOf(this.current)];
    const next = step > 0 ? (matches.find((index) => index > at) ?? matches[0]) : (matches.findLast((index) => index < at) ?? matches.at(-1));
    if (next === undefined) fill(this.tally, "No match");
    else this.showMatch(next, matches);
    this.words.focus({ preventScroll: true });
    if (isNew) this.findElsewhere((this.searched = words));
  }

  showMatch(index, matches) {
    this.searched = this.words.value.trim();
    fill(this.tally, `${count(matches.indexOf(index) + 1)} of ${count(matches.length)}`);
    return this.reveal(index, patternOf(this.searched));
  }

  async findElsewhere(words) {
    const { session, head, epoch, timeline, signal, nameOf } = this.page;
    if (head.timelines.length < 2) return;
    const [{ turns }, pattern] = [await load(sessionPath(session, "transcript", { epoch }), signal), patternOf(words)];
    const others = turns.filter((turn) => turn.timeline !== timeline).flatMap((turn) => turn.entries.filter((entry) => has(entry, pattern)).map(() => turn.timeline));
    const links = [...Map.groupBy(others, (name) => name)].map(([name, found]) => h("a", { href: sessionLink(session, "transcript", name, { find: words }) }, `${count(found.length)} in ${nameOf(name)}`));
    if (words === this.searched) fill(this.elsewhere, links);
  }

  reveal(index, pattern) {
    const { key, value } = this.rows.rows[index];
    for (const stale of [this.current, key]) this.rows.built.delete(stale);
    if (value.item) this.opened.set(value.id, true);
    this.current = key;
    const node = this.rows.showAround(index);
    const mark = pattern && markIn(node.lastChild, pattern);
    node.classList.add("found");
    mark ? mark.scrollIntoView({ block: "center" }) : node.scrollIntoView();
    return node;
  }
}

export function showTranscript(page) {
  const transcript = new Transcript(page);
  transcript.open();
  return () => transcript.update();
}
