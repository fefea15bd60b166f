//! Plays whichever program its file is named after. Under any other name it is an agent that says its version, and
//! then cannot serve.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[cfg(windows)]
mod containerd;
#[cfg(windows)]
mod programs;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    #[cfg(windows)]
    if programs::play(&arguments) {
        return;
    }
    assert_eq!(arguments, ["--version"], "this agent is broken");
    println!("nodeagent 99.0.0");
}
