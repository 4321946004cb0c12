"""Where progress appears: a plain stream, or a notebook's cell. See also `terminal`."""

from __future__ import annotations

import io
import sys
from collections import deque
from collections.abc import Sequence

from rich.text import Text

from sweeper.views.streams import encodable, write_lines


class Screen:
    """Standard error as a pipe or a batch log, which has lines and no picture."""

    def room(self) -> tuple[int, int] | None:
        """The columns and lines that the picture may take."""
        return None

    def open(self) -> None:
        pass

    def tell(self, lines: Sequence[Text]) -> None:
        """What happened to a trial."""
        self.announce(lines)

    def announce(self, lines: Sequence[Text]) -> None:
        """What has to stay, however much follows."""
        write_lines(lines, sys.stderr)

    def echo(self, output: str) -> None:
        sys.stderr.write(encodable(output, sys.stderr))
        sys.stderr.flush()

    def paint(self, picture: Sequence[Text]) -> None:
        pass

    def close(self) -> None:
        pass


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookScreen(Screen):
    """One output of the cell, with the latest lines above the picture, updated in place."""

    _COLUMNS = 110

    def __init__(self) -> None:
        self._recent: deque[Text] = deque(maxlen=10)

    def room(self) -> tuple[int, int]:
        return self._COLUMNS, 40

    def open(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def tell(self, lines: Sequence[Text]) -> None:
        self._recent.extend(lines)

    def paint(self, picture: Sequence[Text]) -> None:
        from rich.console import Console

        text = Text("\n").join([*self._recent, Text(), *picture] if self._recent else picture)
        console = Console(file=io.StringIO(), record=True, force_jupyter=False, width=self._COLUMNS)
        console.print(text)
        html = console.export_html(
            inline_styles=True, code_format='<pre style="line-height:1.3">{code}</pre>'
        )
        self._output.update({"text/plain": text.plain, "text/html": html}, raw=True)
