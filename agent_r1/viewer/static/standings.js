// The table of runs: each one's state, progress and latest figures.

import { h } from "./dom.js";
import { MISSING, ago, count, number, percent, seconds } from "./format.js";
import { asState, tickOnly, tickedNames, toggle } from "./runs.js";
import { FRESH_RUN, address } from "./state.js";

export const VALIDATION = /^val-core\/(.*)\/acc\/(mean@\d+)$/;
export const VALIDATION_REWARD = /^val-aux\/(.*)\/reward\/(mean@\d+)$/;
const HEADINGS = [
  "Run",
  "State",
  "Iteration",
  "Reward",
  "Accuracy",
  "Validation",
  "Entropy",
  "Per iteration",
  "Failed",
];
const UNKNOWN = "This run was made by a release that did not record how it ended.";

export function standingsTable(runs) {
  const choices = [tickButton("all", "Tick all runs", runs), tickButton("none", "Tick no run", [])];
  const headings = HEADINGS.map((text, index) => h("th", text, index === 0 && choices));
  return h("table", h("thead", h("tr", headings)), h("tbody", runs.map(standing)));
}

const tickButton = (text, title, runs) => h("button.link.tick", { title, onclick: () => tickOnly(runs) }, text);

function standing(run) {
  const last = (name) => run.curves[name]?.last;
  const ticked = () => asState([...new Set([...tickedNames(), run.name])]);
  const place = (view) => address({ ...FRESH_RUN, view, run: run.name, ...ticked() });
  // The ticks may have changed since the table was drawn.
  const link = (view, text) =>
    h("a", { href: place(view), onclick: (event) => (event.currentTarget.href = place(view)) }, text);
  const sources = Object.keys(run.curves).filter((name) => VALIDATION.test(name) || lacksAccuracy(run, name));
  const validation = (name) => {
    const { first, last } = run.curves[name];
    const [pattern, unit, show] = VALIDATION.test(name)
      ? [VALIDATION, "", percent]
      : [VALIDATION_REWARD, "reward ", number];
    const source = sources.length > 1 && h("span.quiet", `${name.match(pattern)[1]} `);
    const figures = first === null ? unit + show(last) : link("compare", `${unit}${show(first)} → ${show(last)}`);
    return h("div", source, figures);
  };
  const cells = [
    progress(run),
    number(last("reward/mean")),
    percent(last("reward/acc")),
    sources.length ? [sources.map(validation), run.report?.interval && reportLine(run.report)] : MISSING,
    number(last("actor/entropy")),
    seconds(last("timing_s/step")),
    run.failures ? link("failures", count(run.failures, "episode")) : "0",
  ];
  return h(
    run.inner ? "tr.inner" : "tr",
    h(
      "th",
      h("label", h("input", { type: "checkbox", "--run": run.colour, onchange: () => toggle(run) }), run.name),
      tickButton("only", "Tick only this run", [run]),
    ),
    h("td.state", stateTag(run)),
    run.error ? h("td.damaged", { colspan: cells.length }, run.error) : cells.map((cell) => h("td", cell)),
  );
}

/** Whether this curve is the validation reward of a source that has no accuracy. */
const lacksAccuracy = (run, name) =>
  VALIDATION_REWARD.test(name) && !(name.replace(VALIDATION_REWARD, "val-core/$1/acc/$2") in run.curves);

function stateTag({ state, cause, idle_seconds: idle }) {
  const why = cause ?? (state === "unknown" ? UNKNOWN : "");
  return h(`span.tag.${state}`, { title: `${why} Last written ${ago(idle)}.`.trim() }, state);
}

function progress(run) {
  const total = run.total_steps ?? (run.state === "unknown" && run.curves["timing_s/step"] && run.planned_steps);
  if (!total) return String(run.iteration ?? MISSING);
  const done = run.iteration ?? 0;
  return [`${done} of ${total}`, h("progress", { value: done, max: total })];
}

function reportLine({ interval, pass_at: passAt }) {
  const passes = Object.entries(passAt).map(([attempts, share]) => `pass@${attempts} ${percent(share)}`);
  return h("small.quiet", [`95% interval ${interval.map(percent).join(" to ")}`, ...passes.slice(1)].join(" · "));
}
