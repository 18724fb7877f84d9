// The episodes that failed, by cause.

import { askRun } from "./api.js";
import { runPicker } from "./controls.js";
import { emptyState, h, redraw } from "./dom.js";
import { count } from "./format.js";
import { chosenRun } from "./state.js";

export function failuresView() {
  const [picker, causes] = [runPicker(), h("div.causes")];

  async function refresh(runs, wait) {
    picker.sync(runs);
    const failures = await wait(askRun(chosenRun(runs), "failures"));
    if (!failures.total) {
      return emptyState(
        causes,
        "No episode has failed",
        "One whose flow, tool or reward raises is shown here, with its traceback.",
      );
    }
    const some = failures.distinct > failures.causes.length ? ` These are the latest ${failures.causes.length}.` : "";
    const summary = `${count(failures.total, "episode")} failed, from ${count(failures.distinct, "cause")}.${some}`;
    redraw(causes, failures, () => [
      h("p", summary, " They are left out of training and of every mean."),
      failures.causes.map(cause),
    ]);
  }

  return { element: h("section.scrolling", h("div.toolbar", picker.element), causes), refresh };
}

function cause({ error, traceback, count: times, episodes }, index) {
  const examples = episodes.map(({ episode, iteration }) => `${episode} (iteration ${iteration})`).join(", ");
  return h(
    "details.cause",
    { open: index === 0 ? "" : null },
    h("summary", h("span.tag.lost", `${times}×`), h("code", error)),
    h("p.quiet", times > episodes.length ? "Most recently " : "", examples),
    h("pre", traceback),
  );
}
