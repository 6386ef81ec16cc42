"""The compile stage for a Linux target. The library is compiled later, from the finished build."""

from attrs import asdict

from tcc.backends.firmware.preprocessing import generate_preprocessing
from tcc.backends.firmware.program import FirmwareProgram
from tcc.backends.firmware.project import is_library_file
from tcc.backends.firmware.record import FirmwareRecord, Measurements
from tcc.backends.firmware.tier import create_record, generate_program_sources
from tcc.compiler.analysis.budget import TargetEstimate
from tcc.compiler.analysis.cost import (
    PREPROCESSING,
    Usage,
    compute_energy_joules,
    compute_latency_seconds,
)
from tcc.runtime.artifact.manifest import Files
from tcc.runtime.inputs.table_columns import ColumnFeatures


def generate_linux_program(
    program: FirmwareProgram, estimate: TargetEstimate
) -> tuple[Files, FirmwareRecord]:
    """Return a single model's C for the user's own programs, and a record of `estimate`."""
    model, sources, _ = generate_program_sources(program)
    files = {} if program.layout else dict(sources.files)
    if files and isinstance(program.features, ColumnFeatures):
        files |= generate_preprocessing(sources.prefix, program.features, model.input).files
    total, layers = estimate.footprint.total, dict(estimate.footprint.layers)
    measurements = Measurements(
        **asdict(total),
        mean_cycles=None,
        latency_seconds=compute_latency_seconds(total.cycles, program.target),
        energy_joules=compute_energy_joules(total.cycles, program.target),
        stack_bytes=0,
        layers=layers,
        front_end=layers.get(PREPROCESSING, Usage()),
        firmware=None,
        verified_inputs=0,
        basis="estimated",
        method=estimate.method,
        notes=(),
    )
    c_files = {name: text.encode() for name, text in files.items() if is_library_file(name)}
    return c_files, create_record(program, sources, measurements)
