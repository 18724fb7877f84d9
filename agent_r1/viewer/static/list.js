// A page of rows, one of which is picked. The pick and the page are in the URL.

import { h, redraw } from "./dom.js";
import { count } from "./format.js";
import { get, pin, set } from "./state.js";

export function pickList({ noun, keyOf, describe }) {
  const rows = h("div.rows", { role: "listbox", tabindex: 0, "aria-label": `${noun} list` });
  const footer = h("footer");
  let listing = { rows: [], page: 0, pages: 1 };
  let [marked, scrolledFor] = [null, null];

  const pick = (row) => set({ pick: keyOf(row) }, { replace: true });
  const turnTo = (page, pick = "") => set({ page: page || "", pick });
  const pickedIndex = () =>
    get("pick") === "last"
      ? listing.rows.length - 1
      : Math.max(
          0,
          listing.rows.findIndex((row) => keyOf(row) === get("pick")),
        );

  function move(by) {
    const row = listing.rows[pickedIndex() + by];
    if (row) pick(row);
    else if (hasPage(listing.page + by)) turnTo(listing.page + by, by < 0 ? "last" : "");
  }

  const hasPage = (page) => page >= 0 && page < listing.pages;

  function pager() {
    const { total, page, pages } = listing;
    const button = (to, label, text) =>
      h("button", { onclick: () => turnTo(to), "aria-label": label, disabled: hasPage(to) ? null : "" }, text);
    const turning = [
      button(page - 1, "Previous page", "‹"),
      `${page + 1} of ${pages}`,
      button(page + 1, "Next page", "›"),
    ];
    return [h("span.total", count(total, noun)), pages > 1 && h("span.pager", turning)];
  }

  /** Returns the picked row. */
  function show(latest) {
    listing = latest;
    const option = (row) => h("div.row", { role: "option", onclick: () => pick(row) }, describe(row));
    const top = rows.scrollTop;
    if (redraw(rows, listing.rows, () => listing.rows.map(option))) rows.scrollTop = top;
    redraw(footer, [listing.total, listing.page, listing.pages], pager);
    const element = rows.children[pickedIndex()];
    if (element !== marked) {
      marked?.removeAttribute("aria-selected");
      element?.setAttribute("aria-selected", true);
      marked = element;
    }
    const picked = listing.rows[pickedIndex()];
    if (picked) pin({ pick: keyOf(picked) });
    // Only when the reader has asked for something, and not whenever a live run adds rows.
    if (location.hash !== scrolledFor) element?.scrollIntoView({ block: "nearest" });
    scrolledFor = location.hash;
    return picked;
  }

  const [next, previous] = [() => move(1), () => move(-1)];
  const keys = { j: next, k: previous, ArrowDown: next, ArrowUp: previous };
  return { element: h("div.list", rows, footer), show, keys };
}

export const NO_ROWS = { rows: [], total: 0, page: 0, pages: 1 };

const NO_VERDICT = "no verdict";
const VERDICTS = new Map([
  [true, [".good", "✓", "is correct"]],
  [false, ["", "✕", "is not correct"]],
  [null, [".bad", "!", "failed"]],
  [NO_VERDICT, ["", "·", "has a reward, but no verdict"]],
]);

/** null stands for an episode that failed. */
export function verdict(isCorrect) {
  const [kind, sign, words] = VERDICTS.get(isCorrect);
  return h(
    `span.verdict${kind}`,
    { role: "img", "aria-label": `the episode ${words}`, title: `the episode ${words}` },
    sign,
  );
}

export const verdictOf = (row) => verdict(row.ending === "failed" ? null : (row.correct ?? NO_VERDICT));
