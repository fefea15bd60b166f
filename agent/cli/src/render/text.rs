//! The pieces of text that every kind of output shares.

use std::io::Write;

use nodeagent_proto::Problem;

use super::wrap;

/// A closed pipe must not stop an upgrade halfway, so write errors are ignored.
pub fn to_stderr(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", wrap::text(text, wrap::width_of(&console::Term::stderr())));
}

/// Indents the lines after the first.
pub fn hanging(text: &str, width: usize) -> String {
    text.replace('\n', &format!("\n{}", " ".repeat(width)))
}

/// With the id of its finding, if it has one.
pub fn tagged(problem: &Problem) -> String {
    problem.finding.as_ref().map_or(problem.to_string(), |id| format!("{problem} [{id}]"))
}

pub fn remark(label: &str, text: &str) -> String {
    format!("{label:>9}: {}", hanging(text, 11))
}
