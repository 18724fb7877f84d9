// The first view: how each run stands, what is going wrong, and the curves of all of them overlaid.

import { askRun } from "./api.js";
import { chart } from "./chart.js";
import { input } from "./controls.js";
import { emptyState, h, redraw, svg } from "./dom.js";
import { MISSING, count, number, percent, seconds } from "./format.js";
import { FRESH_RUN, address, get, set } from "./state.js";
import { hideTooltip } from "./tooltip.js";

const DEFAULT_SMOOTHING = "0.8";
const MOST_SMOOTHING = 0.98;
const DASHES = [null, "5 4", "1.5 3.5", "9 3 2 3"];
const VALIDATION = /^val-core\/(.*)\/acc\/(mean@\d+)$/;
const CODE = /(`[^`]+`|\b[a-z_]{2,}(?:\.[a-z_]+)+(?:=[\w.-]*\w)?)/;
const HEADLINES = [
  { title: "Reward", pattern: /^reward\/mean$/ },
  { title: "Training accuracy", pattern: /^reward\/acc$/, format: percent },
  { title: "Validation accuracy", pattern: VALIDATION, format: percent },
  { title: "Entropy", pattern: /^actor\/entropy$/ },
  { title: "KL from the reference", pattern: /^actor\/(kl_loss|reward_kl)$/ },
  { title: "Time per iteration", pattern: /^timing_s\/(step|gen|update)$/, format: seconds },
  { title: "Groups without signal", pattern: /^rollout\/no_signal_groups$/, format: percent },
  { title: "Reply length in tokens", pattern: /^response_length\/mean$/ },
];

export function curvesView() {
  const [standings, findings, charts] = [h("div.standings"), h("div.findings"), h("div.charts")];
  const search = input("metric", "Find a metric", { type: "search", placeholder: "such as grad_norm" });
  const smoothing = input("smoothing", "Smoothing", { type: "range", min: 0, max: MOST_SMOOTHING, step: 0.02 });
  const more = h("button", { onclick: () => set({ every: get("every") ? "" : "1" }) }, "Every metric");
  const toolbar = h("div.toolbar", search.element, smoothing.element, more);

  async function refresh(runs, wait) {
    // One damaged run must not hide the others.
    const overview = (run) =>
      askRun(run, "overview").catch((error) => ({ error: error.message, curves: {}, findings: [] }));
    const all = await wait(Promise.all(runs.map(async (run) => ({ ...run, ...(await overview(run)) }))));
    const shown = all.filter(isShown);
    const versions = all.map((run) => [run.name, run.version, run.error]);
    const weight = Math.min(MOST_SMOOTHING, Number(get("smoothing") || DEFAULT_SMOOTHING) || 0);
    search.sync();
    smoothing.sync(weight);
    more.setAttribute("aria-pressed", Boolean(get("every")));
    redraw(standings, versions, () => standingsTable(all));
    standings.querySelectorAll("input").forEach((box, index) => (box.checked = isShown(all[index])));
    redraw(findings, [versions, toggled()], () => shown.filter((run) => run.findings.length).map(findingsBox));

    const panels = choosePanels(shown);
    if (panels.length) {
      const source = [versions, toggled(), weight, get("metric"), get("every")];
      if (redraw(charts, source, () => panels.map((each) => panel(each, weight)))) hideTooltip();
    } else if (!shown.length) emptyState(charts, "No run is ticked", "Tick one above to see its curves.");
    else if (get("metric")) emptyState(charts, "No such metric", `No metric's name holds "${get("metric")}".`);
    else emptyState(charts, "No metrics yet", "Curves appear here as soon as an iteration ends.");
  }

  return { element: h("section.scrolling", standings, findings, toolbar, charts), refresh };
}

// Evaluations and earlier runs start hidden, and the given runs shown. The URL lists the exceptions.
const toggled = () => get("toggled").split("\n").filter(Boolean);
const isShown = (run) => run.inner === toggled().includes(run.name);

function toggle(run) {
  const others = toggled().filter((name) => name !== run.name);
  set({ toggled: (toggled().includes(run.name) ? others : [...others, run.name]).join("\n") }, { replace: true });
}

function standingsTable(runs) {
  const headings = [
    "Run",
    "Iteration",
    "Reward",
    "Accuracy",
    "Validation accuracy",
    "Entropy",
    "Per iteration",
    "Failed",
  ];
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        headings.map((text) => h("th", text)),
      ),
    ),
    h("tbody", runs.map(standing)),
  );
}

function standing(run) {
  const last = (name) => run.curves[name]?.last;
  const link = (view, text) => h("a", { href: address({ ...FRESH_RUN, view, run: run.name }) }, text);
  const sources = Object.keys(run.curves).filter((name) => VALIDATION.test(name));
  const progress = (name) => {
    const { first, last, x } = run.curves[name];
    const source = sources.length > 1 && h("span.quiet", `${name.match(VALIDATION)[1]} `);
    return h("div", source, x.length > 1 ? link("compare", `${percent(first)} → ${percent(last)}`) : percent(last));
  };
  const cells = [
    String(run.iteration ?? MISSING),
    number(last("reward/mean")),
    percent(last("reward/acc")),
    sources.length ? [sources.map(progress), run.report && reportLine(run.report)] : MISSING,
    number(last("actor/entropy")),
    seconds(last("timing_s/step")),
    run.failures ? link("failures", count(run.failures, "episode")) : "0",
  ];
  return h(
    run.inner ? "tr.inner" : "tr",
    h("th", h("label", h("input", { type: "checkbox", "--run": run.colour, onchange: () => toggle(run) }), run.name)),
    run.error ? h("td.damaged", { colspan: cells.length }, run.error) : cells.map((cell) => h("td", cell)),
  );
}

function reportLine({ interval, pass_at: passAt }) {
  const passes = Object.entries(passAt).map(([attempts, share]) => `pass@${attempts} ${percent(share)}`);
  return h("small.quiet", [`95% interval ${interval.map(percent).join(" to ")}`, ...passes.slice(1)].join(" · "));
}

function findingsBox(run) {
  const marked = (text) =>
    text.split(CODE).map((part, index) => (index % 2 ? h("code", part.replaceAll("`", "")) : part));
  const finding = ({ problem, advice }) => h("p.finding", h("strong", problem), " ", marked(advice));
  const where = h("span.quiet", h("i.swatch", { "--run": run.colour }), `${run.name}, iteration ${run.iteration}`);
  return h("div", where, run.findings.map(finding));
}

function choosePanels(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  const single = (name) => ({ title: name, names: [name] });
  const headlines = HEADLINES.map((each) => ({ ...each, names: names.filter((name) => each.pattern.test(name)) }));
  const rest = names.filter((name) => !HEADLINES.some(({ pattern }) => pattern.test(name)));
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
    open: (iteration) => {
      const split = /^val-|\/validation$/.test(name) ? "val" : "train";
      set({ ...FRESH_RUN, view: "episodes", run: run.name, split, iteration });
    },
  });
  const series = runs.flatMap((run) => kinds.filter(({ name }) => run.curves[name]).map((kind) => line(run, kind)));
  return { ...panel, kinds, series };
}

const shortName = (name) => name.match(VALIDATION)?.slice(1).join(" ") ?? name.split("/").at(-1);

function panel(content, smoothing) {
  const { title, kinds } = content;
  const sample = (dash) =>
    svg("svg", { width: 18, height: 8 }, svg("path", { d: "M0 4H18", "stroke-dasharray": dash }));
  const legend = kinds.length > 1 ? kinds.map(({ short, dash }) => h("span", sample(dash), short)) : kinds[0].name;
  return h(
    "figure",
    h("figcaption", h("strong", title), legend !== title && h("small", legend)),
    chart(content, smoothing),
  );
}
