// What every view of a session has: its name, its tabs and the tree of its timelines.

import { get, sessionPath } from "./api.js";
import { showChart } from "./chart.js";
import { count, fill, h, labelChips, sessionLink } from "./dom.js";
import { showHistory } from "./history.js";
import { showTranscript } from "./transcript.js";

const VIEWS = new Map([
  ["transcript", ["Transcript", showTranscript]],
  ["history", ["History", showHistory]],
  ["usage", ["Usage", showChart]],
]);
const KINDS = new Map([
  ["fork", "Fork"],
  ["sub_agent", "Sub-agent"],
  ["superseded", "Superseded"],
]);

function titleOf(branch) {
  if (branch.timeline === "main") return "Main";
  return `${KINDS.get(branch.reason) ?? "Thread"} ${branch.name ?? branch.role ?? branch.timeline.slice(0, 8)}`;
}

function tree({ session, timelines, turns }, view, chosen) {
  const root = h("ul");
  const lists = new Map();
  const byTimeline = Map.groupBy(turns, (turn) => turn.timeline);
  for (const branch of timelines) {
    const attributes = { href: sessionLink(session, view, branch.timeline), "aria-current": branch.timeline === chosen && "page" };
    const length = h("span.muted", { title: "Turns" }, count(byTimeline.get(branch.timeline)?.length ?? 0));
    const children = h("ul");
    (lists.get(branch.parent) ?? root).append(h("li", null, h("a", attributes, h("span.clip", null, titleOf(branch)), length), children));
    lists.set(branch.timeline, children);
  }
  return root;
}

function conflict({ requested_id }) {
  if (!requested_id) return null;
  const why = ", which belonged to an owner with other labels. It is kept apart under this id, and nothing of it is lost. Give each conversation an id of its own.";
  return h("p.card", null, "This conversation asked for the id ", h("code", null, requested_id), why);
}

export async function showSession(main, session, wanted, params, signal) {
  const view = VIEWS.has(wanted) ? wanted : "transcript";
  const timeline = params.get("timeline") ?? "main";
  const [state, labels, timelines, content] = [h("span", { role: "status" }), h("span"), h("div"), h("section.content")];
  const page = {
    ...{ session, timeline, params, signal, state, content },
    async load() {
      page.transcript = await get(sessionPath(session, "transcript"), signal);
      fill(labels, labelChips(page.transcript.labels));
      fill(timelines, tree(page.transcript, view, timeline));
    },
    turns: () => page.transcript.turns.filter((turn) => turn.timeline === timeline),
  };
  await page.load();
  const tabs = [...VIEWS].map(([name, [title]]) =>
    h("a", { href: sessionLink(session, name, timeline), "aria-current": name === view && "page" }, title),
  );
  fill(
    main,
    h("div.heading", null, h("h1", null, page.transcript.session), labels),
    conflict(page.transcript),
    h("nav.tabs", { "aria-label": "Views" }, tabs, state),
    h("div.columns", null, h("nav.tree", { "aria-label": "Timelines" }, h("h2", null, "Timelines"), timelines), content),
  );
  await VIEWS.get(view)[1](page);
}
