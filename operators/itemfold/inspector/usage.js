// What the whole session used and cost: its total, its parts, and every turn.

import { badge, cost, count, dollars, fill, h, inParts, notice, plural, sessionLink } from "./dom.js";
import { keepPlace, savedPlace } from "./place.js";

const MOST_BARS = 200;
const TOKENS = [
  ["Cached input", "cached", ({ usage }) => usage.cached_input_tokens],
  ["Other input", "input", ({ usage }) => Math.max(usage.input_tokens - usage.cached_input_tokens, 0)],
  ["Output", "out", ({ usage }) => usage.output_tokens],
];

const sum = (values, of) => values.reduce((total, value) => total + of(value), 0);
const total = ({ usage }) => usage.total_tokens;
const priceOf = (turns) => (turns.some((turn) => turn.dollars != null) ? dollars(sum(turns, (turn) => turn.dollars ?? 0)) : "no price");
const figuresOf = (turns) => [...TOKENS.map(([, , of]) => count(sum(turns, of))), count(sum(turns, total)), priceOf(turns)].map((text) => h("td.number", null, text));

// Where there are more turns than bars, each bar adds up several.
function chart(turns) {
  const width = Math.ceil(turns.length / MOST_BARS);
  const groups = [...Map.groupBy(turns, (_, index) => Math.floor(index / width)).values()];
  const top = Math.max(1, ...groups.map((group) => sum(TOKENS, ([, , of]) => sum(group, of))));
  function bar(group) {
    const pieces = TOKENS.map(([, name, of]) => {
      const piece = h(`div.${name}`);
      piece.style.height = `${(100 * sum(group, of)) / top}%`;
      return piece;
    });
    return h("div.bar", { title: `${group[0].name}${width > 1 ? ` to ${group.at(-1).name}` : ""}: ${plural(sum(group, total), "token")}, ${priceOf(group)}` }, pieces);
  }
  const title = width > 1 ? `Tokens, ${width} turns a bar` : "Tokens a turn";
  const plot = h("div.plot", { role: "img", "aria-label": `${title}. The table below has the figures.` }, groups.map(bar));
  return h(
    "figure.card",
    null,
    h("figcaption", null, h("b", null, title), TOKENS.map(([text, name]) => h("span.key", null, h(`i.${name}`), text))),
    h("div.axes", null, h("div.scale", null, h("span", null, count(top)), h("span", null, 0)), plot),
    h("div.range", null, h("span", null, turns[0].name), turns.length > 1 && h("span", null, turns.at(-1).name)),
  );
}

function table(title, body) {
  const headings = [...TOKENS.map(([text]) => text), "Tokens", "Cost"].map((text) => h("th.number", null, text));
  return h("div.scrolls", { tabindex: 0 }, h("table", null, h("thead", null, h("tr", null, h("th", null, title), headings)), body));
}

function draw({ session, head: { spending }, content, nameOf }, shown) {
  if (!spending) return fill(content, notice("Usage is not recorded", h("p", null, "No response of this session said how many tokens it used.")));
  const nameOfTurn = ({ timeline, number, reverted }) => `${nameOf(timeline)}, ${reverted ? "a reverted turn" : number ? `turn ${count(number)}` : "outside a turn"}`;
  const turns = spending.turns.map((turn) => ({ ...turn, name: nameOfTurn(turn) }));
  const figure = (value, title) => h("div.card", null, h("b", null, value), h("span.muted", null, title));
  const parts = Map.groupBy(turns, (turn) => `${turn.reverted} ${turn.timeline}`).values();
  const part = (own) => h("tr", null, h("td.grow", null, nameOf(own[0].timeline), " ", own[0].reverted && badge("reverted")), figuresOf(own));
  const name = (turn) => (turn.reverted ? turn.name : h("a", { href: sessionLink(session, "transcript", turn.timeline, { turn: turn.turn_id }) }, turn.name));
  const body = h("tbody.turns");
  fill(
    content,
    h("div.figures", null, figure(cost(spending), "cost"), figure(count(total(spending)), "tokens"), figure(count(spending.responses), "responses")),
    spending.unpriced.length > 0 && h("p.warning.warn", null, `The cost leaves out models that have no price: ${spending.unpriced.join(", ")}.`),
    table("Part", h("tbody.parts", null, [...parts].map(part))),
    turns.length > 0 && chart(turns),
    table("Turn", body),
    inParts(body, turns, (turn) => h("tr", null, h("td.grow", null, name(turn)), figuresOf([turn])), shown),
  );
}

export function showUsage(page) {
  const shown = () => page.content.querySelector(".turns")?.children.length;
  let drawn = page.head;
  draw(page, savedPlace()?.shown);
  scrollTo(0, savedPlace()?.y ?? 0);
  keepPlace(() => ({ shown: shown(), y: scrollY }), page.signal);
  return () => drawn !== (drawn = page.head) && draw(page, shown());
}
