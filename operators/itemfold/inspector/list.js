// The sessions, with search and filters.

import { get, pause } from "./api.js";
import { badge, count, fill, h, labelChips, link, moment, notice, plural, sessionLink } from "./dom.js";

const VERDICTS = ["complete", "repaired", "incomplete"];
const PAGE_ROWS = 50;
const POLL_MS = 1000;

function filters(params) {
  const option = (value) => h("option", { value, selected: value === params.get("verdict") }, value || "any");
  function apply(event) {
    event.preventDefault();
    location.hash = link([], Object.fromEntries(new FormData(form)));
  }
  const input = (name, more) => h("input", { name, value: params.get(name), ...more });
  const form = h(
    "form.filters",
    { onsubmit: apply, role: "search" },
    h("label.wide", null, "Search", input("search", { type: "search", placeholder: "Words, an id or a label" })),
    h("label", null, "Label", input("label", { placeholder: "tenant=acme", pattern: "[\\w.\\/\\-]+=.*" })),
    h("label", null, "Verdict", h("select", { name: "verdict" }, ["", ...VERDICTS].map(option))),
    h("label", null, "Last active from", input("from", { type: "date" })),
    h("label", null, "To", input("to", { type: "date" })),
    h("button", null, "Filter"),
  );
  return form;
}

function hitLink(session, epoch, { timeline, turn_id, item_id, kind, snippet, match }) {
  const [before, ...after] = snippet.split(match);
  const href = sessionLink(session, "transcript", timeline, { turn: turn_id, item: item_id, epoch });
  return h("a.hit", { href }, h("span.muted", null, `${kind} `), before, after.map((text) => [h("mark", null, match), text]));
}

// The days are the reader's own, and both are included.
function queryOf(params) {
  const query = new URLSearchParams([...params].filter(([key]) => ["search", "label", "verdict"].includes(key)));
  const [since, last] = [Date.parse(`${params.get("from")}T00:00`), Date.parse(`${params.get("to")}T23:59:59.999`)];
  if (since) query.set("since", Math.max(since, 0));
  if (last) query.set("until", Math.max(last + 1, 0));
  return query;
}

function progress(loading, indexing) {
  if (loading) return `Loading older sessions: file ${count(loading.file)} of ${count(loading.files)}. They join this list as they come.`;
  return indexing && `${plural(indexing, "session")} still to be indexed. Any that match will join this list.`;
}

function row(summary, isLoading) {
  const verdict = isLoading && summary.reasons.includes("cache_behind") ? "loading" : summary.verdict;
  const epoch = summary.closed && Object.keys(summary.epochs)[0];
  const name = h("a.name", { href: sessionLink(summary.session, "transcript", "main", { epoch }) }, summary.session);
  const conflict = summary.requested_id && h("div.muted", null, `Kept apart: another owner had the id ${summary.requested_id}`);
  const hits = (summary.hits ?? []).map((hit) => hitLink(summary.session, epoch, hit));
  const number = (title, value) => h("td.number", { "data-title": title }, count(value));
  return h(
    "tr",
    null,
    h("td.grow", null, name, labelChips(summary.labels), conflict, h("div.muted.clip", null, summary.first_prompt), hits),
    h("td", null, badge(verdict)),
    h("td.muted", null, moment(summary.last_activity_ms)),
    [number("items", summary.items), number("tokens", summary.tokens), number("echoes", summary.echoes)],
  );
}

export async function showList(main, params, signal) {
  const query = queryOf(params);
  const isFiltered = query.size > 0;
  const [body, results, status] = [h("tbody"), h("div"), h("p.muted", { role: "status" })];
  const more = h("button.more", { onclick: () => read(next, shown, shown.length + 1) }, "Show more");
  const headings = [
    ["Session", "Verdict", "Last activity"].map((title) => h("th", null, title)),
    ["Items", "Tokens", "Echoes dropped"].map((title) => h("th.number", null, title)),
  ];
  const empty = isFiltered
    ? notice("No session matches", h("a", { href: "#/" }, "Clear the filters"))
    : notice("No sessions yet", h("p", null, "One appears here once its first records have been folded."));
  const table = h("table.sessions", null, h("thead", null, h("tr", null, headings)), body);
  let [shown, next, loading, indexing] = [[], null, null, 0];

  // Adds pages to the sessions that are kept, until there are enough.
  async function read(after, kept, enough) {
    more.disabled = true;
    const found = [...kept];
    const pages = [];
    do {
      pages.push(await get(`v1/sessions?${query}&after=${encodeURIComponent(after ?? "")}`, signal));
      found.push(...pages.at(-1).sessions);
      after = pages.at(-1).next;
    } while (after && found.length < enough);
    if (!kept.length) ({ loading, indexing } = pages[0]);
    // Rows that have not changed are left alone, so that they keep the focus.
    if (JSON.stringify(found) !== JSON.stringify(shown)) fill(body, found.map((summary) => row(summary, loading)));
    [shown, next] = [found, after];
    Object.assign(more, { hidden: !next, disabled: false });
    status.hidden = !(loading || indexing);
    fill(status, progress(loading, indexing));
    if (!(shown.length && table.isConnected)) fill(results, shown.length ? [table, more] : status.hidden && empty);
  }

  async function followLoading() {
    while (loading || indexing) {
      await pause(POLL_MS);
      if (!more.disabled) await read(null, [], shown.length > PAGE_ROWS ? shown.length : 1);
    }
  }

  await read(null, [], 1);
  fill(main, h("h1", null, "Sessions"), filters(params), status, results);
  followLoading();
}
