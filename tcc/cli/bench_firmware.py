"""`tcc bench` for a single model. It is a separate module because it imports the emulator."""

from pathlib import Path
from statistics import mean

from rich.text import Text

from tcc.cli.output import Blocks, create_table, create_text, print_blocks, print_json
from tcc.pipeline import benchmark
from tcc.pipeline.builds import load_build
from tcc.report.formatting import format_time
from tcc.runtime.extras import format_install_command


def run_benchmark(build: Path, input_path: Path | None, port: str | None, as_json: bool) -> None:
    result = benchmark.benchmark_build(load_build(build), input_path, port)
    if as_json:
        print_json(result)
    else:
        print_blocks(_format_benchmark(result))


def _format_benchmark(result: benchmark.Benchmark) -> Blocks:
    yield create_text(f"{result.name}, for {result.target}", "bold")
    yield f"Inputs: {result.inputs}."
    if result.emulated:
        yield from ("", *_format_layer_cycles(result.emulated))
        if result.board:
            yield from ("", _describe_board_timing(result.board, result.emulated))
    yield from ("", *_format_host_timing(result.host, result.isa))


def _format_layer_cycles(timing: benchmark.EmulatedTiming) -> Blocks:
    def format_row(name: str, cycles: int, with_fraction: bool = True) -> list[str]:
        fraction = f"{cycles / timing.mean_cycles:.1%}" if with_fraction else ""
        return [name, f"{cycles:,}", format_time(cycles / timing.clock_hz), fraction]

    rows = [format_row(name, cycles) for name, cycles in timing.layers.items()]
    rows.append(format_row("between layers", timing.mean_cycles - sum(timing.layers.values())))
    rows.append(format_row("mean", timing.mean_cycles, with_fraction=False))
    rows.append(format_row("slowest", timing.max_cycles, with_fraction=False))
    yield create_table(["Layer", f"Cycles ({timing.basis})", "Time", "Share"], rows)
    yield create_text(f"Cycles are from {timing.method}.", "dim")


def _describe_board_timing(board: benchmark.BoardTiming, baseline: benchmark.EmulatedTiming) -> str:
    prefix = f"The board runs at {board.clock_hz / 1e6:g} MHz, and its outputs are exact."
    if not board.cycles:
        return f"{prefix} Its cycle counter does not run."
    cycles = mean(board.cycles)
    return (
        f"{prefix} It took {cycles:,.0f} cycles ({format_time(cycles / board.clock_hz)}) "
        f"on average, {cycles / baseline.mean_cycles:.2f}x the {baseline.basis} figure."
    )


def _format_host_timing(host: benchmark.HostTiming, isa: str) -> Blocks:
    def format_row(name: str, seconds: float) -> list[str]:
        return [name, format_time(seconds), f"{1 / seconds:,.0f}"]

    missing_litert = ["LiteRT is not installed", "", ""]
    rows = [
        format_row("tcc, one input a call", host.single),
        format_row("LiteRT, one input a call", host.litert) if host.litert else missing_litert,
        format_row("tcc, batches on all cores", host.batched),
    ]
    yield create_table([f"On this machine ({isa})", "Wall time", "Inputs a second"], rows)
    if not host.litert:  # the command is not wrapped, so that it can be copied
        yield Text(f"For LiteRT: {format_install_command('ai-edge-litert')}", overflow="ignore")
