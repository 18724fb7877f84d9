// The episodes that failed, by cause.

import { askRun } from "./api.js";
import { failureDetails } from "./cards.js";
import { runPicker } from "./controls.js";
import { emptyState, fill, h, redraw } from "./dom.js";
import { count } from "./format.js";
import { isTicked } from "./runs.js";
import { FRESH_RUN, NO_FILTERS, address, get, pin } from "./state.js";

export function failuresView() {
  const [picker, causes, others] = [runPicker(), h("div.causes"), h("span.examples")];
  const newer = h("button", { hidden: "" });
  let shown = null;

  function show(run, failures) {
    shown = { run: run.name, failures };
    newer.hidden = true;
    if (!failures.total) {
      const hint = "One whose flow, tool or reward raises is shown here, with its traceback.";
      return emptyState(causes, "No episode has failed", hint);
    }
    const some = failures.distinct > failures.causes.length ? ` These are the latest ${failures.causes.length}.` : "";
    const summary = `${count(failures.total, "episode")} failed, from ${count(failures.distinct, "cause")}.${some}`;
    redraw(causes, [run.name, failures], () => [
      h("p", summary, " They are left out of training, and count as not correct in every accuracy."),
      failures.causes.map(cause),
    ]);
  }

  async function refresh(runs, wait, isLive) {
    const ticked = runs.filter(isTicked);
    if (runs.some((run) => run.name === get("run") && !isTicked(run))) pin({ run: "" });
    picker.element.hidden = !ticked.length;
    others.hidden = !ticked.length;
    if (!ticked.length) return emptyState(causes, "No run is ticked", "Tick some under Curves to see their failures.");
    const run = picker.sync(ticked);
    const total = (each) => askRun(each, "overview").catch(() => ({}));
    const [failures, ...overviews] = await wait(Promise.all([askRun(run, "failures"), ...ticked.map(total)]));
    const link = (each, index) =>
      each !== run &&
      overviews[index].failures > 0 &&
      h("a", { href: address({ ...FRESH_RUN, run: each.name }) }, `${overviews[index].failures} failed in ${each.name}`);
    fill(others, ticked.map(link));
    const more = failures.total - (shown?.failures.total ?? 0);
    // A traceback that is being read stays until the reader asks for the newer ones.
    if (!(isLive && shown?.run === run.name && shown.failures.total && more > 0)) return show(run, failures);
    Object.assign(newer, { hidden: false, textContent: `Show ${more} more`, onclick: () => show(run, failures) });
  }

  return { element: h("section.scrolling", h("div.toolbar", picker.element, newer, others), causes), refresh };
}

function cause(latest, index) {
  const { error, count: times, episodes } = latest;
  const link = ({ episode, task, iteration, split, offset, error: title }) => {
    const place = { view: "episodes", split: split ?? "train", iteration, task, pick: `${iteration}-${-offset - 1}` };
    return h("a", { href: address({ ...NO_FILTERS, ...place }), title }, `${episode} (iteration ${iteration})`);
  };
  return h(
    "details.cause",
    { open: index === 0 ? "" : null },
    h("summary", h("span.tag.lost", `${times}×`), h("code", error)),
    h("p.examples", times > episodes.length && h("span.quiet", "Most recently"), episodes.map(link)),
    failureDetails(latest),
  );
}
