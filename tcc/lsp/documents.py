"""The cached analysis of a spec that is open in an editor, including unsaved changes."""

from pathlib import Path

from attrs import define, frozen

from tcc.compiler.analysis.signature import ModelSignature, infer_signature, read_signature
from tcc.dsl.data_settings import Data
from tcc.dsl.diagnostic import Diagnostic, ErrorCollector
from tcc.dsl.files import UnsavedTexts
from tcc.dsl.load import load_spec, read_spec
from tcc.dsl.spec import ResolvedSpec
from tcc.pipeline.check import check_models
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.format_detection import find_data_files

MAX_TABLE_BYTES = 64 << 20  # only tables need a full read to find their width and classes


@frozen
class ParseResult:
    spec: ResolvedSpec
    diagnostics: tuple[Diagnostic, ...]

    def uses_file(self, path: Path) -> bool:
        return any(Path(file).resolve() == path.resolve() for file in self.spec.use_spans)


@define
class Document:
    """Caches the analysis of an open spec. Only `inspect_data` reads the data files."""

    path: Path
    parse_result: ParseResult | None = None  # None after its text or a used file changes
    _inspected_data: tuple[Data, ModelSignature | TccError] | None = None

    def parse_spec(self, unsaved_texts: UnsavedTexts) -> ParseResult:
        if self.parse_result is None:
            errors, spec = ErrorCollector(), None
            with errors.catch_error():
                text = unsaved_texts[self.path.resolve()]
                spec = read_spec(self.path, errors, text=text, unsaved_texts=unsaved_texts)
            spec = spec or load_spec(self.path, text="")
            self.parse_result = ParseResult(spec, tuple(errors.diagnostics))
        return self.parse_result

    def collect_diagnostics(self, parse_result: ParseResult) -> list[Diagnostic]:
        errors = ErrorCollector(parse_result.diagnostics)
        with errors.catch_error():
            check_models(parse_result.spec, lambda: self.get_signature(parse_result.spec), errors)
        return list(dict.fromkeys(errors.diagnostics))

    def get_signature(self, spec: ResolvedSpec) -> ModelSignature:
        """Return the input length and class count, or raise the error of the last data read."""
        if spec.data is None or spec.data.source.path is None:
            return read_signature(spec)  # reads no file in this case
        data, result = self._inspected_data or (None, None)
        if data != spec.data or result is None:
            return infer_signature(spec.data, "that is read when the spec is saved")
        if isinstance(result, TccError):
            raise TccError(str(result))
        return result

    def inspect_data(self, spec: ResolvedSpec) -> None:
        if spec.data is None or (path := spec.data.source.path) is None:
            return
        result: ModelSignature | TccError
        try:
            reason = "the table is too large to read here: run `tcc analyze`"
            is_skipped = _is_large_table(path)
            result = infer_signature(spec.data, reason) if is_skipped else read_signature(spec)
        except TccError as error:
            result = error
        except OSError as error:
            result = TccError(f"{error.filename}: {error.strerror}")
        self._inspected_data = spec.data, result


def _is_large_table(path: Path) -> bool:
    if not path.exists():
        return False
    contents = find_data_files(path)
    size_bytes = sum(file.stat().st_size for file in contents.paths)
    return contents.format == "table" and size_bytes > MAX_TABLE_BYTES
