//! Showing one node's job: its plan, its progress and its report.

use std::sync::Arc;

use jiff::Timestamp;
use nodeagent_fleet::job::Job;
use nodeagent_proto::{Code, Problem};

use crate::{
    args::Consent,
    failure::{Exit, Failure, Outcome, interrupt},
    render::{self, Live},
    ui::Ui,
};

/// Says whether it has anything to do.
pub fn preview(job: &Job, node: &str, ui: &Ui) -> Outcome<bool> {
    ui.set_for(node, "plan", job.plan());
    ui.preview(&render::plan::plan(None, job.plan(), &job.progress()));
    job.plan().check_runnable().map_err(Failure::refused)?;
    Ok(!job.plan().steps.is_empty())
}

pub async fn run(job: Job, node: &str, ui: &Ui) -> Outcome {
    let live = Arc::new(Live::new(job.plan()));
    let (display, is_resumed, unfinished) = (live.clone(), !job.progress().steps.is_empty(), job.unfinished());
    let drive = async {
        let session = job.begin(Arc::new(move |change| display.show(Timestamp::now(), change))).await;
        let session = session.map_err(|problem| match problem.code {
            Code::Unreachable if is_resumed => Failure::failed(unfinished(problem)),
            _ => Failure::refused(problem),
        })?;
        let report = tokio::select! {
            report = session.run() => report.map_err(|problem| Failure::new(Exit::Failed, unfinished(problem))),
            () = interrupt() => Err(Failure::new(Exit::Interrupted, unfinished(Problem::new(Code::Cancelled, "interrupted")))),
        };
        session.release().await;
        report
    };
    let report = drive.await;
    live.finish();
    let report = report?;
    ui.set_for(node, "report", &report);
    report.result().map_err(|problem| Failure::ended(report.progress.state, problem))?;
    ui.print(&render::plan::report(&report));
    report.harm().map_or(Ok(()), |harm| Err(Failure::failed(harm)))
}

/// Says whether it ran.
pub async fn preview_and_run(job: Job, node: &str, consent: Consent, ui: &Ui) -> Outcome<bool> {
    let is_due = preview(&job, node, ui)? && ui.agree(consent)?;
    if is_due {
        run(job, node, ui).await?;
    }
    Ok(is_due)
}
