//! What an agent worked out while it planned. The wire has it as text by name, and it is read here alone.

use nodeagent_client::Client;
use nodeagent_proto::{Intent, Plan, Problem, Result, Status, Version, VersionRequest};

#[derive(Default)]
pub struct HostFacts {
    node_name: Option<String>,
    /// The exact package that it would install.
    pub package_version: Option<String>,
    pub kubelet_version: Option<Version>,
    pub control_plane_version: Option<Version>,
    pub restore_point: Option<String>,
    /// `None` where that was not looked at.
    pub packages_differ: Option<bool>,
    pub is_control_plane: bool,
    pub has_stale_network: bool,
    pub has_external_cloud: bool,
    pub needs_reboot: bool,
    /// Their names, between commas. `None` from an agent that does not look.
    pub settings_that_need_a_drain: Option<String>,
}

impl HostFacts {
    pub fn of(plan: &Plan) -> Self {
        let text = |name: &str| plan.facts.get(name).cloned();
        let version = |name: &str| Version::within(plan.facts.get(name)?);
        Self {
            node_name: text("node_name"),
            package_version: text("package_version"),
            kubelet_version: version("kubelet_version"),
            control_plane_version: version("control_plane_version"),
            restore_point: text("restore_point"),
            packages_differ: text("packages_differ").and_then(|differ| differ.parse().ok()),
            is_control_plane: text("control_plane").is_some(),
            has_stale_network: text("stale_network").is_some(),
            needs_reboot: text("needs_reboot").is_some_and(|it| it == "true"),
            settings_that_need_a_drain: text("settings_that_need_a_drain"),
            has_external_cloud: text("external_cloud").is_some(),
        }
    }

    /// The newest patch of `minor` that this agent's node is offered.
    pub async fn newest_patch(agent: &Client, minor: &VersionRequest) -> Result<Option<Version>> {
        let request = Intent::StagePackages { version: minor.clone(), cluster_kubelet_config: false }.into();
        Ok(Self::of(&agent.plan(&request).await?).package_version.and_then(|exact| Version::within(&exact)))
    }

    /// The exact package that the agent of the node `name` would install, and its version.
    pub fn offer(&self, name: &str) -> Result<(String, Version)> {
        let (Some(joined_as), Some(exact)) = (&self.node_name, &self.package_version) else {
            return Err(Problem::failed("the agent's plan names no node or no package"));
        };
        if joined_as != name {
            let detail = format!("the agent called {name} is on the machine that joined as {joined_as}");
            return Err(Problem::blocked(detail, "install each machine's own identity on it"));
        }
        let version = Version::within(exact)
            .ok_or_else(|| Problem::failed(format!("the agent offers {exact:?} as a version")))?;
        Ok((exact.clone(), version))
    }
}

pub fn is_reset_and_idle(host: &Status) -> bool {
    host.membership.is_none()
        && host.unavailable.iter().all(|found| found.part != "membership")
        && host.operation.as_ref().is_none_or(|operation| !operation.state.is_active())
}
