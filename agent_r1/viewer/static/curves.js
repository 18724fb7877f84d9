// The first view: how each run stands, what is going wrong, and the curves of all of them overlaid.

import { askRun } from "./api.js";
import { chart } from "./chart.js";
import { input } from "./controls.js";
import { emptyState, fill, h, redraw, svg } from "./dom.js";
import { percent, seconds } from "./format.js";
import { isTicked, missingRun, swatch, tickedNames } from "./runs.js";
import { VALIDATION, VALIDATION_REWARD, standingsTable } from "./standings.js";
import { FRESH_RUN, get, set } from "./state.js";
import { hideTooltip } from "./tooltip.js";

const DEFAULT_SMOOTHING = "0.8";
const MOST_SMOOTHING = 0.98;
const DASHES = [null, "5 4", "1.5 3.5", "9 3 2 3"];
const CODE = /(`[^`]+`|\b[a-z_]{2,}(?:\.[a-z_]+)+(?:=[\w.-]*\w)?)/;
const ENDINGS = { stopped: "It was stopped.", failed: "It failed.", unknown: "Its state is unknown." };
const MOST_UNFOLDED = 3;
const HEADLINES = [
  { title: "Reward", pattern: /^reward\/mean$/, dependsOnOrder: true },
  { title: "Training accuracy", pattern: /^reward\/acc$/, format: percent, dependsOnOrder: true },
  { title: "Validation accuracy", pattern: VALIDATION, format: percent },
  { title: "Validation reward", pattern: VALIDATION_REWARD, onlyWithout: "reward/acc" },
  { title: "Loss", pattern: /^(actor\/loss|val-aux\/loss)$/, onlyWithout: "reward/mean" },
  { title: "Entropy", pattern: /^actor\/entropy$/ },
  { title: "KL from the reference", pattern: /^actor\/(kl_loss|reward_kl)$/ },
  { title: "Time per iteration", pattern: /^timing_s\/(step|gen|update)$/, format: seconds },
  { title: "Groups without signal", pattern: /^rollout\/no_signal_groups$/, format: percent },
  { title: "Reply length in tokens", pattern: /^response_length\/mean$/ },
];

export function curvesView() {
  const [standings, findings, charts] = [h("div.standings"), h("div.findings"), h("div.charts")];
  const folded = h("details");
  const search = input("metric", "Find a metric", { type: "search", placeholder: "such as grad_norm" });
  const smoothing = input("smoothing", "Smoothing", { type: "range", min: 0, max: MOST_SMOOTHING, step: 0.02 });
  const more = h("button", { onclick: () => set({ every: get("every") ? "" : "1" }) }, "Every metric");
  const toolbar = h("div.toolbar", search.element, smoothing.element, more);
  let figures = new Map();

  async function refresh(runs, wait) {
    // One damaged run must not hide the others.
    const overview = (run) =>
      askRun(run, "overview").catch((error) => ({ error: error.message, curves: {}, findings: [] }));
    const all = await wait(Promise.all(runs.map(async (run) => ({ ...run, ...(await overview(run)) }))));
    const shown = all.filter(isTicked);
    const versions = all.map((run) => [run.name, run.version, run.error]);
    const weight = Math.min(MOST_SMOOTHING, Number(get("smoothing") || DEFAULT_SMOOTHING) || 0);
    search.sync();
    smoothing.sync(weight);
    more.setAttribute("aria-pressed", Boolean(get("every")));
    redraw(standings, versions, () => standingsTable(all));
    standings.querySelectorAll("input").forEach((box, index) => (box.checked = isTicked(all[index])));
    const missing = tickedNames().filter((name) => !runs.some((run) => run.name === name));
    redraw(findings, [versions, tickedNames()], () => {
      const boxes = shown.filter((run) => run.findings.length || run.cause).map(findingsBox);
      const rest = boxes.length > MOST_UNFOLDED ? boxes.splice(1) : [];
      fill(folded, h("summary", `What is going wrong in ${rest.length} more runs`), h("div.findings", rest));
      return [missing.map((name) => h("div", h("p.finding", missingRun(name)))), boxes, rest.length > 0 && folded];
    });

    const panels = choosePanels(shown);
    if (panels.length) showPanels(panels, weight);
    else if (!shown.length) emptyState(charts, "No run is ticked", "Tick one above to see its curves.");
    else if (get("metric")) emptyState(charts, "No such metric", `No metric's name holds "${get("metric")}".`);
    else if (shown.every((run) => run.state !== "running" && run.state !== "unknown"))
      emptyState(charts, "No metrics", "It ended before its first iteration did.");
    else emptyState(charts, "No metrics yet", "Curves appear here as soon as an iteration ends.");
  }

  function showPanels(panels, weight) {
    const titles = panels.map((each) => each.title);
    figures = new Map(titles.map((title) => [title, figures.get(title) ?? figure(title)]));
    const focused = document.activeElement;
    if (redraw(charts, titles, () => [...figures.values()].map((each) => each.element))) {
      hideTooltip();
      focused.focus({ preventScroll: true });
    }
    for (const each of panels) figures.get(each.title).show({ ...each, smoothing: weight });
  }

  return { element: h("section.scrolling", standings, findings, toolbar, charts), refresh };
}

function findingsBox(run) {
  const marked = (text) =>
    text.split(CODE).map((part, index) => (index % 2 ? h("code", part.replaceAll("`", "")) : part));
  const finding = ({ problem, advice }) => h("p.finding", h("strong", problem), " ", marked(advice));
  const where = h("span.quiet", swatch(run), `${run.name}, iteration ${run.iteration ?? 0}`);
  const ending = run.cause && h("p.finding.ending", h("strong", ENDINGS[run.state]), " ", run.cause);
  return h("div", where, ending, run.findings.map(finding));
}

function choosePanels(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  const single = (name) => ({ title: name, names: [name] });
  const headlines = HEADLINES.filter((each) => runs.some((run) => !run.curves[each.onlyWithout])).map((each) => ({
    ...each,
    title: each.title + (each.dependsOnOrder && names.includes("rollout/repeated_tasks") ? ", on chosen tasks" : ""),
    names: names.filter((name) => each.pattern.test(name)),
  }));
  const rest = names.filter((name) => !headlines.some(({ pattern }) => pattern.test(name)));
  const wanted = get("metric").toLowerCase();
  const panels = wanted
    ? names.filter((name) => name.toLowerCase().includes(wanted)).map(single)
    : [...headlines.filter((each) => each.names.length), ...(get("every") ? rest.map(single) : [])];
  return panels.map((each) => withSeries(each, runs));
}

function withSeries(panel, runs) {
  const isTotal = (name) => Number(name === "timing_s/step");
  const kinds = panel.names
    .toSorted((a, b) => isTotal(b) - isTotal(a))
    .map((name, index) => ({ name, short: shortName(name), dash: DASHES[index % DASHES.length] }));
  const line = (run, { name, short, dash }) => ({
    ...run.curves[name],
    label: kinds.length > 1 ? `${run.name} · ${short}` : run.name,
    colour: run.colour,
    dash,
    family: run.setup && `${run.setup} ${name}`,
    open: opener(run, /^val-|\/validation$/.test(name) ? "val" : "train"),
  });
  const series = runs.flatMap((run) => kinds.filter(({ name }) => run.curves[name]).map((kind) => line(run, kind)));
  return { ...panel, kinds, series };
}

/** A validation that only measured the loss on demonstrations has no episodes. */
function opener(run, split) {
  const hasEpisodes = Object.keys(run.curves).some((name) => /^val-(?!aux\/loss$)/.test(name));
  if (split === "val" && !hasEpisodes) return null;
  return (iteration) => set({ ...FRESH_RUN, view: "episodes", run: run.name, split, iteration });
}

const shortName = (name) =>
  (name.match(VALIDATION) ?? name.match(VALIDATION_REWARD))?.slice(1).join(" ") ??
  `${name.startsWith("val-") ? "validation " : ""}${name.split("/").at(-1)}`;

function figure(title) {
  const [canvas, legend] = [chart(title), h("small")];
  const sample = (dash) =>
    svg("svg", { width: 18, height: 8 }, svg("path", { d: "M0 4H18", "stroke-dasharray": dash }));

  function show(content) {
    const { kinds } = content;
    const names = kinds.length > 1 ? kinds.map(({ short, dash }) => h("span", sample(dash), short)) : kinds[0].name;
    fill(legend, names !== title && names);
    canvas.show(content);
  }

  return { element: h("figure", h("figcaption", h("strong", title), legend), canvas.element), show };
}
