// Keeps the reader's place in the tab's history, for Back and for a reload. It holds ids and numbers, never text.

history.scrollRestoration = "manual";

export const savedPlace = () => history.state;

export function keepPlace(describe, signal) {
  const address = location.hash;
  let timer;
  const save = () => signal.aborted || location.hash !== address || history.replaceState(describe(), "");
  addEventListener("scroll", () => (clearTimeout(timer), (timer = setTimeout(save, 150))), { signal });
  for (const name of ["click", "beforeunload"]) addEventListener(name, save, { signal });
}
