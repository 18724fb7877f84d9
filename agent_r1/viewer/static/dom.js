// Building elements. A string always becomes a text node, so nothing that a model wrote is read as markup.

const SVG = "http://www.w3.org/2000/svg";

/** `h("p.note", {title: "..."}, "text", child)`. Keys that start with "on" are listeners; with "--", CSS variables. */
export function h(selector, ...content) {
  return build((tag) => document.createElement(tag), selector, content);
}

export function svg(selector, ...content) {
  return build((tag) => document.createElementNS(SVG, tag), selector, content);
}

function build(create, selector, content) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  return fill(element, content);
}

/** Replaces the children. Lists are flattened, and null and false are left out. */
export function fill(element, ...content) {
  element.replaceChildren();
  for (const child of content.flat(Infinity)) {
    if (child !== undefined && child !== null && child !== false) element.append(child);
  }
  return element;
}

const drawnFrom = new WeakMap();

/** Leaves the element alone while `source` is the same, and otherwise gives the focus back to what took its place. */
export function redraw(element, source, content) {
  const key = JSON.stringify(source);
  if (drawnFrom.get(element) === key) return false;
  const path = pathTo(document.activeElement, element);
  fill(element, content());
  path?.reduce((parent, index) => parent?.children[index], element)?.focus({ preventScroll: true });
  drawnFrom.set(element, key);
  return true;
}

/** The place of each ancestor among its siblings, if `inner` lies within `outer`. */
function pathTo(inner, outer) {
  if (inner === outer || !outer.contains(inner)) return null;
  return [...(pathTo(inner.parentElement, outer) ?? []), [...inner.parentElement.children].indexOf(inner)];
}

export function emptyState(element, title, hint) {
  redraw(element, [title, hint], () => h("div.empty", h("strong", title), h("p", hint)));
}
