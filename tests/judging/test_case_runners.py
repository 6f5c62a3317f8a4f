"""Java and JavaScript under `case_isolation: "interpreter"`, held against a jail for each case."""

import pytest

pytestmark = [pytest.mark.toolchains, pytest.mark.host_only]

LIMITS = {"wall_ms": 60_000, "memory_mb": 256}
READ = 'const n = +require("fs").readFileSync(0, "utf8");'
LINES = 'const lines = require("readline").createInterface({input: process.stdin});'
JAVASCRIPT = {
    "a file": 'console.log(require("fs").readFileSync("/dev/stdin", "utf8"), require.main === module, process.argv)',
    "events": 'let t = ""; process.stdin.on("data", d => t += d).on("end", () => process.stdout.write(t.repeat(1e5)))',
    "exit in a callback": LINES
    + 'lines.on("line", l => { console.log(l); process.exit(+l) }).on("close", oops => 0())',
    "exit in a promise": LINES + "(async () => { for await (const l of lines) { console.log(l); process.exit() } })()",
    "exit in a try": READ + 'try { process.exit(n) } catch { console.log("caught") }',
    "exit before a timer": READ + "setInterval(() => console.log(n), 1000); process.exit(n)",
    "exit handlers": READ + 'process.on("exit", code => console.log(n, code)); if (n) process.exitCode = n',
    "a timer": READ + "setTimeout(() => console.error(n), 5)",
    "globals": "console.log(typeof x, [].last, Math.max(1)); x = 1; Array.prototype.last = 1; Math.max = () => 0",
    "a fixed property": 'Object.defineProperty(Array.prototype, "last", {get: () => 1}); console.log([].last)',
    "the console": "const log = console.log; console.log = text => log(text + 1); console.log(1)",
    "a closed input": 'require("fs").createReadStream("", {fd: 0}).pipe(process.stdout)',
    "variables": "console.log(process.env.SEEN); process.env.SEEN = 1",
    "the last match": 'console.log(RegExp.$1); /(.)/.test("a"); console.count()',
    "a module": 'import fs from "fs"; console.log(fs.readFileSync(0, "utf8"))',
    "an exception": READ + "if (n == 1) null.x; console.log(n)",
    "memory": READ + "globalThis.kept = Buffer.alloc(120 << 20, 1); console.log(n)",
}
JAVA = {
    "statics": "System.out.println(n + count++ + Arrays.toString(arguments)); System.err.print(n);",
    "exit": 'try { System.out.print(n); System.exit(n); } finally { System.out.println("finally"); }',
    "exit in a loop": "while (true) try { System.exit(n); } catch (Throwable caught) {}",
    "halt": "System.out.println(n); Runtime.getRuntime().halt(n);",
    "descriptors": "try (PrintStream to = new PrintStream(new FileOutputStream(FileDescriptor.out))) { to.print(n); }",
    "a thread": 'new Thread(null, () -> { System.out.print(1.5 * n + 1L); System.exit(7); }, "", 1 << 26).start();',
    "a daemon": "Thread it = new Thread(() -> { while (true); }); it.setDaemon(true); it.start();",
    "an exception": "System.out.println(6 / n); assert n != 1;",
    "a hook": "Runtime.getRuntime().addShutdownHook(new Thread(() -> System.out.print(n)));",
    "memory": "kept = new byte[n == 1 ? 1 << 30 : 120 << 20];",
}


def java(body):
    head = "import java.io.*; import java.util.*; public class Main { static int count; static Object kept;"
    read = "int n = new Scanner(System.in).nextInt();"
    return f"{head} public static void main(String[] arguments) throws Exception {{ {read} {body} }} }}"


def outcomes(daemon, code, language, isolation, numbers=(0, 1, 2), **fields):
    cases = [{"stdin": f"{n}\n"} for n in numbers]
    result = daemon.run(code, language, cases=cases, case_isolation=isolation, args=["a"], limits=LIMITS | fields)
    # Only Node's stack traces show the runner.
    shown = (lambda text: text.partition("    at ")[0]) if language == "javascript" else str
    return [(case["status"], case["exit_code"], case["stdout"], shown(case["stderr"])) for case in result["cases"]]


@pytest.mark.parametrize(
    ("language", "code"),
    [*(("javascript", code) for code in JAVASCRIPT.values()), *(("java", java(body)) for body in JAVA.values())],
    ids=[*JAVASCRIPT, *JAVA],
)
def test_a_program_behaves_as_in_a_jail_of_its_own(daemon, language, code):
    assert outcomes(daemon, code, language, "interpreter") == outcomes(daemon, code, language, "jail")


def test_a_program_that_reads_its_own_clock_gets_a_process_for_each_case(daemon):
    def is_shared(code):
        return "cases.js" in outcomes(daemon, code + "; console.log(Error().stack)", "javascript", "interpreter")[0][2]

    assert list(map(is_shared, ["Date.now()", "performance.now()", "process.uptime()"])) == [True, False, False]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        (
            "javascript",
            READ + "while (n == 9); console.log(require('fs').statSync('main.js').ctimeMs); process.exit(n)",
        ),
        ("java", java('while (n == 9); System.out.print(new File("Main.java").lastModified()); System.exit(n);')),
    ],
    ids=["javascript", "java"],
)
def test_an_exit_ends_only_its_case_and_a_loop_costs_a_jail(daemon, language, code):
    found = outcomes(daemon, code, language, "interpreter", [0, 3, 0, 9, 0], wall_ms=3000)
    assert [each[:2] for each in found] == [("ok", 0), ("error", 3), ("ok", 0), ("timeout", None), ("ok", 0)]
    jails = [each[2] for each in found]
    assert jails[0] == jails[1] == jails[2] != jails[4]


@pytest.mark.parametrize("language", ["javascript", "typescript"])
def test_node_prints_all_before_it_exits(daemon, language):
    code = "console.log('x'.repeat(500000)); console.error('y'.repeat(500000)); process.exit(0)"
    result = daemon.run(code, language)
    assert (result["status"], result["stdout_size"], result["stderr_size"]) == ("ok", 500_001, 500_001)
