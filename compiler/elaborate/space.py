"""Samples networks from a search space: a model that contains choices."""

from collections.abc import Iterator, Mapping
from random import Random
from time import thread_time
from types import MappingProxyType

from attrs import frozen

from tcc.compiler.elaborate.expand import Choices, LayerVisit, expand_model
from tcc.compiler.elaborate.inputs import ModelInputs
from tcc.compiler.ir.graph import Graph
from tcc.dsl.diagnostic import Diagnostic, Span, SpecError
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.syntax import Model

SAMPLING_CPU_SECONDS = 3


@frozen
class Decision:
    """A choice that was reached during elaboration, and the option selected."""

    option_index: int
    option_count: int
    span: Span


@frozen
class Candidate:
    decisions: Mapping[str, Decision]
    graph: Graph | None  # None if there are `diagnostics`, or if the data is unknown
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def choices(self) -> Choices:
        return {path: decision.option_index for path, decision in self.decisions.items()}


def draw_candidate(
    spec: ResolvedSpec,
    model: Model,
    inputs: ModelInputs,
    class_count: int | None,
    rng: Random,
    fixed_choices: Choices = MappingProxyType({}),
    visits: list[LayerVisit] | None = None,
) -> Candidate:
    """Sample a network, taking each option from `fixed_choices` if present, else at random."""
    decisions = {}

    def select_option(path: str, count: int, span: Span) -> int:
        if count == 1:
            return 0
        index = fixed_choices.get(path, -1)
        if not 0 <= index < count:
            index = rng.randrange(count)
        decisions[path] = Decision(index, count, span)
        return index

    try:
        graph = expand_model(spec, model, inputs, class_count, select_option, visits)
    except SpecError as error:
        return Candidate(decisions, None, error.diagnostics)
    return Candidate(decisions, graph)


def has_choices(spec: ResolvedSpec, model: Model) -> bool:
    return bool(draw_candidate(spec, model, None, None, Random(0)).decisions)


def sample_candidates(
    spec: ResolvedSpec,
    model: Model,
    inputs: ModelInputs,
    class_count: int | None,
    count: int,
    seed: int,
) -> Iterator[Candidate]:
    """Yield up to `count` candidates within `SAMPLING_CPU_SECONDS`, or one if without choices."""
    rng, deadline = Random(seed), thread_time() + SAMPLING_CPU_SECONDS
    for _ in range(count):
        candidate = draw_candidate(spec, model, inputs, class_count, rng)
        yield candidate
        if not candidate.decisions or thread_time() > deadline:
            return
