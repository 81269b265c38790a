// The sessions, with search and filters.

import { get } from "./api.js";
import { badge, count, fill, h, labelChips, link, moment, notice, sessionLink } from "./dom.js";

const VERDICTS = ["complete", "repaired", "incomplete"];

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

function row(summary) {
  const name = h("a.name", { href: sessionLink(summary.session, "transcript") }, summary.session);
  const conflict = summary.requested_id && h("div.muted", null, `Kept apart: another owner had the id ${summary.requested_id}`);
  const number = (title, value) => h("td.number", { "data-title": title }, count(value));
  return h(
    "tr",
    null,
    h("td.grow", null, name, labelChips(summary.labels), conflict, h("div.muted.clip", null, summary.first_prompt)),
    h("td", null, badge(summary.verdict)),
    h("td.muted", null, moment(summary.last_activity_ms)),
    [number("items", summary.items), number("tokens", summary.tokens), number("echoes", summary.echoes)],
  );
}

export async function showList(main, params, signal) {
  const query = new URLSearchParams([...params].filter(([key]) => ["search", "label", "verdict"].includes(key)));
  const isFiltered = query.size > 0;
  const body = h("tbody");
  const more = h("button.more", { onclick: nextPage }, "Show more");
  async function nextPage() {
    let page;
    more.disabled = true;
    do {
      page = await get(`v1/sessions?${query}`, signal);
      query.set("after", page.next);
    } while (page.next && !page.sessions.length);
    body.append(...page.sessions.map(row));
    Object.assign(more, { hidden: !page.next, disabled: false });
  }
  await nextPage();
  const headings = [
    ["Session", "Verdict", "Last activity"].map((title) => h("th", null, title)),
    ["Items", "Tokens", "Echoes dropped"].map((title) => h("th.number", null, title)),
  ];
  const empty = isFiltered
    ? notice("No session matches", h("a", { href: "#/" }, "Clear the filters"))
    : notice("No sessions yet", h("p", null, "One appears here once its first records have been folded."));
  const table = h("table.sessions", null, h("thead", null, h("tr", null, headings)), body);
  fill(main, h("h1", null, "Sessions"), filters(params), body.children.length ? [table, more] : empty);
}
