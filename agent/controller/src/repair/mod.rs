//! Repairing nodes whose findings have lasted. The safe fix is one host operation; a reboot or a rejoin is a Rollout.

mod decide;

use decide::{Decision, Patient, decide};
use jiff::SignedDuration;
use kube::api::ObjectMeta;
use nodeagent_fleet::{
    cluster::cordon,
    control_planes::{operate, within_budget},
    trust::identities::some_names,
};
use nodeagent_proto::{Code, Intent, OperationRequest, Problem, Result, id};
use serde_json::json;

use crate::{
    controller::Controller,
    nodes::{NodeView, REPAIR_NOTE, RepairNote},
    policy::{name_at, pools},
    resources::{Changes, Duration, KubernetesChange, PaceSpec, Phase, RebootChange, Remedy, RolloutSpec, amount},
    view::{REPAIR, Seen, View, WORK},
};

const FORMAT_VERSION: u32 = 1;
const FIXING: &str = "FixFailed";
const HELD: &str = "RepairHeld";
const WELL_FOR: SignedDuration = SignedDuration::from_hours(24);

pub struct Due {
    node: NodeView,
    remedy: Remedy,
    findings: Vec<String>,
    /// Of its pool.
    rollout: RolloutSpec,
}

#[derive(Default)]
struct Triage {
    due: Vec<Due>,
    /// Nodes on which a reboot or a rejoin that has not begun may still go ahead.
    restartable: Vec<String>,
    /// Why sick nodes are left alone.
    held: Option<String>,
}

fn patient_of(seen: &Seen) -> Option<&str> {
    seen.resource.spec.as_ref().ok()?.nodes.first().map(String::as_str)
}

fn open_repairs(view: &View) -> impl Iterator<Item = &Seen> {
    view.own().filter(|seen| seen.is_repair() && !seen.phase().is_final())
}

impl Controller {
    fn triage(&self, view: &View) -> Option<Triage> {
        let (_, policy) = view.active_policy().ok()?;
        let (repair, nodes, now) = (policy.repair.as_ref()?, self.nodes(), self.now());
        let (pools, fresh_for, memory) = (pools(policy, &nodes).ok()?, self.check_interval() * 3, self.memory());
        let counted = || nodes.values().filter(|node| !node.is_taken_out && !node.is_marked);
        let facts = |node: &NodeView| memory.facts.get(&node.name);
        let is_sick = |node: &NodeView| {
            !node.is_ready || facts(node).and_then(|it| it.health()).is_some_and(|it| it.errors().next().is_some())
        };
        let (sick, most) =
            (counted().filter(|node| is_sick(node)).count(), amount(&repair.max_unhealthy).ok()?.of(nodes.len()));
        let unknown = counted().filter(|node| facts(node).and_then(|it| it.health()).is_none()).count();
        let held = |why: String| Some(Triage { held: Some(why).filter(|_| sick > 0), ..Triage::default() });
        if sick > most {
            return held(format!(
                "{sick} nodes are sick at once, and repair.maxUnhealthy is {most}, so none is repaired"
            ));
        }
        if unknown * 2 > nodes.len() {
            return held("most agents have not answered, so no node is repaired".into());
        }
        let (mut triage, mut given_up) = (Triage::default(), Vec::new());
        for (pool, node) in pools
            .iter()
            .flat_map(|pool| pool.nodes.iter().map(move |node| (pool, *node)))
            .filter(|(_, node)| is_sick(node))
        {
            let Some((checked, Ok(health))) =
                facts(node).and_then(|it| it.health.as_ref()).map(|it| (it.at, &it.value))
            else {
                continue;
            };
            if now.duration_since(checked) > fresh_for || pool.calendar().freeze_at(now).is_some() {
                continue;
            }
            let own = view.own().rfind(|seen| seen.is_repair() && patient_of(seen) == Some(&node.name));
            let is_out = |other: &&NodeView| {
                other.name != node.name && !other.is_taken_out && (!other.is_ready || other.is_cordoned)
            };
            let last =
                own.filter(|it| node.repair.is_some_and(|note| *it.resource.name() >= *name_at(REPAIR, note.at)));
            let was_spared = last.map(|it| it.resource.status.counts).is_none_or(|it| it.done + it.failed == 0);
            let patient = Patient {
                was_spared,
                node,
                health,
                checked,
                is_held_by_repair: node.is_marked
                    && own.is_some_and(|seen| !seen.phase().is_final() && !seen.has_nodes_in_flight()),
                may_be_drained: pool.calendar().closed(now).is_none() && !pool.nodes.iter().any(is_out),
            };
            let may_go = !node.is_ready || patient.is_held_by_repair || patient.may_be_drained;
            triage.restartable.extend(
                (may_go && !patient.is_someone_elses() && patient.may_be_restarted()).then(|| node.name.clone()),
            );
            // It has yet to get its turn.
            if was_spared && last.is_some_and(|it| !it.phase().is_final()) {
                continue;
            }
            let findings = patient.lasting(repair.after.0).map(|symptom| symptom.id.clone()).collect();
            match decide(&patient, repair, now) {
                Decision::Apply(Remedy::Rejoin) if !self.may_rejoin => {
                    given_up.push((node, "the controller was installed without --allow-rejoin"))
                }
                Decision::Apply(remedy) => {
                    triage.due.push(Due { node: node.clone(), remedy, findings, rollout: pool.rollout.clone() })
                }
                Decision::GiveUp(why) => given_up.push((node, why)),
                Decision::Leave => {}
            }
        }
        triage.held = given_up.first().map(|(first, why)| {
            format!(
                "these stay sick: {}; for {}, {why}",
                some_names(given_up.iter().map(|(node, _)| &*node.name)),
                first.name
            )
        });
        Some(triage)
    }

    /// Says whether it wrote: not if the Node has changed hands since it was seen.
    async fn write_note(&self, seen: &NodeView, note: Option<RepairNote>) -> Result<bool> {
        let patch = json!({"metadata": {"annotations": {REPAIR_NOTE: note.map(|note| json!(note).to_string())}}});
        let gist = |it: &NodeView| (it.repair, it.is_cordoned, it.is_marked, it.is_taken_out, it.is_ready);
        let written = cordon::edit(&self.cluster, &seen.name, |node| {
            (gist(&NodeView::of(node)) == gist(seen)).then(|| patch.clone())
        })
        .await;
        written.or_else(|problem| if problem.code == Code::NotFound { Ok(false) } else { Err(problem) })
    }

    async fn begin_repair(&self, Due { node, remedy, findings, .. }: &Due) -> Result<bool> {
        let tries = node.repair.map_or(0, |note| note.tries) + 1;
        let note = RepairNote { version: FORMAT_VERSION, remedy: *remedy, at: self.now(), tries, has_helped: false };
        let may_begin = self.write_note(node, Some(note)).await?;
        if may_begin {
            let text = format!("{remedy:?}, for {}", findings.join(", "));
            tracing::info!(node = node.name, "repairing: {text}");
            self.cluster.announce(&node.name, "Repairing", &text, None).await;
        }
        Ok(may_begin)
    }

    pub(crate) fn due_fix(&self, view: &View) -> Option<Due> {
        let is_waiting = self.memory().is_waiting(FIXING, self.now());
        self.triage(view)?.due.into_iter().find(|due| due.remedy == Remedy::Fix && !is_waiting)
    }

    /// Cures only what has lasted.
    pub(crate) async fn fix(&self, due: &Due) {
        let others = id::ALL.iter().filter(|id| !due.findings.iter().any(|it| it == *id)).map(ToString::to_string);
        let request = OperationRequest { ignore_findings: others.collect(), ..Intent::Fix {}.into() };
        let work = async {
            if !self.begin_repair(due).await? {
                return Err(Problem::new(Code::Busy, "it has changed since it was checked"));
            }
            operate(&due.node.name, &self.agent(&due.node)?, &request, &|_| {}).await.map(drop)
        };
        let outcome = within_budget(Ok(&self.cluster), &self.agents, &|_| {}, work).await;
        let mut memory = self.memory();
        if outcome.as_ref().err().is_none_or(|problem| problem.code != Code::Busy) {
            memory.outdate(&due.node.name);
        }
        memory.note(
            FIXING,
            outcome.map_err(|problem| problem.during(&due.node.name)),
            self.now(),
            SignedDuration::from_mins(5),
        );
    }

    fn repair_rollout(Due { node, remedy, rollout, .. }: &Due) -> RolloutSpec {
        let mut changes = Changes::default();
        match node.version.map(Into::into).filter(|_| *remedy == Remedy::Rejoin) {
            Some(version) => {
                changes.kubernetes =
                    Some(KubernetesChange { version, rejoin: true, passing: false, patch_disruption: None })
            }
            None => changes.reboot = Some(RebootChange::Always),
        }
        let pace =
            PaceSpec { lb_wait: rollout.pace.lb_wait, gate_timeout: rollout.pace.gate_timeout, ..PaceSpec::default() };
        let mut spec = RolloutSpec {
            selector: None,
            except: Vec::new(),
            nodes: vec![node.name.clone()],
            changes,
            pace,
            ..rollout.clone()
        };
        // A sick kubelet may never confirm that its pods have gone, and the node may be what keeps a gate closed.
        spec.drain.skip_wait_for_delete.get_or_insert(Duration(SignedDuration::from_mins(1)));
        if !node.is_ready || node.is_marked {
            (spec.windows, spec.gates) = (Vec::new(), Vec::new());
        }
        spec
    }

    /// Notes that a remedy has helped, and forgets it after a day.
    async fn tend_notes(&self) -> Result<()> {
        for node in self.nodes().values().filter(|node| node.is_ready && !node.is_marked) {
            let Some(note) = node.repair else { continue };
            let is_well = self.memory().facts.get(&node.name).and_then(|it| it.health.as_ref()).is_some_and(|health| {
                health.at > note.at && health.value.as_ref().is_ok_and(|it| it.errors().next().is_none())
            });
            if is_well
                && !note.has_helped
                && self.write_note(node, Some(RepairNote { has_helped: true, ..note })).await?
            {
                self.cluster
                    .announce(&node.name, "Repaired", &format!("well again after {:?}", note.remedy), None)
                    .await;
                self.memory().troubles.remove(FIXING);
            } else if is_well && self.now() > note.at + WELL_FOR {
                self.write_note(node, None).await?;
            }
        }
        Ok(())
    }

    /// Makes and ends the Rollouts of repairs. Says whether it changed any.
    pub(crate) async fn follow_repairs(&self, view: &View) -> Result<bool> {
        let Ok((policy, _)) = view.active_policy() else { return Ok(false) };
        let (triage, nodes, mut has_changed) = (self.triage(view).unwrap_or_default(), self.nodes(), false);
        match &triage.held {
            Some(why) => self.memory().troubles.insert(HELD, why.clone()),
            None => self.memory().troubles.remove(HELD),
        };
        self.tend_notes().await?;
        let is_at_work = |seen: &Seen| seen.phase() == Phase::Running || seen.phase() == Phase::Pending;
        let next =
            triage.due.iter().find(|due| due.remedy > Remedy::Fix).filter(|_| !open_repairs(view).any(is_at_work));
        if let Some(due) = next
            && self.may_create()
            && self.begin_repair(due).await?
        {
            let metadata = ObjectMeta { labels: Some([(WORK.into(), REPAIR.into())].into()), ..ObjectMeta::default() };
            return Ok(self.create(policy, metadata, REPAIR, &Self::repair_rollout(due)).await);
        }
        for seen in open_repairs(view).filter(|seen| !seen.is_superseded() && seen.phase() != Phase::Running) {
            let node = patient_of(seen).unwrap_or_default();
            let is_last = open_repairs(view)
                .filter(|it| patient_of(it) == Some(node))
                .last()
                .is_some_and(|it| it.resource.uid() == seen.resource.uid());
            // One that has left its node cordoned stays, so that someone sees to it.
            let stays = match seen.phase() {
                Phase::Failed => {
                    nodes.get(node).is_some_and(|node| node.is_marked || node.repair.is_some_and(|it| !it.has_helped))
                }
                _ => triage.restartable.iter().any(|it| it == node),
            };
            if !is_last || !stays {
                has_changed |= self.supersede(seen, "the node no longer calls for it", None).await?;
            }
        }
        Ok(has_changed)
    }
}
