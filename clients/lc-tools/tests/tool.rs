//! Through the real `SandboxTool`, each test against a private daemon from the binary in `NSCELL_BIN`.

use lc_core::tools::{BaseTool, ToolError};
use lc_tools::{Language, SandboxTool};
use nscell_lc_tools::{Limits, NscellSandbox};
use serde_json::{Value, json};

fn tool(sandbox: NscellSandbox, language: Language) -> SandboxTool<NscellSandbox> {
    SandboxTool::new(sandbox, language).with_dangerously_allow(true)
}

async fn call(tool: &impl BaseTool, code: &str) -> Result<Value, ToolError> {
    let reply = tool.run(json!({ "code": code }).to_string()).await?;
    Ok(serde_json::from_str(&reply).unwrap())
}

fn stderr(reply: &Value) -> &str {
    reply["stderr"].as_str().unwrap()
}

#[tokio::test]
async fn each_language_runs() {
    for (language, code) in [
        (Language::Python, "print(6 * 7)"),
        (Language::JavaScript, "console.log(6 * 7)"),
        (Language::Rust, r#"fn main() { println!("{}", 6 * 7) }"#),
    ] {
        let reply = call(&tool(NscellSandbox::new(), language), code).await.unwrap();
        assert_eq!((&reply["stdout"], &reply["exit_code"]), (&json!("42\n"), &json!(0)), "{reply}");
    }
}

#[tokio::test]
async fn a_failing_program_is_a_result() {
    let python = tool(NscellSandbox::new(), Language::Python);
    assert_eq!(call(&python, "raise SystemExit(3)").await.unwrap()["exit_code"], 3);
    assert_eq!(call(&python, "import os; os.abort()").await.unwrap()["exit_code"], 134);
    let reply = call(&tool(NscellSandbox::new(), Language::Rust), "fn main() { nope }").await.unwrap();
    assert_eq!(reply["exit_code"], 1);
    assert!(stderr(&reply).contains("nope") && stderr(&reply).contains("[compile_error]"), "{reply}");
}

#[tokio::test]
async fn a_timeout_is_the_tools_timeout() {
    let python = tool(NscellSandbox::new(), Language::Python).with_timeout(1000);
    let error = call(&python, "import time; time.sleep(600)").await.unwrap_err();
    assert!(matches!(error, ToolError::Timeout(1)), "{error}");
}

#[tokio::test]
async fn wasm_is_unsupported() {
    let error = call(&tool(NscellSandbox::new(), Language::Wasm), "(module)").await.unwrap_err();
    assert!(
        matches!(&error, ToolError::InvalidInput(text) if text == "unsupported language: wasm"),
        "{error}"
    );
}

#[tokio::test]
async fn the_authors_limits_hold() {
    let mut limits = Limits::default();
    limits.memory_mb = Some(64);
    let python = tool(NscellSandbox::new().with_limits(limits), Language::Python);
    let reply = call(&python, "x = b'x' * (200 << 20)").await.unwrap();
    assert_eq!(reply["exit_code"], 137);
    assert!(stderr(&reply).contains("[out_of_memory]"), "{reply}");
}

#[tokio::test]
async fn the_authors_budget_holds() {
    let python = tool(NscellSandbox::new().with_allow(["io"]), Language::Python);
    let reply = call(&python, "print('before'); open('x', 'w'); print('after')").await.unwrap();
    assert_eq!((&reply["stdout"], &reply["exit_code"]), (&json!("before\n"), &json!(126)), "{reply}");
    assert!(stderr(&reply).contains("[refused]"), "{reply}");
}

#[tokio::test]
async fn the_model_learns_no_socket_path() {
    let socket = concat!(env!("CARGO_TARGET_TMPDIR"), "/absent.sock");
    let python = tool(NscellSandbox::new().with_socket(socket), Language::Python);
    let error = call(&python, "print(1)").await.unwrap_err().to_string();
    assert!(error.contains("unavailable") && !error.contains('/'), "{error}");
}
