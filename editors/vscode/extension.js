// Starts `tcc lsp` for .tcspec files. The server implements all language features.
const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("tcspec").get("command");
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "tcspec" }));
  client = new LanguageClient("tcspec", "tcc", { command, args: ["lsp"] }, { documentSelector });
  return client.start();
};

exports.deactivate = () => client?.stop();
