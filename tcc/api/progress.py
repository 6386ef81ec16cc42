"""Shows the progress of a build or a search on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from attrs import field, frozen
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from tcc.pipeline.runner import ProgressCallback, StageRunner
from tcc.runtime.escaping import escape_unprintable

LOG_INTERVAL_SECONDS = 30.0


@frozen
class ConsoleListener:
    """Reports each stage's progress and duration, as a bar on a terminal or else as log lines."""

    console: Console = field(factory=lambda: Console(stderr=True, soft_wrap=True))

    @contextmanager
    def track_stage(self, stage: str) -> Iterator[ProgressCallback]:
        start_time = log_time = monotonic()
        is_terminal = self.console.is_terminal
        status = TextColumn("{task.description}", markup=False)
        columns = TextColumn(f"{stage:<9}"), BarColumn(), TimeElapsedColumn(), status
        bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            redirect_stdout=False,
            disable=not is_terminal,
        )

        def show_progress(fraction: float, text: str) -> None:
            nonlocal log_time
            if is_terminal:
                bar.update(task, total=1, completed=fraction, description=text)
            elif (now := monotonic()) - log_time >= LOG_INTERVAL_SECONDS:
                log_time, elapsed = now, f"after {now - start_time:.0f} s"
                self.show_note(f"{stage:<9} {fraction:.0%} {elapsed}  {text}".rstrip())

        with bar:
            task = bar.add_task("", total=None)
            yield show_progress
        self.show_note(f"{stage:<9} {monotonic() - start_time:.1f} s")

    def show_note(self, message: str) -> None:
        self.console.print(Text(escape_unprintable(message), "dim"))

    def show_warning(self, message: str) -> None:
        self.console.print(Text(f"warning: {escape_unprintable(message)}", "yellow"))


def create_runner(show_progress: bool) -> StageRunner:
    return StageRunner(ConsoleListener() if show_progress else None)
