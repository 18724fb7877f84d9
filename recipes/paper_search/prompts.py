"""The policy's prompt, and the selector's."""

import re
from collections.abc import Sequence

from agent_r1 import Message
from agent_r1.chat import hermes
from recipes.paper_search.papers import Paper, one_line

UNEXPANDED = "The best papers that you have not expanded:"
SYSTEM = (
    "You collect the research papers that answer a request. Search with several different queries, and expand "
    "promising papers to reach their citations and references. Never repeat a call."
)
COMPACT_SYSTEM = "Collect papers for the request with search[words] and expand[id]."
NOTHING_NEW = "Nothing new."
REASONING = (
    "First say in <analysis></analysis> what is covered and what is missing. Then make up to {} tool calls. "
    "A reply without a call ends the task."
)
EXAMPLES = [
    ("Request: Which works use graph networks to predict traffic?", "search", {"query": "graph traffic prediction"}),
    (
        f"Request: Any studies of word vectors?\n\n{UNEXPANDED}\n[1301.3781] Efficient word representations",
        "expand",
        {"paper_id": "1301.3781"},
    ),
    ("Request: Could you list papers on pruning speech models?", "search", {"query": "speech model pruning"}),
]
"""The few-shot examples of the short style: a tiny model follows examples, not instructions."""

SELECTOR = "Does this paper fully meet the query?\nQuery: {query}\nTitle: {title}\nAbstract: {abstract}"
FIELDS = ("query", "title", "abstract")
SELECTOR_FIELD = re.compile(rf"\{{({'|'.join(FIELDS)})\}}")
SELECTOR_LAYOUT = re.compile(SELECTOR.replace("?", r"\?").format(**{name: f"(?P<{name}>.*)" for name in FIELDS}))
SELECTOR_CHARACTERS = 4000
"""The most characters of each field of the selector's input."""


def paper_entry(paper: Paper, score: float | None, abstract_words: int) -> str:
    rating = "" if score is None else f" (score {score:.2f})"
    return f"[{paper.id}]{rating} {paper.title}\n{' '.join(paper.abstract.split()[:abstract_words])}".rstrip()


def step_prompt(
    request: str,
    actions: Sequence[str],
    expanded: Sequence[str],
    unexpanded: Sequence[str],
    feedback: str,
    style: str,
    max_calls: int,
    write_call: hermes.WriteCall = hermes.write_call,
) -> list[Message]:
    sections = {
        "Your earlier calls:": actions,
        "The best papers that you have expanded:": expanded,
        UNEXPANDED: unexpanded,
        "Your last reply had a faulty call:": [feedback] if feedback else [],
    }
    parts = [f"Request: {request}", *("\n".join([title, *lines]) for title, lines in sections.items() if lines)]
    messages = [{"role": "system", "content": SYSTEM}]
    if style == "reasoning":
        parts.append(REASONING.format(max_calls))
    else:
        for situation, tool, arguments in EXAMPLES:
            reply = write_call(tool, arguments)
            messages += [{"role": "user", "content": situation}, {"role": "assistant", "content": reply}]
    return [*messages, {"role": "user", "content": "\n\n".join(parts)}]


def selector_input(template: str, query: str, paper: Paper) -> str:
    """Fill in the selector's template. Each field stays on its line, so that its text cannot pass for another."""
    fields = {"query": query, "title": paper.title, "abstract": paper.abstract}
    return SELECTOR_FIELD.sub(lambda field: one_line(fields[field[1]])[:SELECTOR_CHARACTERS], template)


def selector_pair(text: str) -> tuple[str, str] | None:
    """The query and the paper of a text that was written with SELECTOR: a cross-encoder takes them apart."""
    fields = SELECTOR_LAYOUT.fullmatch(text)
    return (one_line(fields["query"]), one_line(f"{fields['title']}. {fields['abstract']}")) if fields else None
