"""The interface between the journal and the record of how far an input has been answered."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.agent.agent import Agent
from tcc.runtime.agent.events import EventBatch
from tcc.runtime.agent.input_cursor import InputCursor
from tcc.runtime.agent.source import EventReader

Batches = Iterator[EventBatch | None]
Ids = NDArray[np.int64]


class InputProgress(Protocol):
    """Its methods, except `track_batches`, are called with the journal's lock held."""

    @property
    def cursor(self) -> InputCursor | None:
        """The cursor to give the reader, if the input can be read again."""

    def track_batches(self, batches: Batches, source: EventReader, agent: Agent) -> Batches:
        """Yield the events that need a verdict, with ids that continue from earlier runs."""

    def find_new_rows(self, ids: Ids) -> NDArray[np.intp] | None: ...

    def add_answers(self, ids: Ids) -> None: ...

    def stage_changes(self) -> None:
        """Stage the progress for the commit that has the verdicts of all answers so far."""

    def continue_unsaved(self) -> bool:
        """Prepare to write verdicts whose commit failed. Return False if that is not safe."""

    def confirm_saved(self) -> None:
        """Note that a commit has succeeded after `continue_unsaved`."""
