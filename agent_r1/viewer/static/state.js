// What is shown lives in the URL's hash, so a view can be bookmarked and the back button works.

const current = () => new URLSearchParams(location.hash.slice(1));

export const get = (name) => current().get(name) ?? "";

/** The address of the present state with these changes. An empty value removes its name. */
export function address(changes) {
  const state = current();
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") state.delete(name);
    else state.set(name, value);
  }
  return `#${state}`;
}

/** `replace` keeps a small move, such as to the next row, out of the history. */
export function set(changes, { replace = false } = {}) {
  if (replace) location.replace(address(changes));
  else location.hash = address(changes);
}

/** Writes down what a default came to, so that neither a live update nor a later visit changes what is shown. */
export function pin(changes) {
  if (address(changes) !== address({})) history.replaceState(null, "", address(changes));
}

export const NO_SELECTION = { page: "", pick: "" };
export const NO_FILTERS = {
  ...Object.fromEntries(["task", "role", "ending", "signal", "least", "most", "change"].map((name) => [name, ""])),
  ...NO_SELECTION,
};
export const FRESH_RUN = { iteration: "", split: "", before: "", after: "", ...NO_FILTERS };
