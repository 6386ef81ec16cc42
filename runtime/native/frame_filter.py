"""Applies a filter expression to the frames of a file or a pipe."""

import ctypes
from ctypes import c_int64, c_void_p

import numpy as np
from attrs import evolve

from tcc.runtime.native.library import get_address
from tcc.runtime.traffic import bpf
from tcc.runtime.traffic.frames import Frames


class FrameFilter:
    """Keeps the frames that match `expression`, which it compiles once for each link type."""

    def __init__(self, instance: ctypes.CDLL, expression: str) -> None:
        self._filter_frames, self._expression = instance["tcc_filter_frames"], expression
        self._filter_frames.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_void_p]
        self._filter_frames.restype = c_int64
        self._interpreter = ctypes.cast(bpf.load_libpcap().pcap_offline_filter, c_void_p)
        self._programs: dict[int, tuple[int, ctypes.Array[ctypes.c_char]]] = {}

    def select_frames(self, frames: Frames) -> Frames:
        """Return the matching frames. It overwrites the records of `frames`."""
        records, links = frames.records, frames.records["link"]
        is_uniform = not (links[1:] != links[:1]).any()
        for link in (links[:1] if is_uniform else np.unique(links)).tolist():
            if link not in self._programs:
                program = bpf.compile_file_filter(self._expression, link)
                self._programs[link] = len(program), bpf.encode_program(program)
            instruction_count, code = self._programs[link]
            descriptor = bpf.ProgramDescriptor(instruction_count, ctypes.addressof(code))
            batch = get_address(frames.data), get_address(records), len(records)
            count = self._filter_frames(*batch, link, self._interpreter, ctypes.byref(descriptor))
            records = records[:count]
        return evolve(frames, records=records)
