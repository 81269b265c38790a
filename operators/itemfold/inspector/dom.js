// Elements are only ever built from here, and strings only ever become text nodes.

const LONG = 4000;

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

export const asText = (value) => (typeof value === "string" ? value : value == null ? "" : JSON.stringify(value, null, 2));
export const asList = (value) => (Array.isArray(value) ? value : []);
export const count = (number) => number.toLocaleString();
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const moment = (ms) => (ms ? new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "");
export const duration = (ms) => (ms < 1000 ? `${ms} ms` : `${count(Math.round(ms / 100) / 10)} s`);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 3);
  return `${count(Math.round(bytes / 1000 ** power))} ${["B", "KB", "MB", "GB"][power]}`;
}

const TONES = {
  good: ["complete", "completed", "accepted", "live"],
  warn: ["repaired", "interrupted", "waiting", "reconnecting"],
  bad: ["incomplete", "failed", "declined"],
};

export function badge(word, text = word) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(word)) ?? "plain";
  return word && h(`span.badge.${tone}`, null, asText(text));
}

export function block(name, value, most = LONG) {
  const text = asText(value);
  if (text.length <= most) return text && h(name, null, text);
  const element = h(name, null, `${text.slice(0, most)}… `);
  element.append(h("button.quiet", { onclick: () => fill(element, text) }, `Show all ${count(text.length)} characters`));
  return element;
}

export const notice = (title, ...more) => h("div.notice", { role: "status" }, h("h2", null, title), more);

export function link(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${path.map(encodeURIComponent).join("/")}${given.size ? `?${given}` : ""}`;
}

// Another owner may have taken the id of a closed session, so its links name one of its epochs.
export const chosenEpoch = () => new URLSearchParams(location.hash.split(/\?(.*)/s)[1]).get("epoch");

export function sessionLink(session, view, timeline, more) {
  return link(["sessions", session, view], { timeline: timeline !== "main" && timeline, epoch: chosenEpoch(), ...more });
}

export function labelChips(labels) {
  const pairs = Object.entries(labels).map((pair) => pair.join("="));
  return pairs.map((pair) => h("a.chip", { href: link([], { label: pair }) }, pair));
}

// A long list, a part at a time.
export function inParts(container, values, render, step = 300) {
  let shown = 0;
  const more = h("button.more", { onclick: next });
  function next() {
    for (const value of values.slice(shown, shown + step)) container.append(render(value, shown++));
    more.textContent = `Show more (${count(values.length - shown)} left)`;
    more.hidden = shown >= values.length;
  }
  next();
  return more;
}
