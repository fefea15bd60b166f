//! Putting a test's own doings before the judge.

use serde::Deserialize;

use super::{Lab, Ran};

#[derive(Debug, Deserialize)]
pub struct Verdict {
    pub lost: Vec<String>,
    pub failed_requests: String,
    pub out_of_service_s: Option<f64>,
}

impl Lab {
    /// Has the judge score `upgrade`, which takes `w1` to `version` and returns its last command.
    pub fn judged(&self, version: &str, upgrade: impl FnOnce() -> Ran) -> (Ran, Verdict) {
        let mut judge = self.spawn(&format!("judge w1 {version} sh -c 'echo judging; read code; exit $code'"));
        judge.wait_for("judging");
        let ran = upgrade();
        eprintln!("{ran}");
        judge.type_line(&ran.code.to_string());
        (ran, serde_json::from_value(judge.wait().json()).expect("reading the verdict"))
    }
}
