"""Samples and mutates the networks of a search space that fit the budget."""

import re
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from hashlib import sha256
from math import ceil
from random import Random
from time import monotonic

from attrs import Factory, define, frozen

from tcc.compiler.analysis.budget import ResourceUsage
from tcc.compiler.analysis.cost import Usage
from tcc.compiler.elaborate.expand import Choices
from tcc.compiler.elaborate.inputs import ModelInputs
from tcc.compiler.elaborate.space import Candidate, draw_candidate
from tcc.compiler.ir.graph import Graph
from tcc.dsl.diagnostic import Diagnostic, SpecError
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.syntax import Model
from tcc.runtime.errors import TccError
from tcc.runtime.stored_names import format_stored_repr

_COUNT_PATH = re.compile(r"(.*/\d+)/count")  # the path of a repeat's iteration count
_BRANCH_LINE_PATH = re.compile(r".*/<(concat|input)>/\d+")
MAX_SAMPLE_ATTEMPTS = 1000  # fails once in 23,000 times if 1% of the space is feasible
MAX_DESCENT_STEPS = 1000
MAX_CACHED_COSTS = 20_000
CostFunction = Callable[[Graph], tuple[Usage, Sequence[ResourceUsage]]]  # may raise SpecError
Proposal = Callable[[], Choices]  # omitted choices are sampled at random


def mutate_block(parent: Candidate, rng: Random) -> Choices:
    """Return the choices of `parent` with one block added, removed or resampled (Chehade et al.).

    A block is one iteration of a `repeat`. A line outside any `repeat` can only be resampled.
    """
    mutations = [resize_repeat(parent, delta, rng) for delta in (1, -1)]
    if parent.decisions:
        blocks = {path: _get_block_path(parent, path) for path in parent.decisions}
        block = rng.choice(list(dict.fromkeys(blocks.values())))
        choices = parent.choices
        mutations.append({path: choices[path] for path in choices if blocks[path] != block})
    return rng.choice([mutation for mutation in mutations if mutation is not None] or [{}])


def perturb_choices(parent: Candidate, rng: Random) -> Choices:
    """Return the choices of `parent` with one to three changed, mostly to nearby options."""
    choices = dict(parent.choices)  # changing several lets one layer's saving pay for another
    for path in rng.sample(list(choices), min(len(choices), rng.choice((1, 2, 2, 3)))):
        count, old_index = parent.decisions[path].option_count, parent.decisions[path].option_index
        radius = ceil((count / 4) ** rng.random()) if count > 4 else count
        neighbours = range(max(0, old_index - radius), min(count, old_index + radius + 1))
        choices[path] = rng.choice([option for option in neighbours if option != old_index])
    return choices


def recombine_choices(parent_a: Candidate, parent_b: Candidate, rng: Random) -> Choices:
    """Apply uniform crossover: take each line's choices from one of the two parents."""
    lines = dict.fromkeys(map(_get_line_path, [*parent_a.decisions, *parent_b.decisions]))
    sources = {line: rng.choice((parent_a, parent_b)) for line in lines}
    return {
        path: option
        for parent in (parent_a, parent_b)
        for path, option in parent.choices.items()
        if sources[_get_line_path(path)] is parent
    }


def resize_repeat(parent: Candidate, delta: int, rng: Random) -> Choices | None:
    """Return choices with `delta` added to a random repeat's count, or None if impossible."""
    repeat_paths = [
        match[1]
        for path, count in parent.decisions.items()
        if (match := _COUNT_PATH.fullmatch(path))
        and 0 <= count.option_index + delta < count.option_count
    ]
    if not repeat_paths:
        return None
    repeat = rng.choice(repeat_paths)
    iterations = {path: _parse_iteration(repeat, path) for path in parent.decisions}
    length = 1 + max((index for index in iterations.values() if index is not None), default=-1)
    index = rng.randrange(max(1, length + (delta > 0)))
    choices = {}
    for path, option in parent.choices.items():
        if (iteration := iterations[path]) is None or iteration < index:
            choices[path] = option
        elif delta > 0 or iteration > index:
            new_path = path.replace(f"{repeat}/{iteration}/", f"{repeat}/{iteration + delta}/", 1)
            choices[new_path] = option
    choices[f"{repeat}/count"] += delta
    return choices


def _parse_iteration(repeat: str, path: str) -> int | None:
    match = re.match(rf"{re.escape(repeat)}/(\d+)/", path)
    return int(match[1]) if match else None


def _get_block_path(parent: Candidate, path: str) -> str:
    for count_path in reversed(list(parent.decisions)):  # an inner repeat comes after its outer one
        match = _COUNT_PATH.fullmatch(count_path)
        if match and (iteration := _parse_iteration(match[1], path)) is not None:
            return f"{match[1]}/{iteration}"
    return path if _COUNT_PATH.fullmatch(path) else _get_line_path(path)


def _get_line_path(path: str) -> str:
    """Return the path of the statement: of the innermost `concat` or `input`, or of the model."""
    match = _BRANCH_LINE_PATH.match(path)
    return match[0] if match else "/".join(path.split("/")[:2])


@frozen
class Architecture:
    """A sampled network with its graph and its estimated usage."""

    candidate: Candidate
    graph: Graph
    usage: Usage
    excess: float | None  # the sum of the relative budget overruns, or None if it fits

    @cached_property
    def key(self) -> str:
        return compute_graph_key(self.graph)


def compute_graph_key(graph: Graph) -> str:
    """Return a hash that is equal for equal graphs, whichever choices produced them."""
    return sha256(format_stored_repr(graph).encode()).hexdigest()[:16]


@define
class SearchSpace:
    """Samples networks from `model` and estimates their cost, until the `monotonic` `deadline`."""

    spec: ResolvedSpec
    model: Model
    inputs: ModelInputs
    class_count: int
    compute_cost: CostFunction
    deadline: float = float("inf")
    nearest: Architecture | None = None  # the sampled network with the least excess
    diagnostics: tuple[Diagnostic, ...] = ()  # the errors of an invalid sample
    _costs: dict[str, tuple[Usage, float | None]] = Factory(dict)

    def build_network(self, choices: Choices, rng: Random) -> Architecture | None:
        """Return the network of `choices`, or None if it is invalid or unsupported."""
        sizes = self.inputs, self.class_count
        candidate = draw_candidate(self.spec, self.model, *sizes, rng, choices)
        if (graph := candidate.graph) is None:
            self.diagnostics = self.diagnostics or candidate.diagnostics
            return None
        try:
            network = Architecture(candidate, graph, *self._compute_cached_cost(graph))
        except SpecError as error:
            self.diagnostics = error.diagnostics
            return None
        if self.nearest is None or _get_excess(network) < _get_excess(self.nearest):
            self.nearest = network
        return network

    def rebuild_network(self, choices: Choices) -> Architecture:
        """Return a previously sampled network from its complete `choices`."""
        network = self.build_network(choices, Random(0))
        if network is None:
            raise TccError(f"cannot rebuild the journal's network {choices}: choose another --out")
        return network

    def sample_feasible(
        self,
        propose: Proposal,
        seen_keys: Container[str],
        rng: Random,
        max_attempts: int = MAX_SAMPLE_ATTEMPTS,
    ) -> Architecture | None:
        """Return the first proposed network that fits and is not in `seen_keys`, or None."""
        for _ in range(max_attempts):
            if monotonic() > self.deadline:
                break
            network = self.build_network(propose(), rng)
            if network and network.excess is None and network.key not in seen_keys:
                return network
        return None

    def find_feasible(self, seen_keys: Container[str], rng: Random) -> Architecture | None:
        """Return a new network that fits, by random sampling and then local search, or None."""
        if network := self.sample_feasible(dict, seen_keys, rng):
            return network
        incumbent: Architecture | None = None
        for _ in range(MAX_DESCENT_STEPS):
            if monotonic() > self.deadline:
                break
            choices = perturb_choices(incumbent.candidate, rng) if incumbent else {}
            network = self.build_network(choices, rng)
            if network and network.excess is None and network.key not in seen_keys:
                return network
            if network and (incumbent is None or _get_excess(network) <= _get_excess(incumbent)):
                incumbent = network
        return None

    def _compute_cached_cost(self, graph: Graph) -> tuple[Usage, float | None]:
        if (key := compute_graph_key(graph)) not in self._costs:
            if len(self._costs) >= MAX_CACHED_COSTS:
                self._costs.clear()
            usage, resources = self.compute_cost(graph)
            overruns = (resource for resource in resources if not resource.fits)
            excesses = [resource.amount / (resource.limit.value or 1) - 1 for resource in overruns]
            self._costs[key] = usage, sum(excesses) if excesses else None
        return self._costs[key]


def _get_excess(network: Architecture) -> float:
    return -1.0 if network.excess is None else network.excess
