"""One frozen class per section of a spec. A new setting needs a new field, and no new grammar.

Editors show the docstring of a class that a spec can call, such as `sessions` or `adam`.
data_settings.py has the `data` and `unknown` sections.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any, Literal, get_args

from attrs import Attribute, Factory, field, frozen
from attrs.validators import and_, ge, gt, le, lt, optional

from tcc.dsl.data_settings import Data, Unknown
from tcc.dsl.units import BitsPerSecond, Bytes, Hertz, Joules, Limit, Ratio, Seconds, Watts

ClassWeights = Literal["equal", "balanced"] | Mapping[str, float]


def _check_positive_weights(_: object, setting: "Attribute[Any]", value: object) -> None:
    if isinstance(value, Mapping) and not all(weight > 0 for weight in value.values()):
        raise ValueError(f"`{setting.name}` must all be above 0, got {dict(value)}")


@frozen
class Adam:
    """The Adam optimizer. `rate` is the peak (one-cycle) or initial (plateau) learning rate."""

    rate: float | None = field(default=None, validator=optional(gt(0)))
    weight_decay: float | None = field(default=None, validator=optional(ge(0)))


@frozen(kw_only=True)
class Train:
    """Training hyperparameters. None fields are derived from the data size and the model."""

    optimizer: Adam = Adam()
    decay: Literal["one_cycle", "plateau"] = "one_cycle"
    batch: int | None = field(default=None, validator=optional([ge(2), le(65_536)]))
    epochs: int | None = field(default=None, validator=optional([ge(1), le(100_000)]))
    patience: int = field(default=10, validator=ge(1))
    starts: int = field(default=1, validator=[ge(1), le(100)])
    noise: Ratio | None = field(default=None, validator=optional(and_(ge(0.0), le(0.5))))
    input_dropout: Ratio | None = field(default=None, validator=optional(and_(ge(0.0), le(0.5))))
    label_smoothing: Ratio | None = field(default=None, validator=optional(and_(ge(0.0), le(0.5))))
    distill: bool = True  # with `embed` on a table, also train on rows that boosted trees label
    class_weights: ClassWeights = field(default="equal", validator=_check_positive_weights)
    exit_weights: Mapping[str, float] = field(factory=dict, validator=_check_positive_weights)
    seed: int = field(default=0, validator=[ge(0), lt(2**32)])


@frozen(kw_only=True)
class Budget:
    """Limits on a model's cost. The target's flash and RAM sizes always apply as well."""

    params: Limit[int] | None = None
    tensor: Limit[int] | None = None  # the element count of the largest tensor
    macs: Limit[int] | None = None
    flops: Limit[int] | None = None
    flash: Limit[Bytes] | None = None
    ram: Limit[Bytes] | None = None
    latency: Limit[Seconds] | None = None  # checked with the target's margin, as is energy
    energy: Limit[Joules] | None = None


EDGE_CLOUD = "edge-cloud"  # the pseudo-target of a cascade, which is partitioned by tier

Goal = Literal["speed", "size"]
Toolchain = Literal["zig", "gcc"]


@frozen(kw_only=True)
class Build:
    model: str | None = None
    target: str | None = None
    optimize: Goal = "speed"
    toolchain: Toolchain = "zig"


Microcontroller = Literal["cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m7", "cortex-m33"]
Cpu = Literal[Microcontroller, "cortex-a53", "cortex-a72", "cortex-a76", "aarch64", "x86-64"]
Board = Literal["nucleo-f401re", "stm32f746g-disco"]

DSP_CPUS = ("cortex-m4", "cortex-m7", "cortex-m33")
HERTZ_PER_WAIT_STATE = 30e6  # an STM32F4 or F7 needs one wait state for each 30 MHz after the first
MAX_WAIT_STATES = 15
MAX_MEMORY_BYTES = 512 << 20  # the size of a Cortex-M's code region, and of its SRAM region


def compute_min_wait_states(target: "Target") -> int:
    wait_states = ceil(target.clock / HERTZ_PER_WAIT_STATE) - 1 if target.is_microcontroller else 0
    return min(max(wait_states, 0), MAX_WAIT_STATES)


def _get_default_board(target: "Target") -> Board | None:
    return next((board for board in get_args(Board) if board == target.name), None)


def _check_memory(target: "Target", setting: "Attribute[int]", size_bytes: int) -> None:
    if target.is_microcontroller and not 0 < size_bytes <= MAX_MEMORY_BYTES:
        message = f"a microcontroller needs `{setting.name}` in (0, 512 MiB], got {size_bytes:,} B"
        raise ValueError(message)


def _check_dsp(target: "Target", _setting: "Attribute[bool]", dsp: bool) -> None:
    if dsp and target.cpu not in DSP_CPUS:
        raise ValueError(f"`dsp` must be false: a {target.cpu} has no DSP extension")


@frozen(kw_only=True)
class Target:
    name: str
    cpu: Cpu
    clock: Hertz = field(validator=gt(0))
    flash: Bytes = field(default=0, validator=_check_memory)
    ram: Bytes = field(validator=_check_memory)
    power: Watts | None = field(default=None, validator=optional(gt(0)))  # the draw above idle
    wait_states: int = field(
        default=Factory(compute_min_wait_states, takes_self=True),
        validator=[ge(0), le(MAX_WAIT_STATES)],
    )
    margin: float = field(default=1.3, validator=ge(1))  # boards run slower than emulation
    dsp: bool = field(
        default=Factory(lambda target: target.cpu in DSP_CPUS, takes_self=True),
        validator=_check_dsp,
    )
    board: Board | None = Factory(_get_default_board, takes_self=True)  # selects the start-up code

    @property
    def is_microcontroller(self) -> bool:
        return self.cpu in get_args(Microcontroller)

    @property
    def storage_name(self) -> str:
        """The title of a `flash_bytes` figure, which under Linux is the size of the weights."""
        return "flash" if self.is_microcontroller else "weights"


Strategy = Literal["evolve", "paper", "random"]

MAX_SEARCH_SECONDS = 100_000_000
MAX_GENERATIONS = 1_000_000


@frozen(kw_only=True)
class Search:
    """The `search` section. A search stops when `time` or `generations` is reached."""

    model: str | None = None
    strategy: Strategy = "evolve"
    time: Seconds | None = field(default=None, validator=optional([gt(0), le(MAX_SEARCH_SECONDS)]))
    generations: int | None = field(default=None, validator=optional([ge(1), le(MAX_GENERATIONS)]))
    children: int = field(default=10, validator=[ge(1), le(10_000)])  # per generation
    finalists: int = field(default=4, validator=[ge(1), le(100)])  # trained fully and compiled


Objective = Literal["energy", "error", "latency", "offloaded"]


@frozen(kw_only=True)
class Placement:
    """Assigns a tier to a `target` and a `precision`. A microcontroller always uses int8."""

    target: str
    precision: Literal["float32", "int8"] = "float32"


@frozen(kw_only=True)
class DevicePlacement(Placement):
    """The `device` section. `radio` is the power draw while sending or receiving."""

    radio: Watts = field(default=0.7, validator=ge(0))  # nominal, for Wi-Fi
    profile: Path | None = None  # measurements that replace the estimates


@frozen(kw_only=True)
class RemotePlacement(Placement):
    """The `edge` or `cloud` section, including the link from the previous tier."""

    link: BitsPerSecond = field(default=20e6, validator=gt(0))
    delay: Seconds = field(default=0.0, validator=ge(0))  # one way
    send: Literal["int8", "float32", "input"] = "int8"  # the format sent over the link


@frozen(kw_only=True)
class Calibrate:
    method: Literal["temperature", "per_bin"] | None = "temperature"
    bins: int = field(default=10, validator=[ge(2), le(1000)])


@frozen
class Nsga2:
    population: int = field(default=100, validator=[ge(2), le(100_000)])
    generations: int = field(default=100, validator=[ge(1), le(100_000)])
    crossover: Ratio = 0.9
    mutation: Ratio = 0.1


def _check_objectives(_: object, setting: "Attribute[Any]", objectives: Sequence[str]) -> None:
    if not objectives or len(set(objectives)) < len(objectives):
        names = ", ".join(objectives)
        raise ValueError(f"`{setting.name}` needs 1 or more distinct objectives, got [{names}]")


@frozen(kw_only=True)
class Thresholds:
    minimize: tuple[Objective, ...] = field(
        default=("energy", "error"), validator=_check_objectives
    )
    using: Nsga2 = Nsga2()
    # Without a limit, rejecting nearly every event would minimize the error.
    rejected: Limit[Ratio] | None = field(default=Limit(0.1))
    offloaded: Limit[Ratio] | None = None
    sent: Limit[Bytes] | None = None  # from the device, on average over all events
    false_alarms: Limit[Ratio] | None = None
    benign: str | int | None = None  # the class that raises no alarm
    latency: Limit[Seconds] | None = None  # the mean
    pick: Literal["knee", Objective] = "knee"  # selects a point of the Pareto front
    track: bool = field(default=False, metadata={"omit_default": True})  # the limits, at run time


SECTIONS: dict[str, type] = {
    "data": Data,
    "train": Train,
    "budget": Budget,
    "build": Build,
    "target": Target,
    "search": Search,
    "device": DevicePlacement,
    "edge": RemotePlacement,
    "cloud": RemotePlacement,
    "calibrate": Calibrate,
    "thresholds": Thresholds,
    "unknown": Unknown,
}
