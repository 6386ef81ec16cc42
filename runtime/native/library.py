"""Loads a build's shared library."""

import _ctypes
import ctypes
import os
import platform
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import field, frozen

from tcc.runtime.artifact.manifest import FEATURES_FILE, Artifact, Manifest
from tcc.runtime.errors import TccError
from tcc.runtime.inference.unknown import DETECTOR_FILE

X86_64_LINUX, AARCH64_LINUX = "x86_64-linux", "aarch64-linux"
ABI_VERSION = 2  # raise it with any change to a library's exports, or to the layout of their data


@frozen(eq=False)
class Library:
    """Holds the bytes of a shared library for this machine."""

    data: bytes = field(repr=False)

    def load_instance(self) -> ctypes.CDLL:
        """Load a private copy. Its state is static, so each thread or table needs its own."""
        if sys.platform != "linux":
            from tempfile import TemporaryDirectory

            with TemporaryDirectory() as directory:
                (path := Path(directory, "library.so")).write_bytes(self.data)
                return ctypes.CDLL(str(path))
        # A file in memory needs no writable directory that also permits execution.
        descriptor = os.memfd_create("tcc-library")
        try:
            (path := Path(f"/proc/self/fd/{descriptor}")).write_bytes(self.data)
            instance = ctypes.CDLL(str(path))
        except OSError as error:
            os.close(descriptor)
            reason = error.strerror or error
            raise TccError(f"cannot load the shared library through {path}: {reason}") from None
        weakref.finalize(instance, _unload_instance, instance._handle, descriptor).atexit = False
        return instance


LibraryCompiler = Callable[[Artifact], Library]


def read_library(artifact: Artifact, compile_library: LibraryCompiler | None = None) -> Library:
    """Return the build's library for this machine, from `compile_library` if it stores none."""
    if library := read_stored_library(artifact):
        return library
    if compile_library:
        return compile_library(artifact)
    host, libraries = get_host_platform(), artifact.manifest.libraries
    if stored := libraries.get(host):
        raise TccError(
            f"{artifact.folder} has a library with ABI version {stored.abi_version}, and this "
            f"runtime needs {ABI_VERSION}: start the build with its own run.sh"
        )
    available = f"only for {' and '.join(libraries)}" if libraries else "nor for any other"
    raise TccError(
        f"{artifact.folder} has no library for this platform, {host} ({available}): build it for "
        "a target with this CPU, or use the full install of tcc, which compiles one"
    )


def read_stored_library(artifact: Artifact) -> Library | None:
    """Return the stored library for this machine's platform and `ABI_VERSION`, if there is one."""
    stored = artifact.manifest.libraries.get(get_host_platform())
    is_usable = stored and stored.abi_version == ABI_VERSION
    return Library(artifact.read_file(stored.file)) if stored and is_usable else None


def list_library_inputs(manifest: Manifest) -> tuple[str, ...]:
    """Name the files that determine a library. A cascade's device.onnx has its whole int8 tier."""
    return FEATURES_FILE, DETECTOR_FILE, manifest.tiers[0].model


def get_host_platform() -> str:
    """Return this machine's architecture and system, as in `X86_64_LINUX`."""
    return f"{platform.machine().replace('arm64', 'aarch64')}-{sys.platform}"


def get_address(buffer: Any) -> int:
    """Return the address of a writable, contiguous `buffer`, or 0 if it is empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if len(buffer) else 0


def _unload_instance(handle: int, descriptor: int) -> None:
    """Close `descriptor` last, since the dynamic linker identifies a library by its path."""
    _ctypes.dlclose(handle)
    os.close(descriptor)
