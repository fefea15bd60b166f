//! One Node in full, a pod's fit on it, and edits of it.

use nodeagent_fleet::{
    cluster::nodes::Summary,
    describe::Description,
    edit::{Consequences, Draft},
    scheduling::Fit,
};
use nodeagent_proto::{Problem, Status, Unit, Version, kubelet_version};
use serde_json::json;

use super::{
    since,
    status::{self, node_status},
    table,
    text::{hanging, remark},
};

const EVENTS: usize = 20;

pub fn labels(node: &Summary) -> Vec<String> {
    node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect()
}

fn section(title: &str, headings: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        format!("{title}: none")
    } else {
        format!("{title}:\n  {}", hanging(&table(headings, rows), 2))
    }
}

fn overview(found: &Description) -> String {
    let (node, lines) =
        (&found.summary, |items: &[String]| if items.is_empty() { "none".into() } else { items.join("\n") });
    let addresses: Vec<_> = found.addresses.iter().map(|it| format!("{} {}", it.type_, it.address)).collect();
    let rows = [
        ("Node", Some(node.name.clone())),
        ("Status", Some(node_status(node))),
        ("Absence", node.absence.as_ref().map(ToString::to_string)),
        ("Roles", Some(lines(&node.roles))),
        ("Age", found.created.map(since)),
        ("Machine", found.machine.clone()),
        ("Addresses", Some(lines(&addresses))),
        ("Pod CIDRs", Some(lines(&node.pod_cidrs))),
        ("Labels", Some(lines(&labels(node)))),
        ("Taints", Some(lines(&found.taints))),
    ];
    table(&[], rows.into_iter().filter_map(|(label, text)| Some(vec![label.into(), text?])))
}

/// A Node's status is the kubelet's last word, and outlives the kubelet.
fn both_views(found: &Description, host: &Status) -> Vec<Vec<String>> {
    let (info, node) = (&found.system, &found.summary);
    let kubelet = host.service(Unit::Kubelet);
    let (runtime, installed) = (host.runtime.as_ref(), kubelet_version(&host.packages));
    let is_well = kubelet.is_some_and(|unit| unit.running) && runtime.is_some_and(|it| it.ready && it.network_ready);
    let name = host.membership.as_ref().map_or("not joined", |member| &member.node_name);
    let package = installed
        .map(|version| format!("{version} installed"))
        .or(host.distribution.as_ref().map(|it| it.name.clone()));
    let is_other_runtime =
        runtime.is_none_or(|it| Version::within(&it.version) != Version::within(&info.container_runtime_version));
    let rows = [
        ("name", node.name.clone(), status::part(host, "membership", || name.into()), name != node.name),
        ("kubelet", node_status(node), kubelet.map_or("unknown".into(), status::service), is_well != node.ready),
        (
            "version",
            info.kubelet_version.clone(),
            package.unwrap_or_else(|| status::part(host, "packages", || "-".into())),
            installed.is_some() && installed != node.kubelet_version,
        ),
        ("runtime", info.container_runtime_version.clone(), status::runtime(host), is_other_runtime),
        ("kernel", info.kernel_version.clone(), host.system.kernel.clone(), info.kernel_version != host.system.kernel),
        ("boot", info.boot_id.clone(), host.system.boot_id.clone(), info.boot_id != host.system.boot_id),
        ("reboot", String::new(), status::reboot(host), false),
        ("operation", String::new(), status::operation(host), false),
    ];
    rows.map(|(what, cluster, agent, differ)| {
        vec![what.into(), cluster, agent, if differ { "DIFFERS" } else { "" }.into()]
    })
    .into()
}

pub fn description(found: &Description, host: Result<&Status, &Problem>) -> String {
    let age = |time: Option<jiff::Timestamp>| time.map_or("-".into(), since);
    let conditions = found.conditions.iter().map(|it| {
        let [reason, message] = [&it.reason, &it.message].map(|text| text.clone().unwrap_or_default());
        vec![
            it.type_.clone(),
            it.status.clone(),
            age(it.last_transition_time.as_ref().map(|time| time.0)),
            reason,
            message,
        ]
    });
    let share =
        |amount: &str, percent: Option<u128>| percent.map_or(amount.into(), |percent| format!("{amount} ({percent}%)"));
    let resources = found.resources.iter().map(|it| {
        let limits = if it.limits == "0" { "-".into() } else { share(&it.limits, it.limits_percent) };
        vec![
            it.name.clone(),
            it.capacity.clone(),
            it.allocatable.clone(),
            share(&it.requests, it.requests_percent),
            limits,
        ]
    });
    let pods = found.pods.iter().map(|it| {
        let [cpu, memory] = ["cpu", "memory"].map(|name| it.requests.get(name).cloned().unwrap_or("-".into()));
        vec![it.pod.clone(), it.state.clone(), cpu, memory, age(it.created), it.owner.clone().unwrap_or("-".into())]
    });
    let events = found.events.iter().skip(found.events.len().saturating_sub(EVENTS)).map(|it| {
        let times = if it.count > 1 { format!(" (×{})", it.count) } else { String::new() };
        vec![age(it.last_seen), it.r#type.clone(), format!("{}{times}", it.reason), it.message.clone()]
    });
    let views = match host {
        Ok(host) => section("Both views", &["", "CLUSTER", "AGENT", ""], both_views(found, host)),
        Err(problem) => {
            let info = &found.system;
            format!(
                "System: kubelet {}, {}, kernel {}\nAgent: {problem}",
                info.kubelet_version, info.container_runtime_version, info.kernel_version
            )
        }
    };
    [
        overview(found),
        views,
        section("Conditions", &["TYPE", "STATUS", "FOR", "REASON", "MESSAGE"], conditions.collect()),
        section("Resources", &["RESOURCE", "CAPACITY", "ALLOCATABLE", "REQUESTS", "LIMITS"], resources.collect()),
        section("Pods", &["POD", "STATE", "CPU", "MEMORY", "AGE", "OWNER"], pods.collect()),
        section("Events", &["AGO", "TYPE", "REASON", "MESSAGE"], events.collect()),
    ]
    .join("\n\n")
}

pub fn fit(node: &str, fit: &Fit) -> String {
    let verdict = match (fit.fits, fit.runs_on.as_deref()) {
        (true, Some(own)) if own == node => format!("runs on {node}, and fits there"),
        (false, Some(own)) if own == node => format!("is on {node}, but could not be scheduled there now"),
        (fits, own) => {
            let now = own.map(|own| format!(" (it is on {own})")).unwrap_or_default();
            format!("{} run on {node}{now}", if fits { "can" } else { "cannot" })
        }
    };
    let rows =
        fit.reasons.iter().map(|it| vec![if it.holds { "ok" } else { "NO" }.into(), it.rule.into(), it.detail.clone()]);
    let mut parts = vec![format!("{} {verdict}\n  {}", fit.pod, hanging(&table(&[], rows), 2))];
    parts.extend((!fit.unchecked.is_empty()).then(|| format!("Not checked: {}", fit.unchecked.join(", "))));
    // Quoted, since a value such as true or 1 would not be a string in YAML.
    let toleration = |it: &_| {
        let fields =
            ["key", "operator", "value", "effect"].map(|key| json!(it).get(key).map(|value| format!("{key}: {value}")));
        format!("\n- {}", fields.into_iter().flatten().collect::<Vec<_>>().join("\n  "))
    };
    let lacking: String = fit.lacks_tolerations.iter().map(toleration).collect();
    parts.extend((!lacking.is_empty()).then(|| format!("It lacks these, for its pod spec:\n\ntolerations:{lacking}")));
    parts.join("\n\n")
}

pub fn edit(drafts: &[Draft], found: &Consequences) -> String {
    let changes =
        drafts.iter().flat_map(|draft| draft.changes.iter().map(|change| format!("{}: {change}", draft.node())));
    let mut lines: Vec<_> = changes.collect();
    if lines.is_empty() {
        return "Nothing to change.".into();
    }
    lines.extend(found.evictions.iter().map(|it| {
        let when = if it.after_seconds == 0 { "at once".into() } else { format!("after {} s", it.after_seconds) };
        remark("evicts", &format!("{} from {} {when}: {}", it.pod, it.node, it.why))
    }));
    lines.extend((!found.evictions.is_empty()).then(|| remark("warning", "No disruption budget holds those back")));
    lines.extend(found.stranded.iter().map(|it| remark("warning", &format!("{} {}", it.workload, it.why))));
    lines.extend(found.unchecked.iter().map(|why| remark("warning", &format!("Not checked: {why}"))));
    if found.evictions.is_empty() && found.stranded.is_empty() && found.unchecked.is_empty() {
        lines.push(remark("note", "No pod is evicted, and no workload is left with no node"));
    }
    lines.join("\n")
}
