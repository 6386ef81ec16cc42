"""Converts spans, diagnostics and symbols to LSP types, with columns in the client's units."""

from collections.abc import Mapping
from pathlib import Path

from attrs import frozen
from lsprotocol import types as lsp
from pygls.workspace import PositionCodec

from tcc.dsl.completion import Completions
from tcc.dsl.diagnostic import Diagnostic, SourceText, Span
from tcc.dsl.parser import LINE_END
from tcc.dsl.spec import ResolvedSpec
from tcc.dsl.symbols import Symbol, SymbolKind

_COMPLETION_KINDS: dict[SymbolKind, lsp.CompletionItemKind] = {
    "keyword": lsp.CompletionItemKind.Keyword,
    "section": lsp.CompletionItemKind.Struct,
    "setting": lsp.CompletionItemKind.Property,
    "call": lsp.CompletionItemKind.Function,
    "value": lsp.CompletionItemKind.EnumMember,
    "variable": lsp.CompletionItemKind.Variable,
    "unit": lsp.CompletionItemKind.Unit,
    "file": lsp.CompletionItemKind.File,
}


@frozen
class LspConverter:
    codec: PositionCodec
    uris: Mapping[Path, str]  # the client's URI for each open file

    def to_offset(self, source: SourceText, position: lsp.Position) -> int:
        *previous_lines, line = source.text.split("\n")[: position.line + 1]
        client_column = lsp.Position(0, position.character)
        column = self.codec.position_from_client_units([f"{line}\n"], client_column)
        return sum(len(text) + 1 for text in previous_lines) + min(column.character, len(line))

    def to_range(self, span: Span) -> lsp.Range:
        start = self.codec.client_num_units(span.text[: span.column - 1])
        end = start + self.codec.client_num_units(span.marked_text)
        return lsp.Range(lsp.Position(span.line - 1, start), lsp.Position(span.line - 1, end))

    def to_location(self, span: Span) -> lsp.Location:
        path = Path(span.file).resolve()
        return lsp.Location(self.uris.get(path) or path.as_uri(), self.to_range(span))

    def to_diagnostic(self, diagnostic: Diagnostic, spec: ResolvedSpec) -> lsp.Diagnostic:
        """Convert `diagnostic` to LSP. An error in an imported file is located at its `use`."""
        message = "\nhint: ".join(filter(None, [diagnostic.message, diagnostic.hint]))
        span, notes = diagnostic.at, None
        if span and span.file != str(spec.path):
            message = f"{Path(span.file).name}:{span.line}: {message}"
            notes = [lsp.DiagnosticRelatedInformation(self.to_location(span), diagnostic.message)]
            span = spec.use_spans.get(span.file)
        text_range = self.to_range(span or Span("", 1, 1, 0, ""))
        error = lsp.DiagnosticSeverity.Error
        return lsp.Diagnostic(text_range, message, error, source="tcc", related_information=notes)

    def to_completion_items(self, completions: Completions, span: Span) -> list[lsp.CompletionItem]:
        edit_range, needs_suffix = self.to_range(span), not completions.precedes_relation
        return [
            lsp.CompletionItem(
                symbol.text,
                kind=_COMPLETION_KINDS[symbol.kind],
                detail=symbol.usage or None,
                documentation=wrap_markdown(symbol.documentation) if symbol.documentation else None,
                text_edit=lsp.TextEdit(edit_range, symbol.text + symbol.suffix * needs_suffix),
            )
            for symbol in completions.symbols
        ]

    def to_signature_help(self, call: Symbol, argument: Symbol | None) -> lsp.SignatureHelp:
        parameters = [
            lsp.ParameterInformation(parameter.usage, wrap_markdown(parameter.documentation))
            for parameter in call.parameters
        ]
        active_index = call.parameters.index(argument) if argument else len(parameters)
        documentation = wrap_markdown(call.documentation)
        signature = lsp.SignatureInformation(call.usage, documentation, parameters)
        return lsp.SignatureHelp([signature], 0, active_index)

    def to_text_edit(self, old_text: str, new_text: str) -> lsp.TextEdit:
        lines = LINE_END.split(old_text)
        end = lsp.Position(len(lines) - 1, self.codec.client_num_units(lines[-1]))
        return lsp.TextEdit(lsp.Range(lsp.Position(0, 0), end), new_text)


def wrap_markdown(text: str) -> lsp.MarkupContent:
    return lsp.MarkupContent(lsp.MarkupKind.Markdown, text)
