// Drawing a chart's axes, lines and bands, and finding the line under the pointer.

import { fill, svg } from "./dom.js";
import { number } from "./format.js";

export const HEIGHT = 200;
export const MARGIN = { left: 50, right: 14, top: 8, bottom: 22 };
const MOST_DOTS = 24;
const SIDEWAYS_WEIGHT = 3;
// A faint line gives way to a solid one that is this near.
const FAINT_PIXELS = 6;

export function draw(canvas, width, { series, format = number, smoothing }) {
  const lines = series.map((line) => {
    const isSparse = line.x.length <= MOST_DOTS;
    const solid = { x: line.x, y: isSparse ? line.y : smoothed(line.y, smoothing) };
    return { ...line, isSparse, solid, raw: line.raw ?? { x: line.x, y: line.y } };
  });
  const values = lines.flatMap((line) => [...line.y, ...line.raw.y]);
  const levels = ticks(
    values.reduce((a, b) => Math.min(a, b)),
    values.reduce((a, b) => Math.max(a, b)),
    5,
  );
  const last = Math.max(1, ...lines.map((line) => line.x.at(-1)));
  const x = scale(0, last, MARGIN.left, width - MARGIN.right);
  const y = scale(levels[0], levels.at(-1), HEIGHT - MARGIN.bottom, MARGIN.top);
  const path = (points) =>
    points.x.map((at, index) => `${index ? "L" : "M"}${x(at).toFixed(1)} ${y(points.y[index]).toFixed(1)}`).join("");
  const drawLine = (line) =>
    svg(
      "g.series",
      { "--run": line.colour },
      !line.isSparse && svg("path.raw", { d: path(line.raw) }),
      svg("path", { d: path(line.solid), "stroke-dasharray": line.dash }),
      line.isSparse && line.x.map((at, index) => svg("circle", { cx: x(at), cy: y(line.y[index]), r: 3 })),
    );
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
    bands(lines).map((band) => svg("path.band", { d: `${path(band)}Z`, "--run": band.colour })),
    lines.map(drawLine),
    marks,
  );
  return { x, y, lines, marks };
}

/** From the lowest to the highest of each family of seeds, wherever all of them have a value. */
function bands(lines) {
  const families = [...Map.groupBy(lines, (line) => line.family)].filter(([family, own]) => family && own.length > 1);
  return families
    .map(([, own]) => {
      const byIteration = own.map(({ solid }) => new Map(solid.x.map((at, index) => [at, solid.y[index]])));
      const x = own[0].x.filter((at) => byIteration.every((values) => values.has(at)));
      const edge = (choose) => x.map((at) => choose(...byIteration.map((values) => values.get(at))));
      return {
        colour: own[0].colour,
        x: [...x, ...x.toReversed()],
        y: [...edge(Math.min), ...edge(Math.max).reverse()],
      };
    })
    .filter((band) => band.x.length);
}

/** The line, as it is drawn, that passes nearest to this pixel, and the index of its nearest point. */
export function nearestPoint(plot, left, top) {
  let best = { distance: Infinity };
  for (const line of plot.lines) {
    for (const points of [line.solid, line.raw]) {
      const offset = (index) => [SIDEWAYS_WEIGHT * (plot.x(points.x[index]) - left), plot.y(points.y[index]) - top];
      points.x.forEach((_, index) => {
        const [share, gap] = fromSegment(offset(Math.max(0, index - 1)), offset(index));
        const distance = gap + (points === line.raw ? FAINT_PIXELS : 0);
        if (distance < best.distance) best = { distance, line, index: share < 0.5 ? Math.max(0, index - 1) : index };
      });
    }
  }
  return [best.line, best.index];
}

/** How far along the segment its nearest point to the origin lies, and that point's distance. */
function fromSegment([x, y], [toX, toY]) {
  const [dx, dy] = [toX - x, toY - y];
  const share = Math.min(1, Math.max(0, -(x * dx + y * dy) / (dx * dx + dy * dy) || 0));
  return [share, Math.hypot(x + share * dx, y + share * dy)];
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
