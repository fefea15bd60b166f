//! One look at the whole machine. A part that cannot be read is named, and the rest is still shown.

use futures::future::OptionFuture;
use nodeagent_proto::{
    Certificate, Context, Distribution, RebootAnswer, RebootNeed, Result, Status, System, Unavailable, Unit,
};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind};

use crate::{Host, Paths, boot, certificates, distribution::Installed, files, kubelet};

fn system(paths: &Paths, reboot: RebootNeed, unavailable: &mut Vec<Unavailable>) -> System {
    let wanted =
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()).with_cpu(CpuRefreshKind::nothing());
    let machine =
        readable(unavailable, "memory", sysinfo::System::new_with_specifics(wanted).context("measuring the machine"));
    let measure = |read: fn(&sysinfo::System) -> u64| machine.as_ref().map_or(0, read);
    let (disk_bytes, disk_available_bytes) =
        readable(unavailable, "disk", files::disk_space(&paths.join("var/lib"))).unwrap_or_default();
    if !reboot.answer.is_known() {
        unavailable.push(Unavailable { part: "reboot".into(), reason: reboot.reason.clone() });
    }
    let os = [sysinfo::System::name(), sysinfo::System::os_version()];
    System {
        hostname: crate::os::hostname(),
        os: os.into_iter().flatten().collect::<Vec<_>>().join(" "),
        kernel: sysinfo::System::kernel_version().unwrap_or_default(),
        architecture: sysinfo::System::cpu_arch(),
        boot_id: boot::id(paths),
        machine_id: Some(boot::machine_id(paths)).filter(|id| !id.is_empty()),
        uptime_seconds: sysinfo::System::uptime().unwrap_or_default(),
        cpus: machine.as_ref().map_or(0, |machine| machine.cpus().len()),
        // Windows keeps none.
        load: if cfg!(windows) { 0.0 } else { sysinfo::System::load_average().map_or(0.0, |load| load.one) },
        memory_bytes: measure(sysinfo::System::total_memory),
        memory_available_bytes: measure(sysinfo::System::available_memory),
        disk_bytes,
        disk_available_bytes,
        reboot_required: reboot.answer == RebootAnswer::Required,
        reboot: Some(reboot),
    }
}

fn readable<T>(unavailable: &mut Vec<Unavailable>, part: &str, outcome: Result<T>) -> Option<T> {
    outcome.map_err(|problem| unavailable.push(Unavailable { part: part.to_owned(), reason: problem.detail })).ok()
}

impl Host {
    pub fn running_kernel(&self) -> String {
        sysinfo::System::kernel_version().unwrap_or_default()
    }

    #[cfg(windows)]
    pub fn installed_kernels(&self) -> nodeagent_proto::Result<Vec<String>> {
        Ok(Vec::new())
    }

    #[cfg(windows)]
    pub async fn reboot_need(&self) -> RebootNeed {
        match crate::windows::registry::pending_reboot() {
            Some(who) => RebootAnswer::Required.because(format!("{who} is waiting for it")),
            None => RebootAnswer::NotRequired.because("no update or feature is waiting for it"),
        }
    }

    async fn distribution(&self) -> Option<Distribution> {
        let found = Installed::find(&self.paths)?;
        let system_agent = self.services.state_by_name("rancher-system-agent.service").await.ok().flatten();
        Some(Distribution { name: found.name().into(), unit: found.unit.into(), system_agent })
    }

    async fn stopped_static_pods(&self, socket: &str) -> Result<Vec<String>> {
        let mut names: Vec<_> =
            crate::static_pods::defined(&self.paths)?.into_iter().map(|(_, name, _)| name).collect();
        if !names.is_empty() {
            let mut pods = self.runtime.pods(socket).await?;
            pods.retain(|pod| pod.is_static && !pod.running_containers.is_empty());
            names.retain(|name| !pods.iter().any(|pod| pod.name.starts_with(&format!("{name}-"))));
        }
        Ok(names)
    }

    pub async fn status(&self) -> Status {
        let socket = kubelet::cri_socket(&self.paths);
        let services = futures::future::try_join_all(Unit::ALL.map(|unit| self.services.state(unit)));
        let runtime_package = async {
            // Some platforms have no such package.
            let Ok(package) = self.packages.runtime() else { return Ok(None) };
            package.installed().await
        };
        let (packages, runtime_package, services, runtime, reboot) = tokio::join!(
            self.packages.installed(),
            runtime_package,
            services,
            self.runtime.status(&socket),
            self.reboot_need()
        );
        let mut unavailable = Vec::new();
        let pid = services.iter().flatten().find(|found| found.unit == Unit::Kubelet).and_then(|found| found.pid);
        let running_kubelet = OptionFuture::from(pid.map(|pid| self.kubelet.other_program(pid))).await.flatten();
        let stopped = OptionFuture::from(runtime.is_ok().then(|| self.stopped_static_pods(&socket))).await;
        Status {
            running_kubelet,
            stopped_static_pods: stopped
                .and_then(|stopped| readable(&mut unavailable, "stopped_static_pods", stopped))
                .unwrap_or_default(),
            agent: None,
            packages: readable(&mut unavailable, "packages", packages).unwrap_or_default(),
            runtime_package: readable(&mut unavailable, "runtime_package", runtime_package).flatten(),
            services: readable(&mut unavailable, "services", services).unwrap_or_default(),
            distribution: self.distribution().await,
            runtime: readable(&mut unavailable, "runtime", runtime),
            membership: readable(&mut unavailable, "membership", kubelet::membership(&self.paths)).flatten(),
            certificates: certificates::all(&self.paths)
                .into_iter()
                .filter_map(|certificate| readable(&mut unavailable, "certificates", certificate))
                .map(|(name, facts)| Certificate {
                    worn: certificates::is_worn(&self.paths, &name, &facts),
                    name,
                    expires: facts.not_after,
                })
                .collect(),
            system: system(&self.paths, reboot, &mut unavailable),
            operation: None,
            unavailable,
        }
    }
}
