//! Settling the versions of an upgrade: its patch, its path, and how far along that it is.

use std::collections::{HashMap, HashSet};

use nodeagent_proto::{Problem, Result, Strategy, Version, VersionRequest};

use super::{
    preview::Planned,
    status::{NodePhase, Target},
};
use crate::{cluster::nodes::Summary, job::HostFacts};

type Nodes = HashMap<String, Summary>;

#[derive(Clone, Copy, Default)]
pub(super) struct Aim {
    /// The last version.
    pub goal: Option<Version>,
    /// What the apiservers will have once the control planes are done.
    pub apiserver: Option<Version>,
    /// What the oldest has now, if any control plane is selected.
    running: Option<Version>,
}

fn control_planes(nodes: &Nodes) -> impl Iterator<Item = &Summary> {
    nodes.values().filter(|node| node.is_control_plane())
}

fn some_of(mut names: Vec<&str>) -> String {
    names.sort_unstable();
    names[..names.len().min(8)].join(", ")
}

impl Planned {
    /// The newest patch that the first node which answers is offered.
    async fn newest_patch(&self, minor: VersionRequest, nodes: &Nodes) -> Result<Version> {
        let mut failure = Problem::failed("no selected node is Ready");
        let ready = self.rollout.targets.iter().filter_map(|target| nodes.get(&target.name)).filter(|node| node.ready);
        for node in ready.take(3) {
            let agent = self.agents.client(&node.name, node.address.as_deref());
            match async { HostFacts::newest_patch(&agent?, &minor).await }.await {
                Ok(offered) => {
                    return offered.ok_or_else(|| Problem::failed("its agent offers no version").during(&node.name));
                }
                Err(problem) => failure = problem.during(&node.name),
            }
        }
        Err(failure)
    }

    fn is_selected(&self, node: &Summary) -> bool {
        self.rollout.targets.iter().any(|target| target.name == node.name)
    }

    async fn find_stops(&self, running: Version, goal: Version, nodes: &Nodes) -> Result<Vec<Version>> {
        let had: Vec<_> = control_planes(nodes).filter_map(|node| node.kubelet_version).chain([running]).collect();
        let (from, mut stops) = (had.iter().copied().fold(running, Version::min), Vec::new());
        for minor in from.minor + 1..goal.minor {
            // An upgrade that has begun must be finished at its own patch.
            stops.push(match had.iter().filter(|version| version.minor == minor).max() {
                Some(begun) => *begun,
                None => self.newest_patch(format!("{}.{minor}", goal.major).parse()?, nodes).await?,
            });
        }
        let left_out: Vec<_> =
            control_planes(nodes).filter(|node| !self.is_selected(node)).map(|node| &*node.name).collect();
        if !stops.is_empty() && !left_out.is_empty() {
            let detail = format!(
                "apiservers must stay within one minor of each other, and these are left out: {}",
                some_of(left_out)
            );
            return Err(Problem::blocked(detail, "select every control plane"));
        }
        let first = stops.first().unwrap_or(&goal);
        let must_catch_up = |target: &Target| {
            nodes
                .get(&target.name)
                .and_then(|node| node.kubelet_version)
                .is_some_and(|old| first.has_outrun(old.series()))
        };
        if from.series() < goal.series() && self.rollout.targets.iter().any(must_catch_up) {
            stops.insert(0, from);
        }
        Ok(stops)
    }

    /// Where the node has yet to stop. One that is at work on the next stop, or has failed there, has that first.
    pub(super) fn stops_of(
        &self,
        target: &Target,
        node: Option<&Summary>,
        is_marked: bool,
        goal: Version,
    ) -> Vec<Version> {
        let path = &self.rollout.header.path;
        let mut own =
            path.of_node(target.control_plane, node.and_then(|node| node.kubelet_version).unwrap_or(goal), goal);
        let is_held = target.stage.is_busy()
            || (target.stage.is_failure() && !target.is_for_later)
            || (target.control_plane && is_marked);
        if let Some(next) = path.next().filter(|next| is_held && own.first() != Some(next)) {
            own.insert(0, next);
        }
        own
    }

    /// It goes by the nodes, and not by what is stored, so a crash at any moment of this loses nothing.
    fn pass_reached_stops(&mut self, goal: Version, nodes: &Nodes, marked: &HashSet<String>) {
        while let Some(next) = self.rollout.header.path.next() {
            let is_due =
                |it: &Target| self.stops_of(it, nodes.get(&it.name), marked.contains(&it.name), goal)[0] == next;
            if self.rollout.targets.iter().any(is_due) {
                return;
            }
            self.rollout.header.path.passed += 1;
            for target in self.rollout.targets.iter_mut().filter(|target| !target.stage.is_failure()) {
                *target =
                    Target { stage: NodePhase::Waiting, canary: false, started: None, ended: None, ..target.clone() };
            }
        }
    }

    pub(super) async fn aim(&mut self, nodes: &Nodes, marked: &HashSet<String>) -> Result<Aim> {
        let header = &self.rollout.header;
        let Some(asked) = header.work.upgrade().map(|options| options.goal.clone()) else { return Ok(Aim::default()) };
        let (series, is_unattended) = (asked.version.series(), header.is_unattended());
        let has_control_plane = self.rollout.targets.iter().any(|target| target.control_plane);
        let running = if has_control_plane { Some(self.cluster.oldest_apiserver().await?) } else { None };
        let may_take_path = |running: &Version| {
            asked.strategy != Some(Strategy::InPlace) && running.major == series.0 && running.minor <= series.1
        };
        // Workers may have to catch up with a control plane that is further on, and is passed over.
        if let Some(running) = running.filter(|it| !may_take_path(it) && (!is_unattended || it.series() <= series)) {
            running.check_control_plane_hop(series)?;
        }
        if !asked.version.names_a_patch() && header.exact.is_none() {
            self.rollout.header.exact = Some(self.newest_patch(asked.version.clone(), nodes).await?.into());
        }
        let goal = Version::within(&self.rollout.header.exact.as_ref().unwrap_or(&asked.version).to_string());
        let Some((version, oldest)) = goal.zip(running) else { return Ok(Aim { goal, ..Aim::default() }) };
        if !self.is_resumed() && may_take_path(&oldest) {
            self.rollout.header.path.stops = self.find_stops(oldest, version, nodes).await?;
        }
        self.pass_reached_stops(version, nodes, marked);
        let gets_there = |node: &Summary| node.kubelet_version >= goal || self.is_selected(node);
        let stay_ahead = is_unattended && control_planes(nodes).all(|node| node.kubelet_version > goal);
        Ok(Aim { goal, running, apiserver: goal.filter(|_| control_planes(nodes).all(gets_there) && !stay_ahead) })
    }

    /// No apiserver may get over three minors ahead of a kubelet, at any stop.
    pub(super) fn check_none_is_outrun(&self, aim: Aim, nodes: &Nodes) -> Result<()> {
        let Some((goal, running)) = aim.goal.zip(aim.running) else { return Ok(()) };
        let next = self.rollout.header.path.next();
        let going = self.rollout.targets.iter().filter(|target| !target.is_left_out());
        let going: HashSet<_> = going.map(|target| &target.name).collect();
        let is_outrun = |node: &&Summary| {
            let Some(old) = node.kubelet_version.map(Version::series) else { return false };
            let has_time = next.is_some_and(|next| next <= running || !next.has_outrun(old));
            goal.has_outrun(old) && !(has_time && going.contains(&node.name))
        };
        let outrun: Vec<_> = nodes.values().filter(is_outrun).map(|node| &*node.name).collect();
        if outrun.is_empty() {
            return Ok(());
        }
        Err(Problem::blocked(
            format!("these kubelets would be over three minors behind {goal}: {}", some_of(outrun)),
            "first upgrade them to the control plane's present version, or select them too, with --strategy auto",
        ))
    }
}
