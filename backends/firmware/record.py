"""The manifest's record of compiled firmware. Attribute names are the keys of manifest.json."""

from attrs import field, frozen

from tcc.compiler.analysis.budget import ReservedMemory
from tcc.compiler.analysis.cost import Arena, Footprint, Usage
from tcc.compiler.quantization.model import Quantization
from tcc.dsl.settings import Goal, Target, Toolchain


@frozen(kw_only=True)
class Measurements:
    """Holds the linked code's cost. `basis` is "emulated" or "estimated"; `method` explains it."""

    cycles: int  # the worst case, with a table's preprocessing
    mean_cycles: float | None  # on held-out inputs
    latency_seconds: float
    energy_joules: float | None
    flash_bytes: int  # of the model alone
    ram_bytes: int  # static memory and stack
    stack_bytes: int
    layers: dict[str, Usage]  # measured cycles, and planned memory
    front_end: Usage  # the session extractor, or a table's preprocessing
    firmware: Usage | None  # all that is flashed; None if tcc has no start-up code for the chip
    verified_inputs: int
    basis: str
    method: str
    notes: tuple[str, ...]
    arenas: tuple[Arena, ...] = ()  # one for each subgraph

    @property
    def footprint(self) -> Footprint:
        return Footprint(Usage(self.cycles, self.flash_bytes, self.ram_bytes), self.layers)

    @property
    def reserved(self) -> ReservedMemory:
        if self.firmware is None:
            return ReservedMemory(self.front_end)
        flash_bytes = self.firmware.flash_bytes - self.flash_bytes - self.front_end.flash_bytes
        ram_bytes = self.firmware.ram_bytes - self.ram_bytes - self.front_end.ram_bytes
        return ReservedMemory(self.front_end, Usage(0, flash_bytes, ram_bytes))


@frozen(kw_only=True)
class SubgraphLayout:
    """Records, by tensor name, how the .tflite files of a cascade's firmware are connected."""

    ends: tuple[tuple[str, str], ...]  # the input and the output of each subgraph
    exits: dict[str, str]
    handoff: str | None


@frozen(kw_only=True, slots=False)
class FirmwareRecord:
    """Describes compiled firmware. In a cascade, `measured` is for an event with no early exit."""

    entry: str
    input_bytes: int
    output_bytes: int
    input: Quantization
    target: Target
    toolchain: Toolchain
    measured: Measurements
    # Stored only for a firmware build:
    prefix: str = ""
    output: Quantization | None = None
    optimize: Goal = "speed"
    functions: dict[str, str] = field(factory=dict)  # the layer of each C function
    # Stored only for a cascade:
    slots: int = 0  # in the session extractor's table
    pieces: SubgraphLayout | None = None
    seconds: tuple[float, ...] = ()  # the mean time that each exit adds, and then the hand-off's
