// Tokens and echoes for each turn.

import { count, fill, h, inParts, notice, size } from "./dom.js";

const MOST_BARS = 400;
const TOKENS = [
  ["Cached input", "cached", ({ usage }) => usage?.cached_input_tokens ?? 0],
  ["Other input", "input", ({ usage }) => (usage ? Math.max(usage.input_tokens - usage.cached_input_tokens, 0) : 0)],
  ["Output", "output", ({ usage }) => usage?.output_tokens ?? 0],
];
const ECHOES = [["Echoes dropped", "echoes", (turn) => turn.echoes]];

const sum = (values, of) => values.reduce((total, value) => total + of(value), 0);

function chart(title, series, allTurns) {
  const turns = allTurns.slice(-MOST_BARS);
  const total = (turn) => sum(series, ([, , of]) => of(turn));
  const top = Math.max(1, ...turns.map(total));
  function bar(turn) {
    const pieces = series.map(([, name, of]) => {
      const piece = h(`div.${name}`);
      piece.style.height = `${(100 * of(turn)) / top}%`;
      return piece;
    });
    return h("div.bar", { title: `Turn ${turn.number}: ${count(total(turn))}` }, pieces);
  }
  const plot = h("div.plot", { role: "img", "aria-label": `${title}. The table below has the figures.` }, turns.map(bar));
  const legend = series.length > 1 && series.map(([text, name]) => h("span.key", null, h(`i.${name}`), text));
  return h(
    "figure.card",
    null,
    h("figcaption", null, h("b", null, title), legend),
    h("div.axes", null, h("div.scale", null, h("span", null, count(top)), h("span", null, 0)), plot),
    h("div.range", null, h("span", null, `Turn ${turns[0].number}`), h("span", null, `Turn ${turns.at(-1).number}`)),
  );
}

export function showChart(page) {
  const turns = page.turns().map((turn, index) => ({ ...turn, number: index + 1 })).filter((turn) => turn.turn_id);
  if (!turns.length) return fill(page.content, notice("This timeline has no turns yet"));
  const figure = (value, title) => h("div.card", null, h("b", null, value), h("span.muted", null, title));
  const columns = [...TOKENS, ...ECHOES];
  const row = (turn) =>
    h("tr", null, h("td", null, turn.number), h("td.grow", null, turn.model), columns.map(([, , of]) => h("td.number", null, count(of(turn)))));
  const body = h("tbody");
  const headings = [h("th", null, "Turn"), h("th", null, "Model"), columns.map(([title]) => h("th.number", null, title))];
  fill(
    page.content,
    h(
      "div.figures",
      null,
      figure(count(sum(turns, (turn) => turn.usage?.total_tokens ?? 0)), "tokens"),
      figure(count(sum(turns, (turn) => turn.echoes)), "echoes dropped"),
      figure(size(sum(turns, (turn) => turn.saved_bytes)), "saved"),
    ),
    chart("Tokens a turn", TOKENS, turns),
    chart("Echoes dropped a turn", ECHOES, turns),
    h("div.scrolls", { tabindex: 0 }, h("table", null, h("thead", null, h("tr", null, headings)), body)),
    inParts(body, turns, row),
  );
}
