"""Progress bars. This is a separate module so that rich is imported only if standard error is a terminal."""

from collections.abc import Iterable

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from podfold.schema.operator_protocol import PhaseProgress

BAR_WIDTH_CHARS = 28


class ProgressBars:
    """A live display on standard error, which `close` erases."""

    def __init__(self) -> None:
        self._live = Live(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._live.start()

    def update(self, title: str, rows: Iterable[tuple[str, PhaseProgress, str]]) -> None:
        """Draw `title`, and one bar for each (phase name, progress, estimate) in `rows`."""
        table = Table.grid(padding=(0, 2))
        for justify in ("left", "left", "right", "right", "left"):
            table.add_column(justify=justify, no_wrap=True)
        for phase_name, progress, estimate in rows:
            bar = ProgressBar(
                1, progress.fraction, BAR_WIDTH_CHARS, complete_style="cyan", finished_style="green"
            )
            task_counts = f"{progress.done}/{progress.total}"
            table.add_row(f"  {phase_name}", bar, f"{progress.fraction:4.0%}", task_counts, estimate)
        self._live.update(Group(Text(title, style="bold"), table))

    def close(self) -> None:
        self._live.stop()
