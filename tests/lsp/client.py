"""A test editor: a pygls client connected to `tcc lsp` over standard input and output."""

import asyncio
import sys
from itertools import count

from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

TIMEOUT_SECONDS = 60


class Editor:
    """An LSP client with a blocking API. In the text passed to it, `^` marks the cursor."""

    def __init__(self, runner):
        self.run, self.client = runner.run, LanguageClient("tests", "1")
        self.version_counter, self.versions, self.published = count(1), {}, {}
        self.diagnostics_event, self.cursor = asyncio.Event(), None

        @self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def record_diagnostics(params):
            self.published[params.uri] = params
            self.diagnostics_event.set()

        self.run(self.client.start_io(sys.executable, "-m", "tcc", "lsp", "--stdio"))
        self.send_request("initialize", lsp.InitializeParams(lsp.ClientCapabilities()))
        self.client.initialized(lsp.InitializedParams())

    def send_request(self, method, params):
        async def await_response():
            return await asyncio.wait_for(
                getattr(self.client, f"{method}_async")(params), TIMEOUT_SECONDS
            )

        return self.run(await_response())

    def set_text(self, path, text):
        uri, version = path if isinstance(path, str) else path.as_uri(), next(self.version_counter)
        *previous_lines, line = text.partition("^")[0].split("\n")
        position = lsp.Position(len(previous_lines), len(line.encode("utf-16-le")) // 2)
        self.cursor, text = (lsp.TextDocumentIdentifier(uri), position), text.replace("^", "")
        if uri in self.versions:
            change = lsp.TextDocumentContentChangeWholeDocument(text)
            document = lsp.VersionedTextDocumentIdentifier(version, uri)
            self.client.text_document_did_change(
                lsp.DidChangeTextDocumentParams(document, [change])
            )
        else:
            item = lsp.TextDocumentItem(uri, "tcspec", version, text)
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        self.versions[uri] = version

    def save_document(self):
        self.client.text_document_did_save(lsp.DidSaveTextDocumentParams(self.cursor[0]))

    def close_document(self, uri):
        del self.versions[uri]
        document = lsp.TextDocumentIdentifier(uri)
        self.client.text_document_did_close(lsp.DidCloseTextDocumentParams(document))

    def wait_for_diagnostics(self, path, count=None):
        """Wait for the diagnostics of the latest version, and for `count` of them if given."""
        uri = path if isinstance(path, str) else path.as_uri()

        async def await_diagnostics():
            while not (
                (params := self.published.get(uri))
                and params.version == self.versions.get(uri)
                and count in (None, len(params.diagnostics))
            ):
                self.diagnostics_event.clear()
                await self.diagnostics_event.wait()
            return list(params.diagnostics)

        return self.run(asyncio.wait_for(await_diagnostics(), TIMEOUT_SECONDS))

    def request_hover(self):
        hover = self.send_request("text_document_hover", lsp.HoverParams(*self.cursor))
        return hover and hover.contents.value

    def shut_down(self):
        self.send_request("shutdown", None)
        self.client.exit(None)
        self.run(self.client.stop())
