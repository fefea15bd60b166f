//! kubeadm's failures, in doctor's terms.

use nodeagent_proto::{Problem, id};

const SIGNS: [(&str, &str); 16] = [
    ("Port-10250", id::PORT_IN_USE),
    ("FileAvailable-", id::JOIN_LEFTOVERS),
    ("and status \"Ready\" already exists", id::NODE_NAME_TAKEN),
    ("JWS sign", id::TOKEN_INVALID),
    ("is invalid for this cluster or it has expired", id::TOKEN_INVALID),
    ("are pinned", id::CA_HASH_MISMATCH),
    ("proxyconnect", id::PROXY_INTERCEPTS),
    ("Z is before 2", id::CLOCK_SKEW),
    ("multiple CRI endpoints", id::RUNTIME_AMBIGUOUS),
    ("unknown service runtime.", id::CRI_DISABLED),
    ("ERROR CRI", id::RUNTIME_DOWN),
    ("ipv4-ip_forward", id::FORWARDING_OFF),
    ("bridge-nf-call-iptables", id::BRIDGE_NETFILTER_OFF),
    ("swap on", id::SWAP_ON),
    ("kubelet is not healthy", id::KUBELET_CRASHING),
    ("kubelet exits as soon as it starts", id::KUBELET_CRASHING),
];

/// Names the finding that a failure is a case of. Warnings are passed over: kubeadm goes on after them.
pub fn translate(problem: Problem) -> Problem {
    let fatal = || problem.detail.lines().filter(|line| !line.contains("[WARNING"));
    match SIGNS.iter().find(|(sign, _)| {
        problem.finding.is_none() && problem.detail.starts_with("kube") && fatal().any(|line| line.contains(sign))
    }) {
        Some((_, id)) => {
            let remedy = problem
                .remedy
                .clone()
                .unwrap_or("`nodeagent doctor` on this node gives the evidence and the remedy".into());
            problem.remedy(remedy).finding(id)
        }
        None => problem,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_named_and_not_a_warning_before_it() {
        for (said, id) in [
            ("[WARNING X]: swap on\n[ERROR Port-10250]: Port 10250 is in use", Some(id::PORT_IN_USE)),
            ("could not find a JWS signature in the cluster-info ConfigMap", Some(id::TOKEN_INVALID)),
            ("kubelet exits as soon as it starts: running with swap on is not supported", Some(id::SWAP_ON)),
            ("[WARNING HTTPProxy]: proxyconnect\nsomething new", None),
        ] {
            assert_eq!(translate(Problem::failed(format!("kubeadm failed:\n{said}"))).finding.as_deref(), id);
        }
    }
}
