// What every view of a session has: its name, its tabs, its timelines, and a copy that the server keeps up to date.

import { pause, repeat, sessionPath } from "./api.js";
import { badge, cost, count, facts, fill, h, labelChips, notice, plural, refill, sessionLink } from "./dom.js";
import { showHistory } from "./history.js";
import { load, server } from "./status.js";
import { showTranscript } from "./transcript.js";
import { showUsage } from "./usage.js";

const [BUSY_MS, IDLE_MS, BUSY_FOR_MS] = [200, 1000, 5000];
const VIEWS = new Map([["transcript", ["Transcript", showTranscript]], ["history", ["History", showHistory]], ["usage", ["Usage", showUsage]]]);
const KINDS = new Map([["fork", "Fork"], ["sub_agent", "Sub-agent"], ["superseded", "Superseded"]]);

export class Erased extends Error {}

// The open session, which outlasts a change of view.
let copy = null;
export const forgetSession = () => (copy = null);

// Returns whether anything has changed.
async function catchUp(session, timeline, signal, onTrouble) {
  const own = copy;
  if (own.timeline !== timeline) Object.assign(own, { timeline, cursor: null, turns: [] });
  let changes;
  try {
    changes = await load(sessionPath(session, "changes", { timeline, epoch: own.epoch, after: own.cursor }), signal, onTrouble);
  } catch (error) {
    throw own.head && [404, 410].includes(error.status) ? new Erased() : error;
  }
  own.cursor = changes.cursor;
  if (!changes.turns) return false;
  const { turns, kept_turns = 0, kept_entries = 0 } = changes;
  if (kept_entries) turns[0].entries = [...own.turns[kept_turns].entries.slice(0, kept_entries), ...turns[0].entries];
  Object.assign(own, { head: changes.head ?? own.head, turns: [...own.turns.slice(0, kept_turns), ...turns] });
  // Once it has been erased, another owner's conversation under the same id must not take its place.
  if (server.source !== "files") own.epoch ??= changes.epoch;
  return true;
}

async function waitFor(main, session, timeline, signal) {
  const say = (title, why) => copy.head || refill(main, notice(title, h("p", null, why), h("a", { href: "#/" }, "All sessions")));
  const onTrouble = (error) => error.code === "cache_behind" && say("Not here yet", `The cache is behind: ${error.message}. This page keeps trying.`);
  for (;;) {
    try {
      return await catchUp(session, timeline, signal, onTrouble);
    } catch (error) {
      if (![404, 410].includes(error.status)) throw error;
      const lost = error.status === 410 ? " The cache has also missed some events." : "";
      say("No such session yet", `It opens here as soon as it starts. If it has run already, it was erased, or your token does not reach it.${lost}`);
    }
    await pause(IDLE_MS, signal);
  }
}

function nameOf(timeline) {
  const branch = copy.head.timelines.find((each) => each.timeline === timeline);
  return timeline === "main" ? "Main" : `${KINDS.get(branch?.reason) ?? "Thread"} ${branch?.name ?? branch?.role ?? timeline.slice(0, 8)}`;
}

function tree({ session, head, timeline: chosen }, view) {
  const [root, lists] = [h("ul"), new Map()];
  for (const { timeline, parent, turns, verdict } of head.timelines) {
    const attributes = { href: sessionLink(session, view, timeline), "aria-current": timeline === chosen && "page" };
    const [length, children] = [h("span.muted", { title: "Turns" }, count(turns)), h("ul")];
    (lists.get(parent) ?? root).append(h("li", null, h("a", attributes, h("span.clip", null, nameOf(timeline)), verdict === "incomplete" && h("span.bad", { title: verdict }, "●"), length), children));
    lists.set(timeline, children);
  }
  return head.timelines.length > 1 && [h("h2", null, "Timelines"), root];
}

function heading({ session, title, folder, labels, closed, spending, requested_id }) {
  const used = spending ? facts(plural(spending.usage.total_tokens, "token"), cost(spending)) : "Usage not recorded";
  const why = ", which belonged to an owner with other labels. It is kept apart under this id, and nothing of it is lost. Give each conversation an id of its own.";
  return [
    h("div.heading", null, h("h1.clip", { title }, title || session), closed && badge("closed"), h("a.used", { href: sessionLink(session, "usage", "main") }, used)),
    h("p.muted.about", null, h("code", null, session), folder && h("code", { title: "Project folder" }, folder), h("span", null, labelChips(labels))),
    requested_id && h("p.card", null, "This conversation asked for the id ", h("code", null, requested_id), why),
  ];
}

export async function showSession(main, session, wanted, params, signal) {
  const [view, timeline] = [VIEWS.has(wanted) ? wanted : "transcript", params.get("timeline") ?? "main"];
  const key = JSON.stringify([session, params.get("epoch")]);
  if (copy?.key !== key) {
    copy = { key, epoch: params.get("epoch") };
    fill(main, h("p.muted", { role: "status" }, "Loading…"));
  }
  await waitFor(main, session, timeline, signal);

  const [top, timelines, outline, content] = [h("div"), h("nav.tree", { "aria-label": "Timelines" }), h("nav.tree.outline", { "aria-label": "Turns" }), h("section.content")];
  const page = { session, params, signal, content, outline, nameOf };
  function drawFrame() {
    Object.assign(page, copy);
    document.title = `${page.head.title || session} · itemfold`;
    refill(top, heading(page.head));
    refill(timelines, view !== "usage" && tree(page, view));
  }
  const tabs = [...VIEWS].map(([name, [title]]) => h("a", { href: sessionLink(session, name, timeline), "aria-current": name === view && "page" }, title));
  drawFrame();
  fill(main, top, h("nav.tabs", { "aria-label": "Views" }, tabs), h(`div.columns.${view}`, null, h("aside", null, timelines, outline), content));

  const update = VIEWS.get(view)[1](page);
  let changedAt = -Infinity;
  await repeat(async () => {
    if (await catchUp(session, timeline, signal)) {
      changedAt = performance.now();
      drawFrame();
      update();
    }
    const isBusy = performance.now() - changedAt < BUSY_FOR_MS || page.turns.at(-1)?.status === "inProgress";
    return isBusy && view === "transcript" ? BUSY_MS : IDLE_MS;
  }, signal);
}
