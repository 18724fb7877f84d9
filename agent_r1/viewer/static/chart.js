// A line chart over iterations. A series is {label, colour, dash, x, y, width, raw, family, open}.

import { fill, h, svg } from "./dom.js";
import { number } from "./format.js";
import { HEIGHT, MARGIN, draw, nearestPoint } from "./plot.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const CLOSE_PIXELS = 4;

/** `show` changes what is drawn. The element, its focus and its tooltip stay. */
export function chart(title) {
  const canvas = svg("svg", { height: HEIGHT, tabindex: 0, role: "img", "aria-label": title });
  let content = null;
  let plot = null;
  let cursor = null;
  let pointer = null;

  function pointAt(line, index, height = HEIGHT / 2) {
    const at = line.raw.x[index];
    const points = plot.lines
      .map((each) => ({ line: each, index: each === line ? index : nearest(each.raw.x, at) }))
      .map(({ line, index }) => ({ line, x: line.raw.x[index], y: line.raw.y[index] }))
      .filter((point) => Math.abs(plot.x(point.x) - plot.x(at)) <= (point.line.width > 1 ? CLOSE_PIXELS : 0));
    cursor = { line, at };
    const dot = (point) =>
      svg("circle", {
        cx: plot.x(point.x),
        cy: plot.y(point.y),
        r: point.line === line ? 5 : 3,
        "--run": point.line.colour,
      });
    const rule = { x1: plot.x(at), x2: plot.x(at), y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom };
    fill(plot.marks, svg("line.cursor", rule), points.map(dot));
    const box = canvas.getBoundingClientRect();
    showTooltip(box.left + plot.x(at), box.top + height, readings(cursor, points, content.format ?? number));
  }

  const followPointer = () => pointAt(...nearestPoint(plot, ...pointer), pointer[1]);
  const sameLine = (line) => plot.lines.find((each) => each.label === line?.label) ?? plot.lines[0];

  function leave() {
    cursor = pointer = null;
    plot?.marks.replaceChildren();
    hideTooltip();
  }

  function repaint() {
    if (!canvas.clientWidth) return;
    plot = draw(canvas, canvas.clientWidth, content);
    if (pointer) followPointer();
    else if (cursor) pointAt(sameLine(cursor.line), nearest(sameLine(cursor.line).raw.x, cursor.at));
  }

  function onKey(event) {
    const [along, across] =
      { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
    if (event.key === "Enter") cursor?.line.open?.(cursor.at);
    if (along === undefined || !plot) return;
    event.preventDefault();
    const line = plot.lines.at((plot.lines.indexOf(sameLine(cursor?.line)) + across) % plot.lines.length);
    const last = line.x.length - 1;
    pointer = null;
    pointAt(line, cursor ? Math.min(last, Math.max(0, nearest(line.raw.x, cursor.at) + along)) : last);
  }

  function onPointer(event) {
    const box = canvas.getBoundingClientRect();
    pointer = [event.clientX - box.left, event.clientY - box.top];
    if (plot) followPointer();
  }

  canvas.addEventListener("pointermove", onPointer);
  canvas.addEventListener("pointerdown", onPointer);
  canvas.addEventListener("keydown", onKey);
  canvas.addEventListener("click", () => cursor?.line.open?.(cursor.at));
  canvas.addEventListener("pointerleave", leave);
  canvas.addEventListener("blur", leave);
  new ResizeObserver(() => (canvas.clientWidth ? repaint() : (cursor = pointer = null))).observe(canvas);

  function show(latest) {
    content = latest;
    repaint();
  }

  return { element: canvas, show };
}

function readings(cursor, points, format) {
  const reading = ({ line, x, y }) => [
    h(
      line === cursor.line ? "dt.chosen" : "dt",
      h("i.swatch", { "--run": line.colour }),
      line.label,
      x !== cursor.at && ` (at ${x})`,
    ),
    h("dd", format(y)),
  ];
  const hint = cursor.line.open && h("small", `Click for the episodes of ${cursor.line.label}`);
  return [h("strong", `Iteration ${cursor.at}`), h("dl", points.map(reading)), hint];
}

function nearest(values, target) {
  return values.reduce(
    (best, value, index) => (Math.abs(value - target) < Math.abs(values[best] - target) ? index : best),
    0,
  );
}
