//! Prometheus metrics. Counters live as long as the process; gauges are read from the machine at each scrape.

use nodeagent_proto::{Context, Finding, Operation, OsUpdates, Result, State, Status, VERSION};
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};

const CONSTANT: &str = "names and labels are constants";

pub struct Metrics {
    requests: IntCounterVec,
    operations: IntCounterVec,
    steps: HistogramVec,
    /// These three are as of the last time that someone asked: finding them out takes too long for a scrape.
    findings: GaugeVec,
    updates: GaugeVec,
    checked: GaugeVec,
}

impl Default for Metrics {
    fn default() -> Self {
        let counter =
            |name: &str, help: &str, labels| IntCounterVec::new(Opts::new(name, help), labels).expect(CONSTANT);
        let steps = HistogramOpts::new("step_duration_seconds", "How long the steps of ended operations took.");
        let gauge = |name: &str, help: &str, labels| GaugeVec::new(Opts::new(name, help), labels).expect(CONSTANT);
        Self {
            findings: gauge("finding", "A finding of doctor's last run.", &["id", "severity"]),
            updates: gauge("pending_updates", "The system's updates at the last look.", &["kind"]),
            checked: gauge("checked_timestamp_seconds", "When findings or updates were last looked for.", &["what"]),
            requests: counter("requests_total", "API requests, by the status of their answer.", &["status"]),
            operations: counter("operations_total", "Operations that have ended.", &["kind", "state"]),
            steps: HistogramVec::new(steps.buckets(vec![0.1, 0.5, 2.0, 10.0, 30.0, 120.0, 600.0]), &["step"])
                .expect(CONSTANT),
        }
    }
}

fn add_gauges(registry: &Registry, status: &Status) -> prometheus::Result<()> {
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    gauge("build_info", "The agent's version.", &["version"])?.with_label_values(&[VERSION]).set(1.0);
    let reboot = gauge("reboot_required", "Whether the machine asks for a reboot.", &[])?;
    // What is not known has no sample, since a zero would say that all is well.
    if status.why_unavailable("reboot").is_none() {
        reboot.with_label_values::<&str>(&[]).set(status.system.reboot_required.into());
    }
    let unavailable = gauge("status_unavailable", "A part of the status that could not be read.", &["part"])?;
    status.unavailable.iter().for_each(|missing| unavailable.with_label_values(&[&missing.part]).set(1.0));

    let current = gauge("operation_state", "Whether an unfinished operation is in this state.", &["state"])?;
    let has_journal = status.why_unavailable("operation").is_none();
    for state in [State::Running, State::RollingBack, State::Parked].into_iter().filter(|_| has_journal) {
        let holds = status.operation.as_ref().is_some_and(|operation| operation.state == state);
        current.with_label_values(&[state.to_string()]).set(holds.into());
    }
    let active = gauge("unit_active", "Whether the unit is running.", &["unit"])?;
    let enabled = gauge("unit_enabled", "Whether the unit starts at boot.", &["unit"])?;
    for service in &status.services {
        active.with_label_values(&[service.unit.to_string()]).set(service.running.into());
        enabled.with_label_values(&[service.unit.to_string()]).set(service.enabled.into());
    }
    let packages = gauge("package_info", "An installed Kubernetes package.", &["package", "version", "held"])?;
    for package in &status.packages {
        packages.with_label_values(&[&package.name, &package.version, &package.held.to_string()]).set(1.0);
    }
    let runtime = gauge("runtime_info", "The container runtime, if it answers.", &["runtime", "version"])?;
    status.runtime.iter().for_each(|found| runtime.with_label_values(&[&found.name, &found.version]).set(1.0));
    let expiry = gauge("certificate_expiry_timestamp_seconds", "When the certificate expires.", &["certificate"])?;
    for certificate in &status.certificates {
        expiry.with_label_values(&[&certificate.name]).set(certificate.expires.as_second() as f64);
    }
    Ok(())
}

impl Metrics {
    pub fn answered(&self, status: &str) {
        self.requests.with_label_values(&[status]).inc();
    }

    pub fn ended(&self, Operation { intent, progress, .. }: &Operation) {
        self.operations.with_label_values(&[intent.kind(), progress.state.to_string()]).inc();
        for (step, ended) in progress.steps.iter().filter_map(|step| Some((step, step.ended?))) {
            self.steps.with_label_values(&[&step.id]).observe(ended.duration_since(step.started).as_secs_f64());
        }
    }

    fn has_checked(&self, what: &str) {
        self.checked.with_label_values(&[what]).set(jiff::Timestamp::now().as_second() as f64);
    }

    pub fn found(&self, findings: &[Finding]) {
        self.findings.reset();
        findings.iter().for_each(|it| self.findings.with_label_values(&[&it.id, &it.severity.to_string()]).set(1.0));
        self.has_checked("findings");
    }

    pub fn listed(&self, updates: &OsUpdates) {
        self.updates.reset();
        let all = updates.unsupported.is_none().then_some(updates.updates.len());
        for (kind, count) in [("all", all), ("security", updates.security_updates())] {
            count.iter().for_each(|count| self.updates.with_label_values(&[kind]).set(*count as f64));
        }
        self.has_checked("updates");
    }

    pub fn render(&self, status: &Status) -> Result<String> {
        let render = || {
            let registry = Registry::new_custom(Some("nodeagent".into()), None)?;
            registry.register(Box::new(self.requests.clone()))?;
            registry.register(Box::new(self.operations.clone()))?;
            registry.register(Box::new(self.steps.clone()))?;
            for gauge in [&self.findings, &self.updates, &self.checked] {
                registry.register(Box::new(gauge.clone()))?;
            }
            add_gauges(&registry, status)?;
            TextEncoder::new().encode_to_string(&registry.gather())
        };
        render().context("writing metrics")
    }
}
