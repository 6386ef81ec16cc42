"""Compiles a build's shared library for one platform."""

from tcc.backends.firmware.program import FirmwareProgram
from tcc.backends.firmware.shared_library import compile_library
from tcc.backends.linux.inputs import generate_scaler_unit
from tcc.backends.linux.library import generate_agent_units
from tcc.backends.linux.tier import generate_tier_units
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.flow_statistics import FlowFeatures


def compile_agent_library(
    features: Features | None, device: FirmwareProgram | bytes, platform: str
) -> bytes:
    """Return the library for `platform`. `device` is the int8 tier, or else an ONNX graph."""
    units = generate_agent_units(features.extractor if features else None)
    if isinstance(device, FirmwareProgram):
        units += generate_tier_units(device, platform)
    elif isinstance(features, FlowFeatures):  # other tables take longer to parse than to scale
        from tcc.backends.onnx.network import extract_network

        units.append(generate_scaler_unit(features, extract_network(device, features.input_length)))
    return compile_library(units, platform)
