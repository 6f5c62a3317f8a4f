// Usage: transpile.js TSC MAIN FOLDER
// Turns MAIN and the TypeScript files beside it into JavaScript. Syntax is checked and types are not, because the
// declarations of Node's own modules are rarely installed.
const fs = require("fs");
const path = require("path");

const [tsc, main, folder] = process.argv.slice(2);
const ts = require(path.join(fs.realpathSync(tsc), "../../lib/typescript.js"));
const compilerOptions = { target: "es2020", module: "commonjs", esModuleInterop: true };
const host = { getCurrentDirectory: process.cwd, getCanonicalFileName: (name) => name, getNewLine: () => "\n" };

for (const file of ts.sys.readDirectory(".", [".ts"], ["node_modules", "**/*.d.ts"])) {
  const options = { compilerOptions, fileName: file, reportDiagnostics: true };
  const { outputText, diagnostics } = ts.transpileModule(fs.readFileSync(file, "utf8"), options);
  if (diagnostics.length > 0) {
    process.stderr.write(ts.formatDiagnostics(diagnostics, host));
    process.exitCode = 1;
  }
  const name = path.resolve(file) === path.resolve(main) ? "main.js" : file.replace(/\.ts$/, ".js");
  ts.sys.writeFile(path.join(folder, name), outputText);
}
