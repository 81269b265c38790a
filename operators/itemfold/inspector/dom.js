// Builds elements. A string only ever becomes a text node here.

const LONG = 20_000;

export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  fill(element, children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
}

// Like fill, but a child that has not changed stays in the page, with its focus and selection.
export function refill(element, ...children) {
  const nodes = children.flat(Infinity).filter(Boolean);
  arrange(element, nodes.map((node, index) => (node.isEqualNode(element.children[index] ?? null) ? element.children[index] : node)));
}

export function arrange(element, nodes) {
  const wanted = new Set(nodes);
  for (const node of [...element.childNodes]) if (!wanted.has(node)) node.remove();
  let next = element.firstChild;
  for (const node of nodes) node === next ? (next = next.nextSibling) : element.insertBefore(node, next);
}

const CONTROLS = "a, button, summary, [tabindex]";

// Puts a newer rendering in an element's place, and gives it the focus where the old one had it.
export function succeed(old, node) {
  const focused = [old, ...old.querySelectorAll(CONTROLS)].indexOf(document.activeElement);
  old.replaceWith(node);
  if (focused >= 0) ([node, ...node.querySelectorAll(CONTROLS)][focused] ?? node).focus({ preventScroll: true });
}

export const asText = (value) => (typeof value === "string" ? value : value == null ? "" : JSON.stringify(value, null, 2));
export const asList = (value) => (Array.isArray(value) ? value : []);
export const count = (number) => number.toLocaleString();
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const moment = (ms) => (ms ? new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "");
export const facts = (...values) => values.filter(Boolean).join(" · ");

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 120_000 ? `${count(Math.round(ms / 100) / 10)} s` : `${count(Math.round(ms / 60_000))} min`;
}

export function dollars(amount) {
  const digits = amount >= 10 || amount === 0 ? 2 : 4;
  return `$${amount.toLocaleString([], { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export const cost = (spending) => (spending.dollars == null ? "no price" : `${dollars(spending.dollars)}${spending.unpriced?.length ? "+" : ""}`);

const TONES = {
  good: ["complete", "completed", "accepted", "answered", "live"],
  warn: ["repaired", "interrupted", "waiting", "unfinished", "abandoned", "reverted"],
  bad: ["incomplete", "failed", "declined", "stale", "erased"],
  busy: ["inProgress", "running"],
};

export const toneOf = (word) => Object.keys(TONES).find((each) => TONES[each].includes(word)) ?? "plain";
export const badge = (word, text = word === "inProgress" ? "running" : word) => word && h(`span.badge.${toneOf(word)}`, null, asText(text));

export function block(name, value, most = LONG) {
  const text = asText(value);
  if (text.length <= most) return text && h(name, null, text);
  const element = h(name, { tabindex: -1 }, `${text.slice(0, most)}… `);
  const showAll = () => (element.focus({ preventScroll: true }), fill(element, text));
  element.append(h("button.quiet.all", { onclick: showAll }, `Show all ${count(text.length)} characters`));
  return element;
}

// The body is built when it is first opened.
export function disclosure(summary, body, isOpen = false, onToggle = () => {}) {
  const details = h("details", { open: isOpen }, h("summary", null, summary));
  const build = () => details.open && details.children.length === 1 && details.append(h("div.body", null, body()));
  details.addEventListener("toggle", () => (build(), onToggle(details.open)));
  build();
  return details;
}

export const notice = (title, ...more) => h("div.notice", { role: "status" }, h("h2", null, title), more);

export function link(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${path.map(encodeURIComponent).join("/")}${given.size ? `?${given}` : ""}`;
}

// Another owner may have taken the id of a closed session, so its links name one of its epochs.
const chosenEpoch = () => new URLSearchParams(location.hash.split(/\?(.*)/s)[1]).get("epoch");

export function sessionLink(session, view, timeline, more) {
  return link(["sessions", session, view], { timeline: timeline !== "main" && timeline, epoch: chosenEpoch(), ...more });
}

export function labelChips(labels) {
  const pairs = Object.entries(labels).map((pair) => pair.join("="));
  return pairs.map((pair) => h("a.chip", { href: link([], { label: pair }) }, pair));
}

// Shows a long list a part at a time. The button hands the focus to the first row that it adds.
export function inParts(container, values, render, atLeast = 0, step = 300) {
  const more = h("button.more", { onclick: () => add(step).querySelector(CONTROLS)?.focus() });
  function add(number) {
    const shown = container.children.length;
    values.slice(shown, shown + Math.max(number, 0)).forEach((value, index) => container.append(render(value, shown + index)));
    more.textContent = `Show more (${count(values.length - container.children.length)} left)`;
    more.hidden = container.children.length >= values.length;
    return container.children[shown];
  }
  add(Math.max(step, atLeast) - container.children.length);
  return more;
}
