//! Version skew: which hops are allowed, and by which strategy.

use nodeagent_proto::{Plan, Problem, Result, Strategy, Version};

type Series = (u32, u32);

pub(crate) fn check_target(target: Series, cluster: Version) -> Result<()> {
    let (major, minor) = target;
    let choose = format!("choose a {}.{} version", cluster.major, cluster.minor);
    if target > cluster.series() {
        let detail = format!("{major}.{minor} is a newer minor than the apiserver, which runs {cluster}");
        Err(Problem::blocked(detail, format!("upgrade the control plane first, or {choose}")))
    } else if cluster.has_outrun(target) {
        Err(Problem::blocked(
            format!("{major}.{minor} is over three minors behind the apiserver, which runs {cluster}"),
            choose,
        ))
    } else if target < (1, 31) && cluster.series() >= (1, 31) {
        Err(Problem::blocked(
            format!("kubeadm {major}.{minor} cannot read the configuration of a {cluster} cluster"),
            choose,
        ))
    } else {
        Ok(())
    }
}

/// In place covers the hops that kubeadm supports: the same minor or the next.
pub(crate) fn choose_strategy(
    asked: Option<Strategy>,
    needs_rejoin: bool,
    from: Version,
    target: Series,
) -> Result<Strategy> {
    let is_short = target.0 == from.major && (from.minor..=from.minor + 1).contains(&target.1);
    match asked {
        Some(Strategy::InPlace) if needs_rejoin => {
            Err(Problem::invalid("--recreate-node and --clean-network are part of a rejoin", "add --strategy rejoin"))
        }
        Some(Strategy::InPlace) if !is_short => Err(Problem::blocked(
            format!(
                "in place, kubeadm goes from {from} only to the same minor or the next, not to {}.{}",
                target.0, target.1
            ),
            "use --strategy auto or rejoin",
        )),
        Some(strategy) => Ok(strategy),
        None => Ok(if is_short && !needs_rejoin { Strategy::InPlace } else { Strategy::Rejoin }),
    }
}

pub(crate) fn remark(plan: &mut Plan, from: Version, to: Version, cluster: Version) {
    if to > cluster {
        plan.notes.push(format!("{to} is a newer patch than the apiserver's {cluster}, which is allowed"));
    }
    if to.series() < cluster.series() {
        plan.warnings.push(format!(
            "kubeadm {to} is older than the {cluster} control plane, which kubeadm does not promise to support"
        ));
    }
    if to < from {
        plan.warnings.push(format!("This is a downgrade from {from}"));
    }
}

/// How a kubelet's version stands to the apiserver's, if they differ.
pub fn describe(kubelet: Version, apiserver: Version) -> Option<String> {
    let behind = i64::from(apiserver.minor) - i64::from(kubelet.minor);
    Some(match behind {
        _ if kubelet == apiserver => return None,
        ..0 => "newer minor than the apiserver: unsupported".into(),
        0 if kubelet > apiserver => "newer patch than the apiserver".into(),
        0 => "older patch".into(),
        1 => "1 minor behind".into(),
        2 => "2 minors behind".into(),
        3 => "3 minors behind: blocks the next cluster upgrade".into(),
        _ => format!("{behind} minors behind: unsupported"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        Version::within(text).unwrap()
    }

    #[test]
    fn the_target_must_suit_the_apiserver() {
        let allowed = |minor, cluster| check_target((1, minor), version(cluster)).is_ok();
        assert_eq!([30, 31, 32, 33].map(|minor| allowed(minor, "1.32.3")), [false, true, true, false]);
        assert_eq!([31, 32].map(|minor| allowed(minor, "1.35.0")), [false, true]);
    }

    #[test]
    fn auto_rejoins_for_every_hop_that_in_place_refuses() {
        let from = version("1.31.4");
        for (minor, auto) in
            [(30, Strategy::Rejoin), (31, Strategy::InPlace), (32, Strategy::InPlace), (33, Strategy::Rejoin)]
        {
            assert_eq!(choose_strategy(None, false, from, (1, minor)), Ok(auto));
            assert_eq!(
                choose_strategy(Some(Strategy::InPlace), false, from, (1, minor)).is_ok(),
                auto == Strategy::InPlace
            );
        }
        assert_eq!(choose_strategy(None, true, from, (1, 31)), Ok(Strategy::Rejoin));
    }

    #[test]
    fn a_newer_patch_than_the_apiserver_gets_a_note() {
        let mut plan = Plan::new("");
        remark(&mut plan, version("1.32.2"), version("1.32.9"), version("1.32.3"));
        assert!(plan.notes[0].contains("newer patch") && plan.warnings.is_empty() && plan.blockers.is_empty());
    }
}
