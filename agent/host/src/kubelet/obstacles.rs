//! What ends a kubelet only after the point where a trial of its flags and configuration stops.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    net::{IpAddr, UdpSocket},
};

use nodeagent_proto::quantity::thousandths;
use serde_json::Value;

use super::{
    Flag,
    checkpoints::{cpus, online_cpus, reserved_memory},
    cri_socket,
};
use crate::{Paths, files, launch::setting, pattern};

/// The flag and key of each file that must exist if it is named.
const NEEDED_FILES: [(&str, &str); 6] = [
    ("client-ca-file", "/authentication/x509/clientCAFile"),
    ("tls-cert-file", "/tlsCertFile"),
    ("tls-private-key-file", "/tlsPrivateKeyFile"),
    // The kubelet starts without it, but then no pod does.
    ("resolv-conf", "/resolvConf"),
    ("image-credential-provider-config", "/-"),
    ("image-credential-provider-bin-dir", "/-"),
];
const RESERVES: [(&str, &str); 2] = [("kube-reserved", "kubeReserved"), ("system-reserved", "systemReserved")];
const SIGNAL: &str = r"^(memory|allocatableMemory|pid|(node|image|container)fs)\.(available|inodesFree)$";

/// Why a kubelet with these flags and this configuration would not run, if that is known.
pub fn obstacle(paths: &Paths, flags: &[Flag], config: &Value) -> Option<String> {
    let settings = Settings { paths, flags, config };
    let checks = [
        Settings::missing_file,
        Settings::bad_reserve,
        Settings::bad_eviction,
        Settings::bad_cpu_policy,
        Settings::bad_memory_policy,
        Settings::bad_log_size,
        Settings::bad_sysctl,
        Settings::foreign_address,
        Settings::missing_cgroup,
        Settings::missing_socket,
    ];
    checks.iter().find_map(|check| check(&settings))
}

fn is_quantity(text: &str) -> bool {
    pattern(r"(?-u)^\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d+)?$").is_match(text)
}

struct Settings<'a> {
    paths: &'a Paths,
    flags: &'a [Flag],
    config: &'a Value,
}

impl Settings<'_> {
    fn get(&self, flag: &str, key: &str) -> Option<String> {
        setting(self.flags, self.config, flag, key).filter(|value| !value.is_empty())
    }

    /// As flags, these are such as `cpu=1,memory=1Gi` or `memory.available<1Gi`, and replace the file's whole map.
    fn map(&self, flag: &str, key: &str) -> Option<BTreeMap<String, String>> {
        let given: Vec<_> = self.flags.iter().filter(|found| found.name == flag).collect();
        if given.is_empty() {
            let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
            return Some(self.config[key].as_object()?.iter().map(|(name, it)| (name.clone(), text(it))).collect());
        }
        let pairs = given.iter().flat_map(|flag| flag.value.split(',')).filter_map(|pair| pair.split_once(['=', '<']));
        Some(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
    }

    /// In thousandths.
    fn reserved(&self, resource: &str) -> u128 {
        let amounts = RESERVES.iter().filter_map(|(flag, key)| self.map(flag, key)?.remove(resource));
        amounts.map(|amount| thousandths(&amount)).sum()
    }

    fn lacks(&self, file: &str) -> bool {
        self.paths.join(file).try_exists().is_ok_and(|exists| !exists)
    }

    fn missing_file(&self) -> Option<String> {
        // Windows' kubeadm respells these paths, and a join brings the cluster's CA.
        let is_brought = |file: &str| {
            let (file, ca) = (self.paths.join(file), self.paths.cluster_ca());
            // Kubespray's `pki` is a link.
            let is_in_pki = same_file::is_same_file(file.with_file_name(""), self.paths.pki()).unwrap_or(false);
            (file == ca || (is_in_pki && file.file_name() == ca.file_name())) && !self.paths.kubeconfig().exists()
        };
        let is_missing = |file: &String| cfg!(unix) && file.starts_with('/') && !is_brought(file) && self.lacks(file);
        NEEDED_FILES.iter().find_map(|(flag, key)| {
            self.get(flag, key).filter(is_missing).map(|file| format!("{file}, which is its {flag}, is missing"))
        })
    }

    fn bad_reserve(&self) -> Option<String> {
        for (flag, key) in RESERVES {
            for (resource, amount) in self.map(flag, key).unwrap_or_default() {
                if !["cpu", "memory", "ephemeral-storage", "pid"].contains(&&*resource) {
                    return Some(format!("{key} has {resource:?}, which cannot be reserved"));
                }
                if !is_quantity(&amount) {
                    return Some(format!("{key} has {resource}: {amount:?}, which is no quantity such as 500m or 1Gi"));
                }
            }
        }
        let info = files::read_text(&self.paths.join("proc/meminfo")).ok()??;
        let kibibytes: u128 = pattern(r"(?-u)MemTotal:\s*(\d+)").captures(&info)?[1].parse().ok()?;
        (self.reserved("memory") / 1000 > kibibytes * 1024)
            .then(|| "kubeReserved and systemReserved keep back more memory than the node has".into())
    }

    fn bad_eviction(&self) -> Option<String> {
        let graces = self.map("eviction-soft-grace-period", "evictionSoftGracePeriod").unwrap_or_default();
        for (flag, key) in [("eviction-hard", "evictionHard"), ("eviction-soft", "evictionSoft")] {
            for (signal, limit) in self.map(flag, key).unwrap_or_default() {
                if !pattern(SIGNAL).is_match(&signal) {
                    return Some(format!("{key} has {signal:?}, which is no eviction signal"));
                }
                if !is_quantity(limit.trim_end_matches('%')) {
                    return Some(format!("{key} has {signal}: {limit:?}, which is no quantity such as 1Gi or 10%"));
                }
                let is_off = ["0%", "100%"].contains(&&*limit);
                if key == "evictionSoft" && !is_off && !graces.contains_key(&signal) {
                    return Some(format!("evictionSoft has {signal}, which needs an evictionSoftGracePeriod"));
                }
            }
        }
        None
    }

    fn bad_cpu_policy(&self) -> Option<String> {
        let listed = cpus(&self.get("reserved-cpus", "/reservedSystemCPUs").unwrap_or_default());
        let online = online_cpus(self.paths).unwrap_or_default();
        if let Some(absent) = listed.difference(&online).next().filter(|_| !online.is_empty()) {
            return Some(format!("reservedSystemCPUs has processor {absent}, and the node does not"));
        }
        match &*self.get("cpu-manager-policy", "/cpuManagerPolicy")? {
            "none" => None,
            "static" => (listed.is_empty() && self.reserved("cpu") == 0).then(|| {
                "the static cpuManagerPolicy needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved".into()
            }),
            other => Some(format!("cpuManagerPolicy is {other:?}, and not none or static")),
        }
    }

    /// The hard threshold for memory, in thousandths. `None` if it is a share of the machine's.
    fn eviction_memory(&self) -> Option<u128> {
        let hard = self.map("eviction-hard", "evictionHard");
        let has_default = hard.is_none() || self.config["mergeDefaultEvictionSettings"] == true;
        let limit = hard.unwrap_or_default().remove("memory.available");
        let limit = limit.unwrap_or(if has_default { "100Mi" } else { "0" }.into());
        (!limit.ends_with('%')).then(|| thousandths(&limit))
    }

    fn bad_memory_policy(&self) -> Option<String> {
        match &*self.get("memory-manager-policy", "/memoryManagerPolicy")? {
            "Static" => {}
            "None" | "BestEffort" => return None,
            other => return Some(format!("memoryManagerPolicy is {other:?}, and not None or Static")),
        }
        let by_node = reserved_memory(self.flags, self.config).into_iter();
        let listed: u128 = by_node.filter(|((_, resource), _)| resource == "memory").map(|(_, bytes)| bytes).sum();
        let due = self.eviction_memory().map(|threshold| (threshold + self.reserved("memory")) / 1000);
        (listed == 0 || due.is_some_and(|due| due != listed)).then(|| {
            "the Static memoryManagerPolicy needs reservedMemory that adds up to the memory of kubeReserved, \
             systemReserved and evictionHard"
                .into()
        })
    }

    fn bad_log_size(&self) -> Option<String> {
        let size = self.get("container-log-max-size", "/containerLogMaxSize").filter(|size| !is_quantity(size))?;
        Some(format!("containerLogMaxSize is {size:?}, which is no quantity such as 10Mi"))
    }

    fn bad_sysctl(&self) -> Option<String> {
        let list = self.get("allowed-unsafe-sysctls", "/allowedUnsafeSysctls")?;
        let mut names = list.split(',').map(|name| name.trim_matches(['[', ']', '"', ' ']));
        let shared = names.find(|name| !pattern(r"^$|^(kernel|net|fs|user)[./]").is_match(name))?;
        Some(format!("allowedUnsafeSysctls has {shared:?}, which no pod has its own copy of"))
    }

    fn foreign_address(&self) -> Option<String> {
        let address: IpAddr =
            self.get("address", "/address")?.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified())?;
        let is_foreign = UdpSocket::bind((address, 0)).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable);
        is_foreign.then(|| format!("its address is {address}, which the node does not have"))
    }

    fn missing_cgroup(&self) -> Option<String> {
        let root = self.get("cgroup-root", "/cgroupRoot").filter(|_| self.config["cgroupsPerQOS"] != false)?;
        let top = root.split('/').find(|name| !name.is_empty())?;
        let names = [top.to_owned(), format!("{}.slice", top.replace('-', "_"))];
        let is_absent =
            |name: &String| ["", "memory/"].iter().all(|v1| self.lacks(&format!("sys/fs/cgroup/{v1}{name}")));
        (!self.lacks("sys/fs/cgroup") && names.iter().all(is_absent))
            .then(|| format!("its cgroupRoot {root} is missing"))
    }

    /// The runtime that kubeadm named has findings of its own.
    fn missing_socket(&self) -> Option<String> {
        let socket = Flag::last(self.flags, "container-runtime-endpoint")?.trim_start_matches("unix://");
        let is_other = socket.starts_with('/') && cri_socket(self.paths).trim_start_matches("unix://") != socket;
        (is_other && self.lacks(socket))
            .then(|| format!("{socket}, which is its container-runtime-endpoint, is missing"))
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn each_fatal_setting_is_named_and_its_sound_form_passes() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        for (file, text) in [
            ("srv/tls.crt", ""),
            ("proc/meminfo", "MemTotal:  4194304 kB\n"),
            ("sys/devices/system/cpu/online", "0-3\n"),
            ("sys/fs/cgroup/kubelet.slice/cgroup.procs", ""),
        ] {
            files::write(&paths.join(file), text, 0o600).unwrap();
        }
        let with = |text: &str| match text.starts_with("--") {
            true => obstacle(&paths, &Flag::parse_all(text.split(' ').map(Into::into)), &Value::Null),
            false => obstacle(&paths, &[], &serde_saphyr::from_str(text).unwrap()),
        };
        let memory = "memoryManagerPolicy: Static\nreservedMemory: [{limits: {memory: 1124Mi}}]";
        for (fatal, named, sound) in [
            ("tlsPrivateKeyFile: /srv/tls.key", "/srv/tls.key", "tlsCertFile: /srv/tls.crt\nresolvConf: ''"),
            ("cpuManagerPolicy: static", "reservedSystemCPUs", "cpuManagerPolicy: static\nkubeReserved: {cpu: '1'}"),
            ("cpuManagerPolicy: Static", "none or static", "cpuManagerPolicy: none"),
            ("reservedSystemCPUs: '0,63'", "processor 63", "reservedSystemCPUs: 0-1"),
            ("kubeReserved: {memory: 1GB}", "1GB", "kubeReserved: {memory: 1G, pid: '1000', cpu: '0.5'}"),
            ("--kube-reserved=disk=1Gi", "disk", "--kube-reserved=cpu=100m,ephemeral-storage=1Gi"),
            ("systemReserved: {memory: 900Gi}", "more memory", "systemReserved: {memory: 1Gi}"),
            ("containerLogMaxSize: 10MB", "10MB", "containerLogMaxSize: 10Mi"),
            ("evictionHard: {memory: 1Gi}", "no eviction signal", "evictionHard: {nodefs.inodesFree: 2.5%}"),
            ("evictionSoft: {memory.available: 1Gi}", "GracePeriod", "evictionSoft: {memory.available: 0%}"),
            (
                "--eviction-soft=pid.available<9",
                "GracePeriod",
                "--eviction-soft=pid.available<9 --eviction-soft-grace-period=pid.available=1m",
            ),
            ("memoryManagerPolicy: Static", "reservedMemory", "memoryManagerPolicy: None"),
            (memory, "adds up", &format!("{memory}\nkubeReserved: {{memory: 1Gi}}")),
            ("allowedUnsafeSysctls: [net.*, vm.swappiness]", "vm.swappiness", "allowedUnsafeSysctls: [kernel.msg*]"),
            ("address: 192.0.2.99", "192.0.2.99", "address: 127.0.0.1"),
            ("cgroupRoot: /nope", "/nope", "cgroupRoot: /kubelet"),
            ("--container-runtime-endpoint=unix:///run/gone", "/run/gone", "--container-runtime-endpoint=/srv/tls.crt"),
        ] {
            assert!(with(fatal).is_some_and(|why| why.contains(named)), "{fatal}: {:?}", with(fatal));
            assert_eq!(with(sound), None, "{sound}");
        }
    }
}
