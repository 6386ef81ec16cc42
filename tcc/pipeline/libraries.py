"""The stage that compiles a build's shared libraries, from its manifest and its files."""

from collections.abc import Callable
from importlib.metadata import version

from attrs import evolve

from tcc.dsl.settings import Target
from tcc.pipeline.builds import load_device_program
from tcc.pipeline.manifest import BuildManifest
from tcc.pipeline.runner import ProgressCallback, StageRunner
from tcc.runtime.artifact.manifest import FEATURES_FILE, Files, StoredLibrary
from tcc.runtime.artifact.runtime_wheel import create_runtime_files
from tcc.runtime.inputs.features import Features, deserialize_features
from tcc.runtime.native.library import (
    AARCH64_LINUX,
    ABI_VERSION,
    X86_64_LINUX,
    Library,
    get_host_platform,
    list_library_inputs,
)

FileReader = Callable[[str], bytes]


def run_library_stage(
    manifest: BuildManifest, files: Files, runner: StageRunner
) -> tuple[BuildManifest, Files]:
    """Return the build with its libraries and the light runtime, unless it is only firmware."""
    if not (platforms := _list_platforms(manifest)):
        return manifest, files

    def compile_libraries(_: ProgressCallback) -> tuple[Files, tuple[StoredLibrary, ...]]:
        results = [_compile_verified_library(manifest, files, item) for item in platforms]
        return {record.file: data for data, record in results}, tuple(item for _, item in results)

    sources = (files.get(name) for name in list_library_inputs(manifest))
    key = platforms, get_host_platform(), version("ziglang"), *sources
    result = runner.run_cached("library", key, tuple[StoredLibrary, ...], compile_libraries)
    manifest = evolve(manifest, libraries=dict(zip(platforms, result.record, strict=True)))
    if (firmware := manifest.firmware) and not firmware.target.is_microcontroller:
        input_count = manifest.libraries[get_target_platform(firmware.target)].verified_inputs
        measured = evolve(firmware.measured, verified_inputs=input_count)
        manifest = evolve(manifest, firmware=evolve(firmware, measured=measured))
    return manifest, files | result.files | create_runtime_files()


def compile_build_library(manifest: BuildManifest, read_file: FileReader, platform: str) -> bytes:
    from tcc.backends.linux.build import compile_agent_library

    features = _read_features(manifest, read_file)
    program = load_device_program(manifest, features, read_file)
    return compile_agent_library(features, program or read_file(manifest.tiers[0].model), platform)


def get_target_platform(target: Target) -> str:
    return X86_64_LINUX if target.cpu == "x86-64" else AARCH64_LINUX


def _list_platforms(manifest: BuildManifest) -> tuple[str, ...]:
    if manifest.is_cascade:  # its directory runs on any machine
        return X86_64_LINUX, AARCH64_LINUX
    assert manifest.firmware
    target = manifest.firmware.target
    return () if target.is_microcontroller else (get_target_platform(target),)


def _compile_verified_library(
    manifest: BuildManifest, files: Files, platform: str
) -> tuple[bytes, StoredLibrary]:
    data, host = compile_build_library(manifest, files.__getitem__, platform), get_host_platform()
    record = StoredLibrary(file=f"libtcc-{platform}.so", abi_version=ABI_VERSION)
    if not manifest.tiers[0].is_compiled:
        return data, evolve(record, note="it has no int8 tier to verify")
    if platform != host:
        return data, evolve(record, note=f"it was built on {host}, which cannot run it")
    from tcc.backends.linux.verify import verify_library

    features = _read_features(manifest, files.__getitem__)
    program = load_device_program(manifest, features, files.__getitem__)
    assert program
    return data, evolve(record, verified_inputs=verify_library(Library(data), program))


def _read_features(manifest: BuildManifest, read_file: FileReader) -> Features | None:
    """Return the build's features. A build from a .tflite file has none."""
    return deserialize_features(read_file(FEATURES_FILE).decode()) if manifest.audit else None
