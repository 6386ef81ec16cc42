"""Compiles an int8 model with vector kernels for a PC or a server, and calls it through ctypes."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from timeit import repeat

import numpy as np
from numpy.typing import NDArray

from tcc.backends.firmware.shared_library import TranslationUnit, compile_library
from tcc.backends.simd import emit
from tcc.backends.simd.isas import ISAS_BY_NAME, Isa
from tcc.compiler.quantization.model import Int8Model
from tcc.runtime.native.kernels import list_isas, select_isa
from tcc.runtime.native.library import Library, get_address, get_host_platform
from tcc.runtime.native.pool import InstancePool

HOST_SYMBOL = "tcc_model"
# The kernels access tensors through vectors of several types, and are vectorized by hand.
_KERNEL_FLAGS = "-fno-strict-aliasing", "-fno-slp-vectorize", "-Wno-psabi", "-Wno-pass-failed"
_INT8, _ONE_ROW = np.dtype(np.int8), ctypes.c_size_t(1)
_CHUNK_SECONDS = 0.005  # amortizes a thread's overhead, yet balances the load


class _Instance:
    """Holds a copy of the library, whose memory is static, and a single row's arguments."""

    def __init__(self, library: Library, output_bytes: int) -> None:
        instance = library.load_instance()
        self.isa = select_isa(instance, HOST_SYMBOL)
        self.run = instance[HOST_SYMBOL]  # with no `argtypes`, which would double a call's time
        self.run.restype = None
        self.output_row = np.empty((1, output_bytes), np.int8)
        self.output_address = ctypes.c_void_p(self.output_row.ctypes.data)


class HostModel:
    """Runs compiled C on (n, input_bytes) int8 rows, giving (n, output_bytes). Thread-safe."""

    def __init__(
        self, library: Library, input_bytes: int, output_bytes: int, thread_count: int = 0
    ) -> None:
        """Load `HOST_SYMBOL` from `library`. A `thread_count` of 0 uses every core."""
        self._row_shape, self._output_bytes = (1, input_bytes), output_bytes
        self._pool = InstancePool(partial(_Instance, library, output_bytes), thread_count)
        self._idle_instances = self._pool.idle_instances
        self.isa = self._idle_instances[0].isa
        row = np.zeros(self._row_shape, np.int8)
        seconds = min(repeat(lambda: self(row), number=1, repeat=2))
        self._chunk_rows = max(1, round(_CHUNK_SECONDS / seconds))

    def __call__(self, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
        if inputs.shape != self._row_shape or inputs.dtype is not _INT8:
            return self._run_batch(inputs)
        # A small model takes a microsecond, so a single row avoids every step that it can.
        try:
            instance = self._idle_instances.pop()
        except IndexError:
            instance = self._pool.load_instance()
        instance.run(inputs.tobytes(), instance.output_address, _ONE_ROW)
        outputs = instance.output_row.copy()
        self._idle_instances.append(instance)
        return outputs

    def _run_batch(self, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
        input_bytes = self._row_shape[1]
        if inputs.dtype != np.int8 or inputs.size != len(inputs) * input_bytes:
            actual = f"{inputs.dtype} of shape {inputs.shape}"
            raise ValueError(f"`inputs` must be rows of {input_bytes} int8, got {actual}")
        outputs = np.empty((len(inputs), self._output_bytes), np.int8)

        def run_rows(instance: _Instance, start: int, end: int) -> None:
            # NumPy's `.ctypes` attribute is slower than a small model.
            output_address = ctypes.c_void_p(get_address(outputs[start:end]))
            instance.run(inputs[start:end].tobytes(), output_address, ctypes.c_size_t(end - start))

        self._pool.run_chunks(run_rows, len(inputs), len(inputs) // self._chunk_rows)
        return outputs


def compile_host_model(model: Int8Model, thread_count: int = 0) -> HostModel:
    platform, graph = get_host_platform(), model.graph
    units = generate_model_units(model, HOST_SYMBOL, platform, [detect_host_isa()])
    library = Library(compile_library(units, platform))
    return HostModel(library, graph.input.size, graph.shapes[graph.output].size, thread_count)


def generate_model_units(
    model: Int8Model, symbol: str, platform: str, isas: Sequence[str] | None = None
) -> list[TranslationUnit]:
    """Return the units that export `symbol(inputs, outputs, count)`, and its `select_isa`.

    `isas` defaults to every instruction set of `platform`. Only the last unit depends on `model`.
    """
    isas = isas or list_isas(platform)
    model_unit = _create_unit("model.c", emit.emit_model(model, symbol, platform, isas))
    variants = [ISAS_BY_NAME[name] for name in isas]
    variants += [isa.saturating_variant for isa in variants if isa.saturating_variant]
    return [create_cpu_unit(), *map(_create_kernel_unit, variants), model_unit]


def detect_host_isa() -> str:
    """Return this machine's best instruction set, up to `TCC_ISA`."""
    return select_isa(_load_cpu_detection(), "tcc_cpu")


@cache
def _load_cpu_detection() -> ctypes.CDLL:
    return Library(compile_library([create_cpu_unit()], get_host_platform())).load_instance()


def create_cpu_unit() -> TranslationUnit:
    """Return the unit that exports `tcc_cpu_select_isa`."""
    return _create_unit("cpu.c", emit.emit_cpu_detection())


def _create_kernel_unit(isa: Isa) -> TranslationUnit:
    flags = f"-DISA_{isa.name.upper()}", *_KERNEL_FLAGS, *isa.flags
    return _create_unit("kernels.c", emit.emit_kernels(isa), flags)


def _create_unit(name: str, code: str, flags: tuple[str, ...] = ()) -> TranslationUnit:
    return TranslationUnit(name, {name: code, "layers.h": emit.emit_header()}, flags)
