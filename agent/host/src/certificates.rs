//! Kubernetes' certificates on a node, in files and in kubeconfigs, and which of them can be renewed here.

use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use nodeagent_pki::CertificateFacts;
use nodeagent_proto::{Problem, Result};

use crate::{
    Paths,
    control_plane::manifest,
    files,
    kubelet::{self, Credentials},
    owned::{self, Part},
};

pub const KUBELET_CLIENT: &str = "kubelet client";
pub const KUBELET_SERVING: &str = "kubelet serving";
const KUBECONFIGS: [&str; 4] = ["admin.conf", "super-admin.conf", "controller-manager.conf", "scheduler.conf"];
/// Each CA of kubeadm's, and what it signs in `pki`. The first signs the kubeconfigs too.
const SIGNED: [(&str, &[&str]); 3] = [
    ("ca", &["apiserver", "apiserver-kubelet-client"]),
    ("front-proxy-ca", &["front-proxy-client"]),
    ("etcd/ca", &["apiserver-etcd-client", "etcd/server", "etcd/peer", "etcd/healthcheck-client"]),
];

/// `None` if the file is missing, or is a kubeconfig that logs in some other way.
pub fn read(paths: &Paths, file: &Path) -> Result<Option<CertificateFacts>> {
    let pem = if file.extension().is_some_and(|end| end == "conf") {
        let config = kubelet::read_kubeconfig(file)?.unwrap_or_default();
        let user = &config["users"][0]["user"];
        let has_one = ["client-certificate", "client-certificate-data"].iter().any(|field| user[field].is_string());
        has_one.then(|| kubelet::pem(paths, &files::name_of(file), user, "client-certificate")).transpose()?
    } else {
        files::read(&paths.follow(paths.relative(file)))?
    };
    pem.map(|pem| CertificateFacts::of_pem(&pem).map_err(|problem| problem.during(paths.show(file)))).transpose()
}

/// One that the cluster has signed comes before the one that the kubelet made for itself.
fn serving_file(paths: &Paths) -> Option<PathBuf> {
    let all = owned::find(paths, &[Part::ServingKeys]).unwrap_or_default();
    let named = |name: &&str| all.iter().find(|file| file.ends_with(name)).cloned();
    ["kubelet-server-current.pem", "kubelet.crt"].iter().find_map(named)
}

/// Each with its name, soonest to expire first, after those that cannot be read.
pub fn all(paths: &Paths) -> Vec<Result<(String, CertificateFacts)>> {
    let client = Credentials::read(paths).transpose().map(|found| Ok((KUBELET_CLIENT.into(), found?.facts()?)));
    let mut all = Vec::from_iter(client);
    let mut named: Vec<_> = KUBECONFIGS.iter().map(|name| ((*name).into(), paths.kubernetes().join(name))).collect();
    named.extend(serving_file(paths).map(|file| (KUBELET_SERVING.to_owned(), file)));
    for listed in [paths.pki(), paths.pki().join("etcd")].map(|dir| files::list(&dir)) {
        let found = listed.map_err(|problem| all.push(Err(problem))).unwrap_or_default().into_iter();
        let found = found.filter(|file| file.extension().is_some_and(|end| end == "crt"));
        named.extend(found.map(|file| (file.strip_prefix(paths.pki()).unwrap_or(&file).display().to_string(), file)));
    }
    all.extend(named.into_iter().filter_map(|(name, file)| Some(read(paths, &file).transpose()?.map(|it| (name, it)))));
    all.sort_by_key(|found| found.as_ref().ok().map(|(_, facts)| facts.not_after));
    all
}

/// A kubelet renews its own by nine tenths of its life at the latest.
pub fn is_overdue(facts: &CertificateFacts) -> bool {
    let notice = (facts.not_after.duration_since(facts.not_before) / 10).min(SignedDuration::from_hours(30 * 24));
    facts.not_after.duration_since(Timestamp::now()) < notice
}

/// The serving certificate that the kubelet made for itself, if it is near its end. It makes another only if that is gone.
pub fn worn_serving_certificate(paths: &Paths) -> Option<PathBuf> {
    let is_worn = |facts: CertificateFacts| facts.issuer.contains("-ca@") && facts.is_expiring();
    serving_file(paths).filter(|file| read(paths, file).ok().flatten().is_some_and(is_worn))
}

/// An etcd that is not kubeadm's has a CA of its own.
fn authorities(paths: &Paths) -> &'static [(&'static str, &'static [&'static str])] {
    if manifest(paths, "etcd").exists() { &SIGNED } else { &SIGNED[..2] }
}

/// Whether a renewal would replace this one of [`all`], and it is old enough for that to be of use.
pub fn is_worn(paths: &Paths, name: &str, facts: &CertificateFacts) -> bool {
    let life = facts.not_after.duration_since(facts.not_before);
    match name {
        KUBELET_CLIENT => is_overdue(facts),
        KUBELET_SERVING => worn_serving_certificate(paths).is_some(),
        _ => {
            Timestamp::now().duration_since(facts.not_before) >= life / 3
                && manifest(paths, "kube-apiserver").exists()
                && [paths.pki(), paths.kubernetes()].iter().any(|dir| renewable(paths).contains(&dir.join(name)))
        }
    }
}

/// The files that kubeadm renews on this control plane.
pub fn renewable(paths: &Paths) -> Vec<PathBuf> {
    let signed = authorities(paths).iter().flat_map(|(_, names)| *names);
    let all = signed.map(|name| paths.pki().join(format!("{name}.crt")));
    all.chain(KUBECONFIGS.map(|name| paths.kubernetes().join(name))).filter(|file| file.exists()).collect()
}

/// Fails unless every CA is here with its key, is still valid, and has issued what kubeadm would have it sign again.
pub fn check_authorities(paths: &Paths) -> Result<()> {
    for (name, signed) in authorities(paths) {
        let [certificate, key] = ["crt", "key"].map(|end| paths.pki().join(format!("{name}.{end}")));
        let Some(facts) = read(paths, &certificate)?.filter(|_| key.exists()) else {
            return Err(Problem::blocked(
                format!("the cluster has an external CA: {} is not on this node", paths.show(&key)),
                "have that CA sign the requests of `kubeadm certs generate-csr`",
            ));
        };
        if facts.has_expired() {
            return Err(Problem::blocked(
                format!("the CA in {} expired at {:.0}", paths.show(&certificate), facts.not_after),
                "replace it, as under \"Manual Rotation of CA Certificates\" in Kubernetes' documentation",
            ));
        }
        let kubeconfigs = KUBECONFIGS.iter().filter(|_| *name == "ca").map(|it| paths.kubernetes().join(it));
        for file in signed.iter().map(|it| paths.pki().join(format!("{it}.crt"))).chain(kubeconfigs) {
            if let Some(other) = read(paths, &file).ok().flatten().filter(|it| it.issuer != facts.common_name) {
                return Err(Problem::blocked(
                    format!("{} is from an external CA, {:?}, and would be replaced", paths.show(&file), other.issuer),
                    "have that CA renew it, and renew the others with `kubeadm certs renew NAME`",
                ));
            }
        }
    }
    Ok(())
}
