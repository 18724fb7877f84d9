// The one tooltip, for charts and tokens.

import { fill } from "./dom.js";

const GAP = 14;
const element = document.getElementById("tooltip");

export function showTooltip(x, y, ...content) {
  fill(element, content).hidden = false;
  const { width, height } = element.getBoundingClientRect();
  const place = (at, size, room) => Math.max(0, at + GAP + size > room ? at - GAP - size : at + GAP);
  element.style.translate = `${place(x, width, innerWidth)}px ${place(y, height, innerHeight)}px`;
}

export function hideTooltip() {
  element.hidden = true;
}
