// The sessions, with search and filters.

import { pause, repeat } from "./api.js";
import { arrange, badge, cost, count, fill, h, labelChips, link, moment, notice, plural, refill, sessionLink, succeed } from "./dom.js";
import { keepPlace, savedPlace } from "./place.js";
import { load, server } from "./status.js";

const VERDICTS = ["complete", "repaired", "incomplete"];
const [PAGE_ROWS, MOST_ROWS] = [50, 500];
const [POLL_MS, SEARCH_MS] = [1500, 5000];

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
  const href = sessionLink(session, "transcript", timeline, { turn: turn_id, item: item_id, find: match, epoch });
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

// While the cache is behind, that alone says nothing of a session.
function verdictOf({ verdict, reasons }, isLoading) {
  if (!reasons.includes("cache_behind")) return badge(verdict);
  return badge(isLoading ? "loading" : "not known now");
}

function row(summary, isLoading) {
  const { session, title, first_prompt, folder, requested_id, has_usage } = summary;
  const epoch = summary.closed && Object.keys(summary.epochs)[0];
  const name = h("a.name.clip", { href: sessionLink(session, "transcript", "main", { epoch }) }, title || first_prompt || session);
  const about = h("div.muted.about", null, h("code", null, session), folder && h("code", null, folder), h("span", null, labelChips(summary.labels)));
  const conflict = requested_id && h("div.muted", null, `Kept apart: another owner had the id ${requested_id}`);
  const number = (unit, text) => h("td.number", { "data-unit": unit }, text);
  return h(
    "tr",
    null,
    h("td.grow", null, name, about, conflict, (summary.hits ?? []).map((hit) => hitLink(session, epoch, hit))),
    h("td", null, verdictOf(summary, isLoading), " ", summary.closed && badge("closed")),
    h("td.muted", null, moment(summary.last_activity_ms)),
    number("items", count(summary.items)),
    has_usage ? [number("tokens", count(summary.tokens)), number(null, cost(summary))] : h("td.number.muted", { colspan: 2 }, "not recorded"),
  );
}

function unreadable() {
  const faults = server.unreadable;
  if (!faults.length) return null;
  const named = h("ul", null, faults.map((fault) => h("li", null, h("code", null, fault))));
  return h("div.warning.bad.unreadable", { tabindex: 0 }, h("b", null, "These files could not be read:"), named);
}

export async function showList(main, params, signal) {
  const query = queryOf(params);
  const [body, results, faults, status] = [h("tbody"), h("div", null, h("p.muted", null, "Loading…")), h("div"), h("p.muted", { role: "status", hidden: true })];
  const more = h("button.more", { onclick: showMore }, "Show more");
  const headings = [
    ["Session", "Verdict", "Last activity"].map((title) => h("th", null, title)),
    ["Items", "Tokens", "Cost"].map((title) => h("th.number", null, title)),
  ];
  const empty = query.size
    ? notice("No session matches", h("a", { href: "#/" }, "Clear the filters"))
    : notice("No sessions yet", h("p", null, "One appears here once its first records have been folded."));
  const table = h("table.sessions", null, h("thead", null, h("tr", null, headings)), body);
  let [wanted, nodes] = [savedPlace()?.wanted ?? PAGE_ROWS, new Map()];

  // Reads all that is shown again, so that new sessions come and erased ones go. A page can be short.
  async function read(least = Math.max(body.children.length, 1)) {
    const [enough, found, pages] = [wanted, [], []];
    do {
      const page = new URLSearchParams({ limit: Math.min(enough - found.length, MOST_ROWS), after: pages.at(-1)?.next ?? "" });
      pages.push(await load(`v1/sessions?${query}&${page}`, signal));
      found.push(...pages.at(-1).sessions);
    } while (pages.at(-1).next && found.length < Math.min(least, enough));
    if (enough === wanted) draw(found, pages);
  }

  function draw(found, pages) {
    const [{ loading, indexing }, before] = [pages[0], nodes];
    nodes = new Map();
    for (const summary of found) {
      const key = JSON.stringify([summary.session, Object.keys(summary.epochs)[0]]);
      const [old, node] = [before.get(key), row(summary, loading)];
      const isSame = old?.isEqualNode(node);
      if (old && !isSame) succeed(old, node);
      nodes.set(key, isSame ? old : node);
    }
    const focused = document.activeElement;
    arrange(body, [...nodes.values()]);
    if (body.contains(focused)) focused.focus({ preventScroll: true });
    more.hidden = !pages.at(-1).next;
    status.hidden = !(loading || indexing);
    fill(status, progress(loading, indexing));
    refill(faults, unreadable());
    arrange(results, found.length ? [table, more] : status.hidden ? [empty] : []);
  }

  async function showMore() {
    const shown = body.children.length;
    wanted = shown + PAGE_ROWS;
    await read(shown + 1);
    body.children[shown]?.querySelector("a").focus();
  }

  fill(main, h("h1", null, "Sessions"), filters(params), faults, status, results);
  await read(savedPlace()?.shown || 1);
  scrollTo(0, savedPlace()?.y ?? 0);
  keepPlace(() => ({ wanted, shown: body.children.length, y: scrollY }), signal);
  await pause(POLL_MS, signal);
  await repeat(() => read().then(() => (query.has("search") && status.hidden ? SEARCH_MS : POLL_MS)), signal);
}
