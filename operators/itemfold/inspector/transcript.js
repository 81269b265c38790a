// A timeline's turns, kept up to date. Only the latest rows are in the page, and only those that change are rebuilt.

import { follow, pause } from "./api.js";
import { asList, asText, badge, count, duration, fill, h, moment, notice, plural, sessionLink } from "./dom.js";
import { renderEntry } from "./entries.js";
import { apply } from "./live.js";

const STEP = 400;
const SETTLE_MS = 700;

function renderTurn(turn, number) {
  const facts = [
    moment(turn.started_ms),
    turn.started_ms && turn.ended_ms > turn.started_ms && duration(turn.ended_ms - turn.started_ms),
    turn.model,
    turn.usage && plural(turn.usage.total_tokens, "token"),
    turn.echoes && `${plural(turn.echoes, "echo", "echoes")} dropped`,
  ];
  const step = (each) => h("li", null, asText(each?.step), " ", badge(each?.status));
  return h(
    "div.turn",
    null,
    h("h2", { title: turn.turn_id }, turn.turn_id ? `Turn ${count(number)}` : "Outside a turn"),
    badge(turn.status, turn.status === "inProgress" ? "running" : turn.status),
    h("span.muted", null, facts.filter(Boolean).join(" · ")),
    turn.error && h("p.error", null, turn.error.message ?? turn.error.code),
    turn.plan && h("ol.plan", null, asList(turn.plan).map(step)),
  );
}

function origin({ session, timeline, transcript }) {
  const branch = transcript.timelines.find((each) => each.timeline === timeline);
  if (!branch?.parent) return null;
  const parent = h("a", { href: sessionLink(session, "transcript", branch.parent) }, "its parent");
  const number = transcript.turns.filter((turn) => turn.timeline === branch.parent).findIndex((turn) => turn.turn_id && turn.turn_id === branch.after_turn);
  const how = { fork: "Forked from ", superseded: "Set apart from " }[branch.reason] ?? "Started by ";
  return h("p.muted", null, how, parent, number >= 0 && `, after turn ${number + 1}`, ". ", branch.explanation ?? "These are its own turns.");
}

class Rows {
  nodes = new WeakMap();
  opened = new Map();
  most = STEP;
  list = h("div.entries");
  earlier = h("button.more", { onclick: () => this.showEarlier() });
  empty = notice("Nothing has been said here yet");

  constructor(page) {
    this.page = page;
  }

  showEarlier() {
    this.most += STEP;
    this.draw();
  }

  // Brings the item of a search's hit into view, or else its turn. Returns whether either is here.
  reveal(id, turnId) {
    const rows = this.page.turns().flatMap((turn) => [turn, ...turn.entries]);
    const index = rows.findLastIndex((row) => (id && row.item?.id === id) || (turnId && row.turn_id === turnId));
    if (index < 0) return false;
    this.most = Math.max(STEP, rows.length - index + 1);
    this.opened.set(id, true);
    this.draw();
    const node = this.nodes.get(rows[index]);
    node.classList.add("found");
    node.scrollIntoView({ block: "center" });
    return true;
  }

  changed(row) {
    this.nodes.delete(row);
    this.frame ??= requestAnimationFrame(() => this.draw({ follow: true }));
  }

  draw({ follow = false } = {}) {
    this.frame = null;
    const wasAtEnd = innerHeight + scrollY >= document.body.scrollHeight - 80;
    const rows = this.page.turns().flatMap((turn, index) => [
      [turn, () => renderTurn(turn, index + 1)],
      ...turn.entries.map((entry) => [entry, () => renderEntry(entry, this.page, this.opened)]),
    ]);
    const nodes = rows.slice(-this.most).map(([row, render]) => this.nodes.get(row) ?? this.nodes.set(row, render()).get(row));
    const wanted = new Set(nodes);
    for (const node of [...this.list.children]) if (!wanted.has(node)) node.remove();
    let next = this.list.firstChild;
    for (const node of nodes) node === next ? (next = next.nextSibling) : this.list.insertBefore(node, next);
    this.earlier.textContent = `Show earlier (${count(rows.length - nodes.length)} more)`;
    this.earlier.hidden = rows.length === nodes.length;
    this.empty.hidden = rows.length > 0;
    if (follow && wasAtEnd) scrollTo(0, document.body.scrollHeight);
  }

  // What is finished stays in the page as it is, with any selection in it.
  async reload() {
    const entries = () => this.page.turns().flatMap((turn) => turn.entries);
    const finished = new Map(entries().filter((entry) => entry.done && !entry.requests.length).map((entry) => [entry.item.id, entry]));
    await this.page.load();
    for (const entry of entries()) {
      const before = finished.get(entry.item.id);
      if (this.nodes.has(before) && JSON.stringify(before) === JSON.stringify(entry)) this.nodes.set(entry, this.nodes.get(before));
    }
    this.draw({ follow: true });
  }
}

// Usage, reverts and branches are not on the feed, so the transcript is read again when a turn starts or ends.
async function followUntilStale(page, rows) {
  const stale = new AbortController();
  function onEvent(event) {
    const row = apply(page.transcript, event);
    if (row) rows.changed(row);
    if (event.method === "turn/started" || event.method === "turn/completed") pause(SETTLE_MS).then(() => stale.abort());
  }
  const onState = (word) => fill(page.state, badge(word));
  try {
    return await follow(page.session, page.transcript.cursor, AbortSignal.any([page.signal, stale.signal]), { onEvent, onState });
  } catch (error) {
    if (!stale.signal.aborted) throw error;
    return "stale";
  }
}

export async function showTranscript(page) {
  const rows = new Rows(page);
  fill(page.content, origin(page), rows.earlier, rows.list, rows.empty);
  if (!rows.reveal(page.params.get("item"), page.params.get("turn"))) {
    rows.draw();
    if (!rows.earlier.hidden) scrollTo(0, document.body.scrollHeight);
  }
  while (page.transcript.cursor) {
    const end = await followUntilStale(page, rows);
    if (end === "closed") return fill(page.state, badge("closed"));
    if (end !== "stale") await pause(SETTLE_MS);
    try {
      await rows.reload();
    } catch (error) {
      if (error.code === "unknown_session") return fill(page.state, badge("closed"));
      throw error;
    }
  }
}
