// The server's routes.

const KEPT_ANSWERS = 128;
const answers = new Map();

export async function ask(route, parameters = {}) {
  const response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

/** Asks once for each version of the runs that the answer depends on. */
export function askAbout(runs, route, parameters) {
  const question = JSON.stringify([route, parameters]);
  const version = runs.map((run) => run.version).join();
  let known = answers.get(question);
  if (known?.version !== version) {
    known = { version, answer: ask(route, parameters) };
    known.answer.catch(() => answers.delete(question));
  }
  answers.delete(question);
  answers.set(question, known);
  if (answers.size > KEPT_ANSWERS) answers.delete(answers.keys().next().value);
  return known.answer;
}

export const askRun = (run, route, parameters = {}) => askAbout([run], route, { run: run.name, ...parameters });
