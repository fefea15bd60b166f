//! What each minor of Kubernetes needs of a node that the one before did not. It is taken from upstream's source and
//! changelogs, and a lab test holds the rows up to 1.34 against the real kubelets.

use nodeagent_proto::{Problem, Result, Version, id};
use serde_json::Value;

use crate::{etcd::Member, kubelet::Flag};

type Series = (u32, u32);

pub struct Minor {
    pub series: Series,
    refuses_cgroup_v1: bool,
    /// The oldest containerd that its kubelet works with.
    containerd: Option<Version>,
    /// The etcd that its kubeadm brings, and the oldest release that may be upgraded to that.
    etcd: Option<(Series, Version)>,
    /// The kubelet dies on these. Each list is words between spaces.
    pub removed_flags: &'static str,
    pub removed_gates: &'static str,
    /// Host paths that kubeadm no longer mounts into the control plane.
    dropped_mounts: &'static str,
}

const fn version(major: u32, minor: u32, patch: u32) -> Version {
    Version { major, minor, patch }
}

const NOTHING_NEW: Minor = Minor {
    series: (1, 0),
    refuses_cgroup_v1: false,
    containerd: None,
    etcd: None,
    removed_flags: "",
    removed_gates: "",
    dropped_mounts: "",
};

/// The last minor whose release has been read. A later row has only what was announced.
pub const NEWEST: Series = (1, 37);

pub const TABLE: [Minor; 8] = [
    Minor {
        series: (1, 31),
        removed_flags: "keep-terminated-pod-volumes iptables-masquerade-bit iptables-drop-bit",
        removed_gates: "APIPriorityAndFairness ConsistentHTTPGetHandlers CSIMigrationRBD CSINodeExpandSecret \
            CustomResourceValidationExpressions DefaultHostNetworkHostPortsInPodTemplates InTreePluginAWSUnregister \
            InTreePluginAzureDiskUnregister InTreePluginAzureFileUnregister InTreePluginGCEUnregister \
            InTreePluginOpenStackUnregister InTreePluginRBDUnregister InTreePluginvSphereUnregister JobReadyPods \
            ReadWriteOncePod ServiceNodePortStaticSubrange SkipReadOnlyValidationGCE",
        dropped_mounts: "/etc/pki",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 32),
        removed_gates: "CloudDualStackNodeIPs DRAControlPlaneController HPAContainerMetrics KMSv2 KMSv2KDF \
            LegacyServiceAccountTokenCleanUp MinDomainsInPodTopologySpread NewVolumeManagerReconstruction \
            NodeOutOfServiceVolumeDetach PodHostIPs ServerSideApply ServerSideFieldValidation \
            StableLoadBalancerNodeSet ValidatingAdmissionPolicy ZeroLimitedNominalConcurrencyShares",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 33),
        removed_gates: "AdmissionWebhookMatchConditions APIListChunking AggregatedDiscoveryEndpoint AppArmor \
            AppArmorFields CPUManager DisableCloudProviders DisableKubeletCloudCredentialProviders \
            EfficientWatchResumption JobPodFailurePolicy KubeProxyDrainingTerminatingNodes \
            PDBUnhealthyPodEvictionPolicy PersistentVolumeLastPhaseTransitionTime RemainingItemCount \
            VolumeCapacityPriority WatchBookmark",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 34),
        etcd: Some(((3, 6), version(3, 5, 26))),
        removed_flags: "cloud-config register-schedulable",
        removed_gates: "DevicePluginCDIDevices ElasticIndexedJob LegacySidecarContainers PodDisruptionConditions \
            StatefulSetStartOrdinal",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 35),
        refuses_cgroup_v1: true,
        removed_flags: "pod-infra-container-image",
        removed_gates: "AllowServiceLBStatusOnNonLB ComponentSLIs CronJobsScheduledAnnotation LoadBalancerIPMode \
            PodIndexLabel ProbeHostPodSecurityStandards SizeMemoryBackedVolumes StatefulSetAutoDeletePVC \
            StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks UserNamespacesPodSecurityStandards",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 36),
        removed_gates: "CSIMigrationPortworx HonorPVReclaimPolicy InPlacePodVerticalScalingAllocatedStatus \
            InTreePluginPortworxUnregister MemoryManager ServiceTrafficDistribution \
            StructuredAuthorizationConfiguration TopologyAwareHints WatchFromStorageWithoutResourceVersion",
        dropped_mounts: "/usr/libexec/kubernetes/kubelet-plugins/volume/exec",
        ..NOTHING_NEW
    },
    Minor {
        series: (1, 37),
        etcd: Some(((3, 7), version(3, 6, 11))),
        removed_flags: "application-metrics-count-limit boot-id-file container-hints containerd containerd-namespace \
            enable-load-reader event-storage-age-limit event-storage-event-limit global-housekeeping-interval \
            log-cadvisor-usage machine-id-file storage-driver-user storage-driver-password storage-driver-host \
            storage-driver-db storage-driver-table storage-driver-secure storage-driver-buffer-duration",
        removed_gates: "AnyVolumeDataSource APIServerTracing BtreeWatchCache ConsistentListFromCache GangScheduling \
            OrderedNamespaceDeletion PreventStaticPodAPIReferences RelaxedDNSSearchValidation \
            ResilientWatchCacheInitialization RetryGenerateName SidecarContainers StreamingCollectionEncodingToJSON \
            StreamingCollectionEncodingToProtobuf WorkloadAwarePreemption",
        ..NOTHING_NEW
    },
    Minor { series: (1, 38), containerd: Some(version(2, 0, 0)), ..NOTHING_NEW },
];

fn up_to(target: Series) -> impl DoubleEndedIterator<Item = &'static Minor> {
    TABLE.iter().filter(move |minor| minor.series <= target)
}

/// Unless kubeadm and the kubelet are each told to bear with it.
pub fn refuses_cgroup_v1(target: Series) -> bool {
    up_to(target).any(|minor| minor.refuses_cgroup_v1)
}

pub fn has_removed_flag(target: Series, flag: &str) -> bool {
    up_to(target).any(|minor| minor.removed_flags.split(' ').any(|removed| removed == flag))
}

/// The minor that removed it from the kubelet and the control plane, which share their gates.
pub fn removal_of_gate(target: Series, gate: &str) -> Option<Series> {
    up_to(target).find(|minor| minor.removed_gates.split_whitespace().any(|old| old == gate)).map(|minor| minor.series)
}

/// For a minor that is newer than the table.
pub fn note(target: Series) -> Option<String> {
    (target > NEWEST).then(|| {
        format!(
            "This agent knows what Kubernetes needs of a node up to {}.{}; {}.{} is tried, with its own kubelet's and kubeadm's checks",
            NEWEST.0, NEWEST.1, target.0, target.1
        )
    })
}

/// Each `NAME=VALUE` of the flags that set gates.
fn gates_among(flags: &[Flag]) -> impl DoubleEndedIterator<Item = &str> {
    flags.iter().filter(|flag| flag.name == "feature-gates").flat_map(|flag| flag.value.split(','))
}

/// The flags, and the gates among them and in `config`, that a kubelet of this minor no longer has.
pub fn removed(target: Series, flags: &[Flag], config: &Value) -> Vec<String> {
    let in_file = config["featureGates"].as_object().into_iter().flatten().map(|(gate, _)| &**gate);
    let gates = gates_among(flags).filter_map(|pair| pair.split('=').next()).map(str::trim).chain(in_file);
    let is_removed = |gate: &&str| removal_of_gate(target, gate).is_some();
    let flags = flags.iter().filter(|flag| !flag.name.is_empty() && has_removed_flag(target, &flag.name));
    let gates = gates.filter(is_removed).map(|gate| format!("the feature gate {gate}"));
    flags.map(|flag| format!("the flag --{}", flag.name)).chain(gates).collect()
}

/// From 1.35 this gate brings back the moment of unreadiness that earlier kubelets give their pods when they start.
pub fn gate_that_forgets_readiness(flags: &[Flag], config: &Value) -> Option<&'static str> {
    const GATE: &str = "ChangeContainerStatusOnKubeletRestart";
    let given = gates_among(flags).filter_map(|pair| pair.split_once('=')).rfind(|(gate, _)| gate.trim() == GATE);
    let is_on = given.map_or(config["featureGates"][GATE] == true, |(_, on)| on.trim().starts_with(['1', 't', 'T']));
    is_on.then_some(GATE)
}

pub fn check_containerd(target: Series, has: Version) -> Result<()> {
    let Some(needed) = up_to(target).filter_map(|minor| minor.containerd).max().filter(|needed| has < *needed) else {
        return Ok(());
    };
    let detail = format!("kubelet {}.{} needs containerd {needed} or later, and not {has}", target.0, target.1);
    Err(Problem::blocked(detail, "run `nodeagent packages pin --containerd VERSION` first")
        .finding(id::RUNTIME_TOO_OLD))
}

/// The first releases of 1.34 take a worker's host name for its Node's, and fail when they find none.
pub fn check_upgrade_node(kubeadm: Version, node: &str, host_name: &str) -> Result<()> {
    if !(version(1, 34, 0)..version(1, 34, 2)).contains(&kubeadm) || node.eq_ignore_ascii_case(host_name) {
        return Ok(());
    }
    let detail =
        format!("kubeadm {kubeadm} cannot upgrade the worker {node} in place, since its host name is {host_name}");
    Err(Problem::blocked(detail, "take 1.34.2 or later, or --strategy rejoin"))
}

/// Whether every member may go to the etcd that kubeadm would bring: `tag`, if the cluster names one.
pub fn check_etcd(target: Series, tag: Option<Version>, members: &[Member]) -> Result<()> {
    let usual = up_to(target).rev().find_map(|minor| minor.etcd).map(|(series, _)| series);
    let Some(coming) = tag.map(Version::series).or(usual) else { return Ok(()) };
    let Some((_, oldest)) = TABLE.iter().filter_map(|minor| minor.etcd).find(|(series, _)| *series == coming) else {
        return Ok(());
    };
    let behind =
        |member: &Member| member.version.filter(|has| *has < oldest).map(|has| format!("{} runs {has}", member.name));
    let behind: Vec<_> = members.iter().filter_map(behind).collect();
    if behind.is_empty() {
        return Ok(());
    }
    let detail = format!(
        "kubeadm would bring etcd {}.{}, before which every member must run {oldest} or later, and {}",
        coming.0,
        coming.1,
        behind.join(", ")
    );
    let remedy = format!(
        "set etcd.local.imageTag to {oldest}-0 or later in kube-system/kubeadm-config, upgrade the control planes to the version that they have with --again, and take the tag out"
    );
    Err(Problem::blocked(detail, remedy).finding(id::ETCD_TOO_OLD))
}

/// Whether a line that `lines_lost` gave is of a mount that one kubeadm wrote, and this later one does not.
pub fn is_dropped_mount(wrote: Series, kubeadm: Series, line: &str) -> bool {
    let mut dropped = up_to(kubeadm).filter(|it| it.series > wrote).flat_map(|it| it.dropped_mounts.split_whitespace());
    dropped.any(|path| line.rsplit(": ").next() == Some(path))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::control_plane::lines_lost;

    #[test]
    fn a_flag_overrules_the_file_on_the_gate_that_forgets_readiness() {
        let on = json!({"featureGates": {"ChangeContainerStatusOnKubeletRestart": true}});
        let flags =
            |on| Flag::parse_all(vec![format!("--feature-gates=A=true,ChangeContainerStatusOnKubeletRestart={on}")]);
        let cases = [(vec![], &on), (flags(false), &on), (flags(true), &Value::Null), (vec![], &Value::Null)];
        assert_eq!(
            cases.map(|(flags, config)| gate_that_forgets_readiness(&flags, config).is_some()),
            [true, false, true, false]
        );
    }

    #[test]
    fn what_a_minor_removes_stays_removed() {
        let words =
            ["--cloud-config=/a", "--feature-gates=MemoryManager=true, Future=true", "--containerd=/b", "--v=2"];
        let (flags, config) = (Flag::parse_all(words.map(Into::into)), json!({"featureGates": {"CPUManager": true}}));
        let counts = [32, 33, 34, 35, 36, 37, 40].map(|minor| removed((1, minor), &flags, &config).len());
        assert_eq!(counts, [0, 1, 2, 2, 3, 4, 4]);
        assert_eq!([34, 35, 40].map(|minor| refuses_cgroup_v1((1, minor))), [false, true, true]);
        assert_eq!([37, 38].map(|minor| note((1, minor)).is_some()), [false, true]);
        assert_eq!([37, 38].map(|minor| check_containerd((1, minor), version(1, 7, 28)).is_ok()), [true, false]);
        assert!(check_containerd((1, 38), version(2, 1, 0)).is_ok());
    }

    #[test]
    fn etcd_takes_a_new_minor_only_from_a_late_patch() {
        for (minor, tag, versions, may) in [
            (33, "", "3.5.16 3.5.16", true),
            (34, "", "3.5.26 3.5.24", false),
            (34, "", "3.6.5 3.5.26", true),
            (34, "3.5.26-0", "3.5.21", true),
            (33, "3.6.5-0", "3.5.21", false),
            (36, "", "3.6.6", true),
            (37, "", "3.6.8", false),
            (37, "", "3.6.11 3.7.0", true),
        ] {
            let member = |it| Member {
                name: "cp".into(),
                is_own: false,
                is_healthy: true,
                votes: true,
                version: Version::within(it),
            };
            let members: Vec<_> = versions.split(' ').map(member).collect();
            assert_eq!(check_etcd((1, minor), Version::within(tag), &members).is_ok(), may, "{minor} {tag} {versions}");
        }
    }

    #[test]
    fn the_flex_volume_mount_that_1_36_drops_is_no_edit() {
        let dir = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
        let diff = format!(
            "--- /m/kube-controller-manager.yaml\n-    - mountPath: {dir}\n-      path: {dir}\n-      path: {dir}/own\n"
        );
        let dropped = |wrote, kubeadm| {
            lines_lost(&diff).iter().map(|line| is_dropped_mount((1, wrote), (1, kubeadm), line)).collect::<Vec<_>>()
        };
        assert_eq!(dropped(35, 36), [true, true, false]);
        assert_eq!([dropped(34, 35), dropped(36, 37)].concat(), [false; 6]);
    }
}
