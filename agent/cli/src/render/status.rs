//! Machines and nodes.

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::cluster::nodes::Summary;
use nodeagent_proto::{Certificate, Package, Service, Status, Unit};

use super::{bytes, rough, since, table};

pub fn node_status(node: &Summary) -> String {
    let overdue = if node.absence.as_ref().is_some_and(|absence| absence.is_overdue()) { ", overdue" } else { "" };
    format!(
        "{}{}{overdue}",
        if node.ready { "Ready" } else { "NotReady" },
        if node.cordoned { ", cordoned" } else { "" }
    )
}

pub fn service(service: &Service) -> String {
    if !service.installed {
        return "not installed".into();
    }
    let running_for = service.since.map(|start| format!(" for {}", since(start))).unwrap_or_default();
    let restarts = if service.restarts > 0 { format!(", restarted {} times", service.restarts) } else { String::new() };
    format!("{}{running_for}, {}{restarts}", service.state, if service.enabled { "enabled" } else { "disabled" })
}

pub fn hold(package: &Package) -> String {
    format!(
        "{}{}",
        if package.held { "held" } else { "not held" },
        if package.intact { "" } else { ", HALF-INSTALLED" }
    )
}

fn expiry(certificate: &Certificate) -> String {
    let Certificate { name, expires, .. } = certificate;
    let date = expires.strftime("%Y-%m-%d");
    if *expires < Timestamp::now() {
        format!("{name} EXPIRED on {date}")
    } else {
        format!("{name} expires {date}, in {}", since(*expires))
    }
}

/// Each part's text, or why it could not be read.
pub fn part(status: &Status, name: &str, text: impl FnOnce() -> String) -> String {
    status.why_unavailable(name).map_or_else(text, |reason| format!("unknown: {reason}"))
}

pub fn reboot(status: &Status) -> String {
    part(status, "reboot", || match (&status.system.reboot, status.system.reboot_required) {
        (Some(need), true) => format!("REQUIRED: {}", need.reason),
        (Some(_), false) => "not required".into(),
        (None, true) => "REQUIRED".into(),
        (None, false) => "unknown: the agent is too old to tell".into(),
    })
}

fn or_else(lines: Vec<String>, nothing: &str) -> String {
    if lines.is_empty() { nothing.to_owned() } else { lines.join("\n") }
}

pub fn runtime(status: &Status) -> String {
    let Some(runtime) = &status.runtime else { return "unknown".into() };
    let word = |is_ready| if is_ready { "ready" } else { "NOT READY" };
    let why = runtime.messages.iter().map(|message| format!("\n{message}")).collect::<String>();
    format!(
        "{} {}, {}, pod network {}{why}",
        runtime.name,
        runtime.version,
        word(runtime.ready),
        word(runtime.network_ready)
    )
}

pub fn operation(status: &Status) -> String {
    status.operation.as_ref().map_or(part(status, "operation", || "none".into()), |current| {
        let step = current.step.as_ref().map(|step| format!(" at step {step}")).unwrap_or_default();
        format!("{} ({}), {}{step}, begun by {}", current.id, current.title, current.state, current.caller)
    })
}

pub fn screen(name: &str, status: &Status) -> String {
    let system = &status.system;
    let uptime = rough(SignedDuration::from_secs(system.uptime_seconds.try_into().unwrap_or_default()));
    let agent = || {
        let describe = |agent: &nodeagent_proto::AgentInfo| match &agent.name {
            Some(name) => format!("{}, serving as {name}", agent.version),
            None => format!("{}, serving locally only: it has no usable identity", agent.version),
        };
        status.agent.as_ref().map(describe).unwrap_or_default()
    };
    let cluster = || {
        status
            .membership
            .as_ref()
            .map_or("not joined".into(), |member| format!("{} {} of {}", member.role, member.node_name, member.server))
    };
    let packages = || {
        let all = status.packages.iter().map(|found| format!("{} {}, {}", found.name, found.version, hold(found)));
        let running =
            status.running_kubelet.iter().map(|own| format!("RUNNING: kubelet {}, from {}", own.version, own.path));
        or_else(all.chain(running).collect(), "no Kubernetes packages")
    };
    let services = || match (&status.distribution, status.service(Unit::Kubelet)) {
        (Some(own), Some(unit)) => {
            let beside =
                own.system_agent.as_ref().map(|state| format!("\nrancher-system-agent {state}")).unwrap_or_default();
            format!("{} {}: {} runs the kubelet{beside}", own.unit, service(unit), own.name)
        }
        _ => {
            or_else(status.services.iter().map(|found| format!("{} {}", found.unit, service(found))).collect(), "none")
        }
    };
    let (own, kubernetes): (Vec<_>, Vec<_>) =
        status.certificates.iter().partition(|certificate| certificate.name.starts_with("nodeagent"));
    let mut certificates: Vec<_> =
        kubernetes.iter().take(2).chain(&own).map(|certificate| expiry(certificate)).collect();
    certificates.extend((kubernetes.len() > 2).then(|| format!("{} more expire later", kubernetes.len() - 2)));
    let stale = status.unavailable.iter().filter(|missing| missing.part == "identity");
    certificates.extend(stale.map(|missing| format!("NOT IN USE: {}", missing.reason)));
    let unread = status.unavailable.iter().filter(|missing| missing.part == "certificates");
    certificates.extend(unread.map(|missing| format!("unknown: {}", missing.reason)));
    let (memory, disk) = (bytes(system.memory_available_bytes), bytes(system.disk_available_bytes));
    let rows = [
        ("Node", name.to_owned()),
        ("Agent", part(status, "agent", agent)),
        ("System", format!("{}, kernel {}, {}, up {uptime}", system.os, system.kernel, system.architecture)),
        ("CPU", format!("{} cores, load {:.2}", system.cpus, system.load)),
        ("Memory", part(status, "memory", || format!("{memory} available of {}", bytes(system.memory_bytes)))),
        ("Disk", part(status, "disk", || format!("{disk} available of {} for /var/lib", bytes(system.disk_bytes)))),
        ("Packages", part(status, "packages", packages)),
        ("Services", part(status, "services", services)),
        ("Runtime", part(status, "runtime", || runtime(status))),
        ("Cluster", part(status, "membership", cluster)),
        ("Certificates", or_else(certificates, "none found")),
        ("Reboot", reboot(status)),
        ("Operation", operation(status)),
    ];
    table(&[], rows.into_iter().map(|(label, text)| vec![label.into(), text]))
}

pub const COLUMNS: [&str; 7] = ["NODE", "KUBELET", "HOLD", "SERVICE", "RUNTIME", "REBOOT", "OPERATION"];

pub fn row(name: &str, status: &Status) -> Vec<String> {
    let kubelet = status.packages.iter().find(|package| package.name == "kubelet");
    let runtime = match &status.runtime {
        Some(runtime) if runtime.ready && runtime.network_ready => "ready",
        Some(runtime) if runtime.ready => "no pod network",
        _ => "not ready",
    };
    let idle = if status.why_unavailable("operation").is_some() { "journal unusable" } else { "-" };
    let no_package = if status.why_unavailable("packages").is_some() { "unknown" } else { "-" };
    let reboot = match &status.system.reboot {
        _ if status.system.reboot_required => "required",
        Some(need) if need.answer.is_known() => "-",
        _ => "unknown",
    };
    vec![
        name.to_owned(),
        status
            .distribution
            .as_ref()
            .map(|own| own.unit.clone())
            .or(status.running_kubelet.as_ref().map(|own| format!("{} (running)", own.version)))
            .or(kubelet.map(|package| package.version.clone()))
            .unwrap_or(no_package.into()),
        kubelet.map_or(no_package.into(), hold),
        status.service(Unit::Kubelet).map_or("unknown".into(), |service| service.state.clone()),
        runtime.into(),
        reboot.into(),
        status.operation.as_ref().map_or(idle.into(), |current| format!("{} ({})", current.title, current.state)),
    ]
}
