"""The compact style: one growing transcript, in which each page is shortened and shown once."""

import re

from agent_r1 import Message

SYSTEM = "Shop with search[words], click[number], click[option], click[< Prev] and click[Buy Now]."
RESULT = re.compile(r"^\[(\w+)\] (.*) \| \$([0-9]+)\S*(?: to \S+)?$", re.MULTILINE)
OPTIONS = re.compile(r"^([^\[\n]+): (\[.*\])$", re.MULTILINE)
NUMBER_CLICK = re.compile(r"\s*click\[\s*([0-9])\s*\]\s*", re.IGNORECASE)
SHOWN_RESULTS = 4
TITLE_WORDS = 8
PAGE_CHARACTERS = 400
SEEN, NO_OPTIONS, NO_RESULTS, REFUSED = "OK", "No options", "No results", "Invalid"


class Transcript:
    def __init__(self, instruction: str) -> None:
        self.messages: list[Message] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": instruction}]
        self._seen: set[str] = set()
        self._listed: dict[str, str] = {}

    def command(self, reply: str) -> str:
        """The reply's first line, with a result's number replaced by its ASIN."""
        line = reply.strip().partition("\n")[0]
        click = NUMBER_CLICK.fullmatch(line)
        return f"click[{self._listed[click[1]]}]" if click and click[1] in self._listed else line

    def add(self, reply: str, page: str, is_refused: bool) -> None:
        self._listed = {str(n): result[0] for n, result in enumerate(RESULT.findall(page)[:SHOWN_RESULTS], 1)}
        unselected = re.sub(r"\nSelected: .*", "", page)
        shown = REFUSED if is_refused else SEEN if unselected in self._seen else shorten(unselected)
        self._seen.add(unselected)
        self.messages = [*self.messages, {"role": "assistant", "content": reply}, {"role": "user", "content": shown}]


def shorten(page: str) -> str:
    if re.search(r"^Page [0-9]+ \(Total results", page, re.MULTILINE):
        results = enumerate(RESULT.findall(page)[:SHOWN_RESULTS], 1)
        lines = [f"[{n}] {' '.join(title.split()[:TITLE_WORDS])} ${dollars}" for n, (_, title, dollars) in results]
        return "\n".join(lines) or NO_RESULTS
    if page.endswith("[Buy Now]"):
        lines = [
            f"{name}: {values.replace('] [', '][')}" for name, values in OPTIONS.findall(page.partition("\nPrice")[2])
        ]
        return "\n".join(lines) or NO_OPTIONS
    return page.partition("\n")[2][:PAGE_CHARACTERS]
