"""Following a log of a run, such as metrics.jsonl, while it is appended to and now and then rewritten."""

from collections.abc import Callable, Iterator
from pathlib import Path

BLOCK_BYTES = 2**23


class Tail:
    def __init__(self, start_over: Callable[[], None] = lambda: None) -> None:
        """Follow a log from its start. `start_over` is called when the lines given so far no longer hold."""
        self._start_over = start_over
        self.offset = 0
        """The file offset of the block that is being yielded, or else of the next."""
        self._last_line = b""

    def new_blocks(self, path: Path) -> Iterator[bytes]:
        """Yield the file's new content, in blocks of whole lines. A block on which the caller raises is given again."""
        if not path.is_file():
            return self._rewind()
        with path.open("rb") as file:
            # A resumed run rewrites the file's end. Lines hold timings, so one that is run again differs.
            file.seek(self.offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._rewind()
                file.seek(0)
            while block := file.read(BLOCK_BYTES) + file.readline():
                # What follows the last newline is still being written.
                lines = block[: block.rfind(b"\n") + 1]
                if lines.strip():
                    yield lines
                    self._last_line = lines[lines.rstrip().rfind(b"\n") + 1 :]
                else:
                    self._last_line += lines
                self.offset += len(lines)
                if len(lines) < len(block):
                    break
        return None

    def _rewind(self) -> None:
        self.offset, self._last_line = 0, b""
        self._start_over()
