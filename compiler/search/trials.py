"""Trials: their records, ranking and formatting. A trial trains one network at one fidelity."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Literal, get_args

from attrs import field, frozen

from tcc.compiler.analysis.cost import Usage, compute_energy_joules, compute_latency_seconds
from tcc.compiler.ir.graph import Graph
from tcc.compiler.search.space import Architecture
from tcc.dsl.settings import Target
from tcc.dsl.units import Dimension, format_quantity

# A final run is a full one, quantised and compiled. Only stored journals have longer runs.
Fidelity = Literal["short", "longer", "full", "final"]
FIDELITIES: tuple[Fidelity, ...] = get_args(Fidelity)

LOSS_WEIGHT = 0.05
SHORT_EPOCH_FRACTION = 0.1  # of a full run's epochs
ID_LENGTH = 6

Checkpoint = object  # a full run's trained model, which only the trial function reads


@frozen
class Trial:
    network: Architecture
    fidelity: Fidelity
    generation: int
    index: int  # its position within the generation
    epochs: int | None = None  # replaces the spec's `train.epochs`
    max_seconds: float | None = None  # for training, which gets fewer epochs if it needs longer

    @property
    def model_key(self) -> str:
        return self.network.key + _format_epochs_suffix(self.epochs)

    @property
    def name(self) -> str:
        return f"{self.model_key}-{self.fidelity}"


@frozen
class TrialTask:
    """The part of a trial that is sent to a worker. With a `checkpoint`, it needs no training."""

    graph: Graph
    fidelity: Fidelity
    epochs: int | None = None
    max_seconds: float | None = None
    checkpoint: Checkpoint | None = field(default=None, repr=False)


@frozen(kw_only=True)
class OperatingMetrics:
    """A cascade's metrics at its thresholds, as means over all events."""

    joules: float  # the device's, with its radio
    seconds: float
    offloaded: float
    rejected: float
    sent_bytes: float


@frozen(kw_only=True)
class TrialOutcome:
    """A trial's validation metrics. A final run has int8 accuracy and measured usage."""

    accuracy: float = 0.0
    loss: float = 0.0
    seconds: float = 0.0
    epoch_seconds: float = 0.0  # 0 if the trained model came from the cache or a checkpoint
    epochs: int | None = None  # None if it trained for `default_epochs`
    default_epochs: int = 0  # under the spec's `train` settings, or 0 if unknown
    measured: Usage | None = None
    operation: OperatingMetrics | None = None  # of a cascade, whose accuracy is on accepted events
    failure: str | None = None
    over_budget: bool = False  # once compiled
    # A cascade is ranked on all validation rows, and reported on those not seen in training.
    unseen_accuracy: float | None = None  # None if no validation row repeats a training row


@frozen(kw_only=True)
class TrialRecord:
    key: str
    depth: Fidelity
    generation: int
    index: int = field(metadata={"key": "place"})
    choices: dict[str, int]
    layers: str
    estimated: Usage
    outcome: TrialOutcome
    includes_preprocessing: bool = False  # version 0.1.0 omitted a table's preprocessing

    @property
    def epochs(self) -> int | None:
        """The `train.epochs` of this trial's spec, or None if it is that of the search space."""
        return None if self.is_partial else self.outcome.epochs

    @property
    def epoch_ratio(self) -> float:
        """The ratio of `epochs` to the default."""
        default_epochs = self.outcome.default_epochs
        return self.epochs / default_epochs if self.epochs and default_epochs else 1.0

    @property
    def model_key(self) -> str:
        """The identity of a network and its training settings, shared by all its fidelities."""
        return self.key + _format_epochs_suffix(self.epochs)

    @property
    def id(self) -> str:
        """The short form of `model_key`, which names the model in tables and its spec file."""
        return self.key[:ID_LENGTH] + _format_epochs_suffix(self.epochs)

    @property
    def name(self) -> str:
        return f"{self.model_key}-{self.depth}"

    @property
    def is_partial(self) -> bool:
        return self.depth in ("short", "longer")

    @property
    def is_final(self) -> bool:
        return self.depth == "final"

    @property
    def usage(self) -> Usage:
        return self.outcome.measured or self.estimated

    @property
    def cost(self) -> float:
        """The cost objective of the Pareto front: cycles, or a cascade's joules."""
        return self.outcome.operation.joules if self.outcome.operation else self.usage.cycles

    @property
    def score(self) -> float:
        """The accuracy, minus a loss term that separates partial runs of similar accuracy."""
        return self.outcome.accuracy - LOSS_WEIGHT * self.outcome.loss * self.is_partial


History = Sequence[TrialRecord]
TrialResult = tuple[TrialOutcome, Checkpoint | None]


def _format_epochs_suffix(epochs: int | None) -> str:
    return f"-e{epochs}" if epochs else ""


def sort_by_proposal(records: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Return `records` in the order of proposal, regardless of the order of completion."""
    return sorted(records, key=attrgetter("is_final", "generation", "index", "model_key"))


def rank_records(history: History, fidelity: Fidelity) -> list[TrialRecord]:
    """Return the successful trials at `fidelity`, by descending score."""
    records = (record for record in sort_by_proposal(history) if record.depth == fidelity)
    successes = (record for record in records if not record.outcome.failure)
    return sorted(successes, key=lambda record: -record.score)


def select_highest_fidelity(history: History) -> dict[str, TrialRecord]:
    """Return each model's highest-fidelity trial by `model_key`, in the order of proposal."""
    records: dict[str, TrialRecord] = {}
    for record in sort_by_proposal(history):
        stored = records.get(record.model_key, record)
        if FIDELITIES.index(record.depth) >= FIDELITIES.index(stored.depth):
            records[record.model_key] = record
    return records


def list_trial_columns(record: TrialRecord, target: Target) -> tuple[str, ...]:
    costs = ("energy", "offloaded", "sent") if record.outcome.operation else ("latency", "energy")
    return "id", "run", "accuracy", *costs, target.storage_name, "RAM"


def get_cost_objective(record: TrialRecord, target: Target) -> tuple[str, float, Dimension]:
    """Return the name, value and dimension of the Pareto front's cost objective."""
    if operation := record.outcome.operation:
        return "energy", operation.joules, Dimension.ENERGY
    return "latency", compute_latency_seconds(record.usage.cycles, target), Dimension.TIME


def format_trial_cells(record: TrialRecord, target: Target) -> tuple[str, ...]:
    usage, energy = record.usage, compute_energy_joules(record.usage.cycles, target)
    costs = [format_quantity(*get_cost_objective(record, target)[1:])]
    if operation := record.outcome.operation:
        costs += [f"{operation.offloaded:.1%}", f"{operation.sent_bytes:.1f} B"]
    else:
        costs.append(format_quantity(energy, Dimension.ENERGY) if energy else "-")
    sizes = [format_quantity(size, Dimension.SIZE) for size in (usage.flash_bytes, usage.ram_bytes)]
    return record.id, record.depth, f"{record.outcome.accuracy:.2%}", *costs, *sizes


def describe_trial(record: TrialRecord, target: Target) -> str:
    cost = format_quantity(*get_cost_objective(record, target)[1:])
    accuracy = f"{record.outcome.accuracy:.2%} on validation data"
    if (unseen_rate := record.outcome.unseen_accuracy) is not None:
        total_rate = record.outcome.accuracy
        accuracy = f"{unseen_rate:.2%} on unseen validation data ({total_rate:.2%} with repeats)"
    if operation := record.outcome.operation:
        run = "once split" if record.is_final else f"after a {record.depth} run"
        event_cost = f"{cost} and {operation.sent_bytes:.1f} B sent per event"
        return f"{accuracy} {run}, with {operation.rejected:.1%} rejected; {event_cost}"
    if record.is_final:
        return f"{accuracy} in int8, {cost} once compiled"
    return f"{accuracy} after a {record.depth} run, {cost} by estimate"
