"""The LSP request handlers. Checks and data reads run on worker threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import uri_scheme

from tcc.compiler.analysis.signature import ModelSignature
from tcc.compiler.elaborate.inputs import create_input_layout
from tcc.dsl.completion import Completions, find_completions
from tcc.dsl.diagnostic import SourceText, Span, SpecError
from tcc.dsl.files import find_used_spec
from tcc.dsl.formatter import format_text
from tcc.dsl.parser import LINE_END
from tcc.lsp.costs import describe_costs
from tcc.lsp.documents import Document, ParseResult
from tcc.lsp.messages import LspConverter, wrap_markdown
from tcc.runtime.errors import TccError

DEBOUNCE_SECONDS = 0.005  # lets queued changes arrive before a check starts

PositionParams = lsp.TextDocumentPositionParams
FormattingParams = lsp.DocumentFormattingParams


class SpecServer(LanguageServer):
    def __init__(self) -> None:
        # pygls applies partial changes wrongly after characters such as U+2028; specs are small.
        super().__init__("tcc", version("tcspec"), lsp.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self._checker, self._data_reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._checks: dict[str, asyncio.Task[None]] = {}

    @property
    def converter(self) -> LspConverter:
        uris = {document.path.resolve(): uri for uri, document in self.documents.items()}
        return LspConverter(self.workspace.position_codec, uris)

    def get_text(self, uri: str) -> str:
        return self.workspace.get_text_document(uri).source

    def parse_document(self, uri: str) -> ParseResult:
        unsaved_texts = {path: self.get_text(uri) for path, uri in self.converter.uris.items()}
        return self.documents[uri].parse_spec(unsaved_texts)

    def schedule_check(self, uri: str) -> None:
        """Start a check and cancel any unfinished one, so that fast typing builds no backlog."""
        self.cancel_check(uri)
        if uri in self.documents:  # it may have been closed during a data read
            self.documents[uri].parse_result = None
            self._checks[uri] = asyncio.create_task(self._publish_diagnostics(uri))

    def cancel_check(self, uri: str) -> None:
        if uri in self._checks:
            self._checks.pop(uri).cancel()

    async def _publish_diagnostics(self, uri: str) -> None:
        await asyncio.sleep(DEBOUNCE_SECONDS)
        result, loop = self.parse_document(uri), asyncio.get_running_loop()
        collect_diagnostics = self.documents[uri].collect_diagnostics
        diagnostics = await loop.run_in_executor(self._checker, collect_diagnostics, result)
        items = [self.converter.to_diagnostic(item, result.spec) for item in diagnostics]
        revision = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, items, revision))

    def reload_from_disk(self, uri: str) -> None:
        """Recheck every open spec, since any may import `uri`, and reread the data of `uri`."""
        for open_uri in self.documents:
            self.schedule_check(open_uri)
        if document := self.documents.get(uri):
            loop, spec = asyncio.get_running_loop(), self.parse_document(uri).spec
            inspection = loop.run_in_executor(self._data_reader, document.inspect_data, spec)
            inspection.add_done_callback(lambda _: self.schedule_check(uri))

    def analyze_position(self, params: PositionParams) -> tuple[Completions, Span] | None:
        """Return the completions at the cursor and the span that they replace, if there are any."""
        uri = params.text_document.uri
        spec = self.parse_document(uri).spec
        source = SourceText(str(spec.path), LINE_END.sub("\n", self.get_text(uri)))
        offset = self.converter.to_offset(source, params.position)
        input_names = create_input_layout(spec.data, None).names
        if completions := find_completions(source.text, offset, spec, input_names):
            return completions, source.get_span(completions.start, completions.end)
        return None


def create_server() -> SpecServer:
    server = SpecServer()
    completion, signature = lsp.CompletionOptions(["(", "["]), lsp.SignatureHelpOptions(["(", ","])
    server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)(_handle_did_open)
    server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)(_handle_did_change)
    server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)(_handle_did_save)
    server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)(_handle_did_close)
    server.feature(lsp.TEXT_DOCUMENT_COMPLETION, completion)(_handle_completion)
    server.feature(lsp.TEXT_DOCUMENT_SIGNATURE_HELP, signature)(_handle_signature_help)
    server.feature(lsp.TEXT_DOCUMENT_HOVER)(_handle_hover)
    server.feature(lsp.TEXT_DOCUMENT_DEFINITION)(_handle_definition)
    server.feature(lsp.TEXT_DOCUMENT_FORMATTING)(_handle_formatting)
    return server


def _handle_did_open(ls: SpecServer, params: lsp.DidOpenTextDocumentParams) -> None:
    uri = params.text_document.uri
    path = Path(ls.workspace.get_text_document(uri).path)
    if (scheme := uri_scheme(uri)) != "file":  # unsaved, or an old revision: it has no file
        path = Path(ls.workspace.root_path or "", f"{scheme}-{path.name}").absolute()
    ls.documents[uri] = Document(path)
    ls.reload_from_disk(uri)


def _handle_did_change(ls: SpecServer, params: lsp.DidChangeTextDocumentParams) -> None:
    uri = params.text_document.uri
    ls.schedule_check(uri)
    for other_uri, document in ls.documents.items():
        if document.parse_result and document.parse_result.uses_file(ls.documents[uri].path):
            ls.schedule_check(other_uri)


def _handle_did_save(ls: SpecServer, params: lsp.DidSaveTextDocumentParams) -> None:
    ls.reload_from_disk(params.text_document.uri)


def _handle_did_close(ls: SpecServer, params: lsp.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    ls.cancel_check(uri)
    ls.documents.pop(uri, None)
    ls.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, []))
    ls.reload_from_disk(uri)


def _handle_completion(ls: SpecServer, params: PositionParams) -> list[lsp.CompletionItem]:
    context = ls.analyze_position(params)
    return ls.converter.to_completion_items(*context) if context else []


def _handle_signature_help(ls: SpecServer, params: PositionParams) -> lsp.SignatureHelp | None:
    if (context := ls.analyze_position(params)) and (call := context[0].call):
        return ls.converter.to_signature_help(call, context[0].active_parameter)
    return None


def _handle_hover(ls: SpecServer, params: PositionParams) -> lsp.Hover | None:
    if not (context := ls.analyze_position(params)):
        return None
    (completions, span), uri = context, params.text_document.uri
    spec, signature, paragraphs = ls.parse_document(uri).spec, ModelSignature(None, None), []
    if symbol := completions.find_current_symbol():
        paragraphs += [symbol.usage and f"```tcspec\n{symbol.usage}\n```", symbol.documentation]
    with suppress(TccError):  # reported as a diagnostic
        signature = ls.documents[uri].get_signature(spec)
    text = "\n\n".join(filter(None, [*paragraphs, *describe_costs(spec, signature, span)]))
    return lsp.Hover(wrap_markdown(text)) if text else None


def _handle_definition(ls: SpecServer, params: PositionParams) -> lsp.Location | None:
    if not (context := ls.analyze_position(params)):
        return None
    completions, span = context
    if any(symbol.kind == "file" for symbol in completions.symbols):
        with suppress(SpecError):
            used_path = find_used_spec(completions.word.strip("\"'"), Path(span.file))
            return ls.converter.to_location(Span(str(used_path), 1, 1, 0, ""))
    symbol = completions.find_current_symbol()
    return ls.converter.to_location(symbol.definition) if symbol and symbol.definition else None


def _handle_formatting(ls: SpecServer, params: FormattingParams) -> list[lsp.TextEdit] | None:
    text = ls.get_text(params.text_document.uri)
    try:
        formatted_text = format_text("", text)
    except SpecError:  # reported as a diagnostic
        return None
    return [] if formatted_text == text else [ls.converter.to_text_edit(text, formatted_text)]
