//! Putting a test's own doings before the judge.

use serde::Deserialize;

use super::{Lab, Ran};

#[derive(Debug, Deserialize)]
pub struct Verdict {
    pub lost: Vec<String>,
    pub failed_requests: String,
    pub out_of_service_s: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Traffic {
    pub requests: usize,
    pub failed: usize,
    /// In order, and once for each cordon.
    pub cordoned: Vec<String>,
    pub most_at_once: usize,
}

impl Lab {
    /// Does `work` under steady requests, none of which may fail.
    #[track_caller]
    pub fn steadily(&self, work: impl FnOnce()) -> Traffic {
        let mut steady = self.spawn("steady sh -c 'echo steady; read _'");
        steady.wait_for("steady\n");
        work();
        steady.type_line("");
        let ran = steady.wait();
        let traffic: Traffic = serde_json::from_value(ran.json()).expect("reading the traffic");
        eprintln!("{traffic:?}");
        assert!(traffic.failed == 0 && traffic.requests > 0, "{ran}");
        traffic
    }

    /// Has the judge score `upgrade`, which takes `w1` to `version` and returns its last command.
    pub fn judged(&self, version: &str, upgrade: impl FnOnce() -> Ran) -> (Ran, Verdict) {
        let mut judge = self.spawn(&format!("judge w1 {version} sh -c 'echo judging; read code; exit $code'"));
        judge.wait_for("judging");
        let ran = upgrade();
        eprintln!("{ran}");
        judge.type_line(&ran.code.to_string());
        let judged = judge.wait();
        eprint!("{}", judged.stderr);
        (ran, serde_json::from_value(judged.json()).expect("reading the verdict"))
    }
}
