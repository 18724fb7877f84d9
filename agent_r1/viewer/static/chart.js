// A line chart over iterations. A series is {label, colour, dash, x, y, width, open}.

import { fill, h, svg } from "./dom.js";
import { number } from "./format.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const HEIGHT = 200;
const MARGIN = { left: 50, right: 14, top: 8, bottom: 22 };
const MOST_DOTS = 24;
const CLOSE_PIXELS = 4;

export function chart({ title, series, format = number }, smoothing) {
  const canvas = svg("svg", { height: HEIGHT, tabindex: 0, role: "img", "aria-label": title });
  let plot = null;
  let cursor = null;
  const iterations = [...new Set(series.flatMap((line) => line.x))].sort((a, b) => a - b);

  function pointAt(index, height = HEIGHT / 2) {
    const at = iterations[index];
    const points = series
      .map((line) => ({ line, index: nearest(line.x, at) }))
      .map(({ line, index }) => ({ line, x: line.x[index], y: line.y[index] }))
      .filter((point) => Math.abs(plot.x(point.x) - plot.x(at)) <= (point.line.width > 1 ? CLOSE_PIXELS : 0));
    const distance = (point) => Math.abs(plot.y(point.y) - height);
    cursor = { index, closest: points.reduce((best, point) => (distance(point) < distance(best) ? point : best)) };
    fill(
      plot.marks,
      svg("line.cursor", { x1: plot.x(at), x2: plot.x(at), y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }),
      points.map((point) =>
        svg("circle", { cx: plot.x(point.x), cy: plot.y(point.y), r: 4, "--run": point.line.colour }),
      ),
    );
    const box = canvas.getBoundingClientRect();
    showTooltip(box.left + plot.x(at), box.top + height, readings(at, points, format));
  }

  function leave() {
    cursor = null;
    plot?.marks.replaceChildren();
    hideTooltip();
  }

  const openEpisodes = () => cursor?.closest.line.open(cursor.closest.x);
  canvas.addEventListener("pointermove", (event) => {
    const box = canvas.getBoundingClientRect();
    if (plot) pointAt(nearest(iterations.map(plot.x), event.clientX - box.left), event.clientY - box.top);
  });
  canvas.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const last = iterations.length - 1;
    if (move) pointAt(cursor ? Math.min(last, Math.max(0, cursor.index + move)) : last);
    if (event.key === "Enter") openEpisodes();
  });
  canvas.addEventListener("click", openEpisodes);
  canvas.addEventListener("pointerleave", leave);
  canvas.addEventListener("blur", leave);
  new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) plot = draw(canvas, contentRect.width, series, iterations, format, smoothing);
  }).observe(canvas);
  return canvas;
}

function readings(at, points, format) {
  const reading = ({ line, y }) => [
    h("dt", h("i.swatch", { "--run": line.colour }), line.label, line.width > 1 && ` (mean of ${line.width})`),
    h("dd", format(y)),
  ];
  return [h("strong", `Iteration ${at}`), h("dl", points.map(reading)), h("small", "Click for its episodes")];
}

function draw(canvas, width, series, iterations, format, smoothing) {
  const values = series.flatMap((line) => line.y);
  const levels = ticks(
    values.reduce((a, b) => Math.min(a, b)),
    values.reduce((a, b) => Math.max(a, b)),
    5,
  );
  const last = Math.max(1, iterations.at(-1));
  const x = scale(0, last, MARGIN.left, width - MARGIN.right);
  const y = scale(levels[0], levels.at(-1), HEIGHT - MARGIN.bottom, MARGIN.top);
  const path = (xs, ys) =>
    xs.map((at, index) => `${index ? "L" : "M"}${x(at).toFixed(1)} ${y(ys[index]).toFixed(1)}`).join("");
  const drawLine = (line) => {
    const isSparse = line.x.length <= MOST_DOTS;
    return svg(
      "g.series",
      { "--run": line.colour },
      !isSparse && smoothing > 0 && svg("path.raw", { d: path(line.x, line.y) }),
      svg("path", { d: path(line.x, isSparse ? line.y : smoothed(line.y, smoothing)), "stroke-dasharray": line.dash }),
      isSparse && line.x.map((at, index) => svg("circle", { cx: x(at), cy: y(line.y[index]), r: 3 })),
    );
  };
  const marks = svg("g");
  fill(
    canvas,
    levels.map((level) => [
      svg("line.grid", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(level), y2: y(level) }),
      svg("text.level", { x: MARGIN.left - 8, y: y(level) }, format(level)),
    ]),
    ticks(0, last, width / 80)
      .filter((at) => Number.isInteger(at) && at <= last)
      .map((at) => svg("text.iteration", { x: x(at), y: HEIGHT - 4 }, at >= 1e4 ? `${at / 1000}k` : String(at))),
    series.map(drawLine),
    marks,
  );
  return { x, y, marks };
}

const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

/** About `wanted` round numbers that enclose the range. */
function ticks(low, high, wanted) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [Math.min(0, low), Math.max(0, high) || Number(low === 0)];
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step + 1e-9);
  return Array.from({ length: Math.ceil(high / step - 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

/** An exponential moving average that is not biased towards its start. */
function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => (sum = weight * sum + value) / (total = weight * total + 1));
}

function nearest(values, target) {
  return values.reduce(
    (best, value, index) => (Math.abs(value - target) < Math.abs(values[best] - target) ? index : best),
    0,
  );
}
