//! Commands that read from agents.

use std::io::Write;

use futures::{StreamExt, TryStreamExt};
use nodeagent_fleet::ask_each;
use nodeagent_proto::{Code, Problem, Result, Status, printable};

use crate::{
    args::{Global, LogName, Targets, UnitName},
    failure::{Failure, Outcome},
    render::{self, table},
    targets::{Target, only, status_of},
    ui::{Ui, warn},
};

/// Asks every target at once, lets `show` present the answers, and then reports the targets that gave none.
pub async fn ask_all<T: serde::Serialize>(
    (targets, global, ui): (&Targets, &Global, &Ui),
    key: &str,
    ask: impl AsyncFn(&Target) -> Result<T>,
    show: impl FnOnce(&[(&str, T)]) -> String,
) -> Outcome {
    let targets = targets.to_read(global).await.map_err(Failure::failed)?;
    let replies = ask_each(&targets, ask).await;
    let (mut answers, mut failures) = (Vec::new(), Vec::new());
    for (Target { name, .. }, reply) in targets.iter().zip(replies) {
        match reply {
            Ok(answer) => {
                ui.set_for(name, key, &answer);
                answers.push((&**name, answer));
            }
            Err(problem) => failures.push((name.clone(), problem)),
        }
    }
    if let Some(text) = (!answers.is_empty()).then(|| show(&answers)).filter(|text| !text.is_empty()) {
        ui.print(&text);
    }
    ui.fail_for(failures, Failure::failed)
}

/// Picks one part of the status, which fails if the agent could not read it.
async fn part_of<T>(target: &Target, part: &str, pick: impl FnOnce(Status) -> T) -> Result<T> {
    let status = status_of(target).await?;
    match status.why_unavailable(part) {
        Some(reason) => Err(Problem::failed(reason)),
        None => Ok(pick(status)),
    }
}

pub async fn status(targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    let is_list = targets.nodes.all || targets.nodes.selector.is_some();
    let show = |answers: &[(&str, Status)]| match answers {
        [(name, status)] if !is_list => render::status::screen(name, status),
        _ => table(&render::status::COLUMNS, answers.iter().map(|(name, status)| render::status::row(name, status))),
    };
    ask_all((targets, global, ui), "status", status_of, show).await
}

pub async fn service(name: UnitName, targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    let unit = targets.check_have(name, global).await.map_err(Failure::failed)?;
    let inside = std::cell::RefCell::new(std::collections::HashMap::new());
    let ask = async |target: &Target| {
        let (service, distribution) =
            part_of(target, "services", |status| (status.service(unit).cloned(), status.distribution)).await?;
        inside.borrow_mut().extend(distribution.map(|found| (target.name.clone(), found.unit)));
        Ok(service)
    };
    ask_all((targets, global, ui), "service", ask, |answers| {
        let rows = answers.iter().map(|(name, found)| {
            let unit = inside.borrow_mut().remove(*name).unwrap_or(unit.to_string());
            vec![(*name).into(), unit, found.iter().map(render::status::service).collect()]
        });
        table(&["NODE", "UNIT", "STATE"], rows)
    })
    .await
}

pub async fn packages(targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    // Apart from the rest, which programs take to be Kubernetes' own.
    let runtimes = std::cell::RefCell::new(std::collections::HashMap::new());
    let ask = async |target: &Target| {
        let pick = |status: Status| {
            if let Some(reason) = status.why_unavailable("runtime_package") {
                warn(&format!("{}: containerd's package could not be read: {reason}", target.name));
            }
            (status.packages, status.runtime_package)
        };
        let (packages, runtime) = part_of(target, "packages", pick).await?;
        runtimes.borrow_mut().extend(runtime.map(|package| (target.name.clone(), package)));
        Ok(packages)
    };
    ask_all((targets, global, ui), "packages", ask, |answers| {
        let rows = answers.iter().flat_map(|(name, packages)| {
            let runtime = runtimes.borrow_mut().remove(*name);
            ui.set_for(name, "runtime_package", &runtime);
            let rows = packages.iter().cloned().chain(runtime).map(|found| {
                vec![(*name).into(), found.name.clone(), found.version.clone(), render::status::hold(&found)]
            });
            rows.chain(packages.is_empty().then(|| vec![(*name).into(), "none".into()]))
        });
        table(&["NODE", "PACKAGE", "VERSION", "HOLD"], rows)
    })
    .await
}

pub async fn logs(name: LogName, lines: u32, follow: bool, targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    if let LogName::Unit(name) = name {
        targets.check_have(name, global).await.map_err(Failure::failed)?;
    }
    let open = async |target: &Target| {
        let agent = target.client()?;
        Ok::<_, Problem>(match name {
            LogName::Unit(UnitName { own: Some(_), .. }) => agent.journal(lines, follow).await?.boxed(),
            LogName::Unit(UnitName { unit, .. }) => agent.logs(unit, lines, follow).await?.boxed(),
            LogName::Other(source) => agent.log_of(source, lines, follow).await?.boxed(),
        })
    };
    if !follow {
        let ask = async |target: &Target| {
            let bytes = open(target).await?.try_concat().await?;
            Ok(String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect::<Vec<_>>())
        };
        let show = |answers: &[(&str, Vec<String>)]| {
            ui.print_as_is(&answers.iter().map(|(_, lines)| lines.join("\n")).collect::<Vec<_>>().join("\n\n"));
            String::new()
        };
        return ask_all((targets, global, ui), "lines", ask, show).await;
    }
    if ui.is_json() {
        return Err(Failure::failed(Problem::invalid(
            "--follow never ends, so it cannot be one JSON document",
            "leave out one of the two",
        )));
    }
    let follow = async {
        let target = only(targets.to_read(global).await?, "--follow takes one")?;
        let mut chunks = open(&target).await?;
        let mut pending = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            pending.extend(chunk);
            // Only whole lines, so that no character is cut in two.
            let whole: Vec<_> =
                pending.drain(..pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1)).collect();
            if write!(std::io::stdout(), "{}", printable(&String::from_utf8_lossy(&whole))).is_err() {
                return Ok(());
            }
        }
        Err(Problem::new(Code::Unreachable, "the agent ended the log").remedy("run the command again"))
    };
    follow.await.map_err(Failure::failed)
}
