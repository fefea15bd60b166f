//! Pending updates, and drift.

use std::collections::BTreeMap;

use nodeagent_proto::{Drift, OsUpdates, RebootAnswer, Update};

use super::{table, text::remark};

fn few(nodes: &[&str]) -> String {
    match nodes {
        [first, second, rest @ ..] if rest.len() > 3 => format!("{first}, {second} and {} more", rest.len()),
        all => all.join(", "),
    }
}

fn remarks(node: &str, found: &OsUpdates) -> Vec<String> {
    let stale = (!found.stale_services.is_empty())
        .then(|| format!("these run replaced code: {}", found.stale_services.join(", ")));
    let unmarked = found
        .security_updates()
        .is_none()
        .then(|| "its repositories do not say which updates are security fixes".into());
    let reboot = match found.reboot.answer {
        RebootAnswer::NotRequired => None,
        RebootAnswer::Required => Some(format!("a reboot is due: {}", found.reboot.reason)),
        _ => Some(format!("a reboot may be due: {}", found.reboot.reason)),
    };
    [found.unsupported.clone().or(unmarked), reboot, stale]
        .into_iter()
        .flatten()
        .map(|text| format!("{node}: {text}"))
        .collect()
}

/// An update that several nodes have is listed once.
pub fn updates(answers: &[(&str, OsUpdates)]) -> String {
    let of_node = |(node, found): &(&str, OsUpdates)| {
        let count = |count: Option<usize>| count.map_or("unknown".into(), |count| count.to_string());
        vec![
            (*node).into(),
            count(found.unsupported.is_none().then_some(found.updates.len())),
            count(found.security_updates()),
            found.running_kernel.clone(),
            Some(found.installed_kernels.join(", ")).filter(|all| !all.is_empty()).unwrap_or("-".into()),
        ]
    };
    let mut nodes = BTreeMap::<_, Vec<&str>>::new();
    for (node, Update { name, installed, version, security, held }) in
        answers.iter().flat_map(|(node, found)| found.updates.iter().map(move |update| (node, update)))
    {
        nodes.entry((!security, name, installed, version, *held)).or_default().push(node);
    }
    let packages = nodes.iter().map(|((is_plain, name, installed, version, is_held), nodes)| {
        let kind =
            [(!is_plain).then_some("security"), is_held.then_some("held")].into_iter().flatten().collect::<Vec<_>>();
        vec![(*name).clone(), (*installed).clone(), (*version).clone(), kind.join(", "), few(nodes)]
    });
    let parts = [
        table(&["NODE", "UPDATES", "SECURITY", "KERNEL", "INSTALLED KERNELS"], answers.iter().map(of_node)),
        if nodes.is_empty() {
            String::new()
        } else {
            table(&["PACKAGE", "INSTALLED", "UPDATE", "", "NODES"], packages)
        },
        answers.iter().flat_map(|(node, found)| remarks(node, found)).collect::<Vec<_>>().join("\n"),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Nodes that have drifted alike are shown together.
pub fn drift(answers: &[(String, Drift)]) -> String {
    let mut alike: Vec<(String, Vec<&str>)> = Vec::new();
    for (node, drift) in answers {
        let blocker = |it: &nodeagent_proto::Problem| {
            it.remedy.as_ref().map_or(it.to_string(), |remedy| format!("{it}\n({remedy})"))
        };
        let lines = (drift.differences.iter().map(|it| remark("differs", &it.to_string())))
            .chain(drift.local.iter().map(|it| remark("local", it)))
            .chain(drift.warnings.iter().map(|it| remark("warning", it)))
            .chain(drift.blockers.iter().map(|it| remark("blocker", &blocker(it))));
        let text = lines.fold(if drift.is_none() { "no drift" } else { "drift" }.to_owned(), |text, line| {
            format!("{text}\n{line}")
        });
        match alike.iter_mut().find(|(other, _)| *other == text) {
            Some((_, nodes)) => nodes.push(node),
            None => alike.push((text, vec![node])),
        }
    }
    alike.iter().map(|(text, nodes)| format!("{}: {text}", nodes.join(", "))).collect::<Vec<_>>().join("\n")
}
