//! Options that keep a later minor's control plane from starting. They are taken from upstream's release notes, and a lab
//! test holds the flags up to 1.34 against the real programs.

use nodeagent_proto::Result;
use serde_json::Value;

use crate::{
    Paths,
    control_plane::{StaticPod, is_patched},
    kubelet::Flag,
    minors,
    static_pods::extra_flags,
};

type Series = (u32, u32);

const APISERVER: &str = "kube-apiserver";
const MANAGER: &str = "kube-controller-manager";

/// Each list is words between spaces.
pub const FLAGS: [(Series, &str, &str); 4] = [
    ((1, 31), APISERVER, "cloud-provider-gce-l7lb-src-cidrs cloud-provider-gce-lb-src-cidrs"),
    (
        (1, 31),
        MANAGER,
        "cloud-provider-gce-lb-src-cidrs horizontal-pod-autoscaler-upscale-delay horizontal-pod-autoscaler-downscale-delay \
        volume-host-cidr-denylist volume-host-allow-local-loopback",
    ),
    ((1, 33), APISERVER, "cloud-provider cloud-config"),
    ((1, 37), MANAGER, "concurrent-service-syncs"),
];
const ADMISSION_PLUGINS: [(Series, &str); 3] =
    [((1, 30), "SecurityContextDeny"), ((1, 31), "PersistentVolumeLabel"), ((1, 37), "PodGroupWorkloadExists")];
/// `--runtime-config` may not even turn these off.
const API_VERSIONS: [(Series, &str); 6] = [
    ((1, 31), "resource.k8s.io/v1alpha2"),
    ((1, 32), "coordination.k8s.io/v1alpha1"),
    ((1, 34), "networking.k8s.io/v1alpha1"),
    ((1, 35), "storagemigration.k8s.io/v1alpha1"),
    ((1, 36), "scheduling.k8s.io/v1alpha1 autoscaling/v2beta1 autoscaling/v2beta2"),
    ((1, 37), "scheduling.k8s.io/v1alpha2"),
];
const KUBEADM_GATES: [(Series, &str); 5] = [
    ((1, 31), "UpgradeAddonsBeforeControlPlane"),
    ((1, 33), "EtcdLearnerMode"),
    ((1, 35), "WaitForAllControlPlaneComponents"),
    ((1, 36), "ControlPlaneKubeletLocalMode"),
    ((1, 37), "NodeLocalCRISocket PublicKeysECDSA"),
];

/// It names no value of a flag but a known one, since that may be a secret.
#[derive(Debug)]
pub struct Removed {
    pub series: Series,
    pub component: &'static str,
    pub what: String,
    pub place: String,
}

fn removal(table: impl IntoIterator<Item = (Series, &'static str)>, word: &str) -> Option<Series> {
    table.into_iter().find(|(_, words)| words.split_whitespace().any(|old| old == word)).map(|(series, _)| series)
}

fn removed_in(component: &str, flag: &Flag, target: Series) -> Vec<(Series, String)> {
    let names = flag.value.split(',').filter_map(|pair| pair.split('=').next()).map(str::trim);
    let each = |kind: &str, find: &dyn Fn(&str) -> Option<Series>| {
        names.clone().filter_map(|name| Some((find(name)?, format!("the {kind} {name}")))).collect()
    };
    let version_of = |name: &str| name.split('/').take(2).collect::<Vec<_>>().join("/");
    match &*flag.name {
        "feature-gates" => each("feature gate", &|name| minors::removal_of_gate(target, name)),
        "enable-admission-plugins" | "disable-admission-plugins" => {
            each("admission plugin", &|name| removal(ADMISSION_PLUGINS, name))
        }
        "runtime-config" => each("API", &|name| removal(API_VERSIONS, &version_of(name))),
        "cloud-provider" if component == MANAGER && !["", "external"].contains(&&*flag.value) => {
            vec![((1, 32), "any --cloud-provider but external".into())]
        }
        name => {
            let own =
                FLAGS.into_iter().filter(|(_, whose, _)| *whose == component).map(|(series, _, words)| (series, words));
            Vec::from_iter(removal(own, name).map(|series| (series, format!("the flag --{name}"))))
        }
    }
}

/// What kubeadm would give this node's components from `config`, the ClusterConfiguration, and from its patches.
pub fn in_use(paths: &Paths, config: &Value, target: Series) -> Result<Vec<Removed>> {
    let mut found = Vec::new();
    for (component, section) in
        [(APISERVER, "apiServer"), (MANAGER, "controllerManager"), ("kube-scheduler", "scheduler")]
    {
        let configured = Flag::parse_all(extra_flags(&config[section]));
        let mut patched = StaticPod::read(paths, component)?.map(|pod| pod.flags()).unwrap_or_default();
        patched.retain(|flag| is_patched(paths, &format!("{component}.yaml: --{}", flag.name)));
        let places =
            [format!("{section}.extraArgs in kube-system/kubeadm-config"), paths.show(&paths.kubeadm_patches())];
        for (flags, place) in [configured, patched].into_iter().zip(places) {
            let removed = flags.iter().flat_map(|flag| removed_in(component, flag, target));
            found.extend(removed.map(|(series, what)| Removed { series, component, what, place: place.clone() }));
        }
    }
    for gate in config["featureGates"].as_object().into_iter().flat_map(|gates| gates.keys()) {
        found.extend(removal(KUBEADM_GATES, gate).map(|series| Removed {
            series,
            component: "kubeadm",
            what: format!("the feature gate {gate}"),
            place: "featureGates in kube-system/kubeadm-config".into(),
        }));
    }
    found.retain(|removed| removed.series <= target);
    Ok(found)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{control_plane::manifest, files};

    #[test]
    fn each_kind_is_found_from_the_minor_that_removes_it() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let command = ["--feature-gates=MemoryManager=true,Future=true", "--cloud-config=/only/by/hand"];
        let pod = json!({"spec": {"containers": [{"command": command}]}});
        files::write(&manifest(&paths, APISERVER), pod.to_string(), 0o600).unwrap();
        files::write(&paths.kubeadm_patches().join("kube-apiserver+json.json"), command[0], 0o600).unwrap();
        let config = json!({
            "apiServer": {"extraArgs": {
                "cloud-provider": "external",
                "enable-admission-plugins": "NodeRestriction, PersistentVolumeLabel",
                "runtime-config": "networking.k8s.io/v1alpha1/ipaddresses=false,api/all=true",
            }},
            "controllerManager": {"extraArgs": [{"name": "cloud-provider", "value": "external"}]},
            "featureGates": {"WaitForAllControlPlaneComponents": true},
        });
        let counts = [30, 31, 32, 33, 34, 35, 36].map(|minor| in_use(&paths, &config, (1, minor)).unwrap().len());
        assert_eq!(counts, [0, 1, 1, 2, 3, 4, 5]);
    }
}
