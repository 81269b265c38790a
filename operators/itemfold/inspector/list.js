// The sessions, with search and filters.

import { get, pause } from "./api.js";
import { badge, count, fill, h, labelChips, link, moment, notice, sessionLink } from "./dom.js";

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
    h("label.wide", null, "Search", input("search", { type: "search", placeholder: "Id, label or first prompt" })),
    h("label", null, "Label", input("label", { placeholder: "tenant=acme", pattern: "[\\w.\\/\\-]+=.*" })),
    h("label", null, "Verdict", h("select", { name: "verdict" }, ["", ...VERDICTS].map(option))),
    h("button", null, "Filter"),
  );
  return form;
}

function row(summary, isLoading) {
  const verdict = isLoading && summary.reasons.includes("cache_behind") ? "loading" : summary.verdict;
  const name = h("a.name", { href: sessionLink(summary.session, "transcript") }, summary.session);
  const conflict = summary.requested_id && h("div.muted", null, `Kept apart: another owner had the id ${summary.requested_id}`);
  const number = (title, value) => h("td.number", { "data-title": title }, count(value));
  return h(
    "tr",
    null,
    h("td.grow", null, name, labelChips(summary.labels), conflict, h("div.muted.clip", null, summary.first_prompt)),
    h("td", null, badge(verdict)),
    h("td.muted", null, moment(summary.last_activity_ms)),
    [number("items", summary.items), number("tokens", summary.tokens), number("echoes", summary.echoes)],
  );
}

export async function showList(main, params, signal) {
  const query = new URLSearchParams([...params].filter(([key]) => ["search", "label", "verdict"].includes(key)));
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
  let [shown, next, loading] = [[], null, null];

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
    if (!kept.length) loading = pages[0].loading;
    // Rows that have not changed are left alone, so that they keep the focus.
    if (JSON.stringify(found) !== JSON.stringify(shown)) fill(body, found.map((summary) => row(summary, loading)));
    [shown, next] = [found, after];
    Object.assign(more, { hidden: !next, disabled: false });
    status.hidden = !loading;
    fill(status, loading && `Loading older sessions: file ${count(loading.file)} of ${count(loading.files)}. They join this list as they come.`);
    if (!(shown.length && table.isConnected)) fill(results, shown.length ? [table, more] : !loading && empty);
  }

  async function followLoading() {
    while (loading) {
      await pause(POLL_MS);
      if (!more.disabled) await read(null, [], shown.length > PAGE_ROWS ? shown.length : 1);
    }
  }

  await read(null, [], 1);
  fill(main, h("h1", null, "Sessions"), filters(params), status, results);
  followLoading();
}
