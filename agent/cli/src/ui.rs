//! All output. Text from nodes and pods passes through `printable` here, so none of it can steer a terminal.

use std::{
    io::{IsTerminal, Write},
    path::Path,
    process::ExitCode,
    sync::{Mutex, MutexGuard, PoisonError},
};

use console::style;
use nodeagent_pki::{Identity, Principal};
use nodeagent_proto::{Code, Plan, Problem, printable};
use serde_json::json;

use crate::{
    args::{Consent, Format},
    document::Document,
    failure::{Exit, Failure, Outcome},
    render::{
        plan::remarks,
        text::{hanging, remark, tagged, to_stderr},
        wrap,
    },
};

pub struct Ui {
    format: Format,
    document: Mutex<Document>,
}

pub fn warn(text: &str) {
    to_stderr(&format!("{} {}", style("warning:").yellow().bold().for_stderr(), hanging(&printable(text), 9)));
}

pub fn report(node: Option<&str>, problem: &Problem) {
    let subject = node.map(|node| format!("{node}: ")).unwrap_or_default();
    to_stderr(&format!(
        "{} {}",
        style("error:").red().bold().for_stderr(),
        hanging(&printable(&format!("{subject}{}", tagged(problem))), 7)
    ));
    for (label, text) in [("state:", &problem.state), (" next:", &problem.remedy)] {
        if let Some(text) = text {
            to_stderr(&format!("{} {}", style(label).bold().for_stderr(), hanging(&printable(text), 7)));
        }
    }
}

impl Ui {
    pub fn new(format: Format) -> Self {
        Self { format, document: Mutex::default() }
    }

    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    pub fn is_wide(&self) -> bool {
        self.format == Format::Wide
    }

    /// A result for people. The JSON document stands in for it.
    pub fn print(&self, text: &str) {
        self.print_as_is(&wrap::text(text, wrap::width_of(&console::Term::stdout())));
    }

    /// For logs, scripts and data, whose lines are never broken.
    pub fn print_as_is(&self, text: &str) {
        if !self.is_json() {
            let _ = writeln!(std::io::stdout(), "{}", printable(text.trim_end()));
        }
    }

    /// Something to read before agreeing, so it is shown in either format.
    pub fn preview(&self, text: &str) {
        if self.is_json() { to_stderr(&printable(text)) } else { self.print(text) }
    }

    fn document(&self) -> Option<MutexGuard<'_, Document>> {
        self.is_json().then(|| self.document.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set(&self, key: &str, value: impl serde::Serialize) {
        if let Some(mut document) = self.document() {
            document.set(key, value);
        }
    }

    /// Sets a field of one node's entry in the document.
    pub fn set_for(&self, node: &str, key: &str, value: impl serde::Serialize) {
        if let Some(mut document) = self.document() {
            document.set_for(node, key, value);
        }
    }

    /// Shows a plan that is only a list of sentences.
    pub fn preview_steps(&self, title: &str, steps: &[String]) {
        let lines = (1..).zip(steps).map(|(number, step)| format!("\n{number:>4}. {step}"));
        self.preview(&format!("Plan: {title}{}", lines.collect::<String>()));
        self.set("steps", steps);
    }

    /// The same, with what `plan` has to say beforehand.
    pub fn preview_plan(&self, plan: &Plan, steps: &[String]) {
        self.preview_steps(&plan.title, steps);
        remarks(plan).iter().for_each(|(label, text)| self.preview(&remark(label, text)));
    }

    /// Reports each node's problem, and fails with the last.
    pub fn fail_for(
        &self,
        mut problems: Vec<(String, Problem)>,
        failure: impl FnOnce(Problem) -> Box<Failure>,
    ) -> Outcome {
        problems.iter().for_each(|(node, problem)| self.set_for(node, "error", problem));
        let Some((node, last)) = problems.pop() else { return Ok(()) };
        problems.iter().for_each(|(node, problem)| report(Some(node), problem));
        Err(failure(last).on(&node))
    }

    /// Whether to go on: false for a dry run, and a refusal if the answer is not yes.
    pub fn agree(&self, consent: Consent) -> Outcome<bool> {
        if consent.dry_run || consent.yes {
            return Ok(!consent.dry_run);
        }
        if !std::io::stdin().is_terminal() {
            return Err(Failure::refused(Problem::blocked(
                "there is no terminal to ask for confirmation on",
                "add --yes",
            )));
        }
        let _ = write!(std::io::stderr(), "\nProceed? [y/N] ");
        let mut answer = String::new();
        let _ = std::io::stdin().read_line(&mut answer);
        if ["y", "yes"].contains(&&*answer.trim().to_lowercase()) {
            return Ok(true);
        }
        Err(Failure::refused(Problem::new(Code::Cancelled, "the plan was not confirmed")))
    }

    pub fn finish(self, outcome: Outcome) -> ExitCode {
        if let Err(failure) = &outcome
            && failure.exit != Exit::Findings
        {
            report(failure.node.as_deref(), &failure.problem);
            let mut error = json!(failure.problem);
            error["node"] = json!(failure.node);
            self.set("error", error);
        }
        if let Some(document) = self.document() {
            let mut stdout = std::io::BufWriter::new(std::io::stdout());
            let _ = serde_json::to_writer_pretty(&mut stdout, &*document);
            let _ = writeln!(stdout);
        }
        outcome.map_or_else(|failure| ExitCode::from(failure.exit as u8), |()| ExitCode::SUCCESS)
    }
}

pub fn announce(verb: &str, identity: &Identity, dir: &Path, ui: &Ui) {
    let Identity { principal: Principal { fleet, role, name }, serial, expires, .. } = identity;
    let directory = dir.display().to_string();
    ui.print(&format!("{verb} {directory}: {name}, {role} in fleet {fleet}, until {}.", expires.strftime("%Y-%m-%d")));
    ui.set("identity", json!({"fleet": fleet, "role": role.to_string(), "name": name, "serial": serial, "expires": expires, "directory": directory}));
}
