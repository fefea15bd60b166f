//! Doctor, across machines: what each agent finds, with what only the cluster and the other agents can tell.

mod cluster_view;
mod reach;

use std::time::Duration;

use nodeagent_client::Client;
use nodeagent_proto::{Code, Diagnosis, DoctorRequest, Finding, Problem, Result, Severity, Unavailable, id};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Agents, Cluster, ask_each,
    cluster::nodes::Node,
    trust::revocations::{Survey, witnesses},
    windows,
};

/// How long symptoms get to clear once their causes are fixed.
const SETTLING: Duration = Duration::from_secs(45);
const SYMPTOMS: [&str; 6] = [
    id::KUBELET_UNREACHABLE,
    id::STATIC_POD_DOWN,
    id::POD_STUCK,
    id::NODE_CONDITION,
    id::KUBELET_CRASHING,
    id::CNI_NOT_INITIALIZED,
];
/// What a machine shows while someone has it switched off, or its services stopped.
const OF_AN_ABSENCE: [&str; 6] = [
    id::AGENT_UNREACHABLE,
    id::NODE_CONDITION,
    id::POD_STUCK,
    id::KUBELET_STOPPED,
    id::KUBELET_UNREACHABLE,
    id::RUNTIME_DOWN,
];
/// The node's own findings are worth more than a long wait for a cluster that may be the trouble.
const CLUSTER_LIMIT: Duration = Duration::from_secs(3);
/// Before an apiserver is called unreachable.
const VIEW_LIMIT: Duration = Duration::from_secs(10);

/// A machine to examine.
pub trait Patient {
    fn name(&self) -> &str;
    fn agent(&self) -> Result<Client>;
    /// Whether its agent is reached over the network, as one of the fleet's.
    fn is_remote(&self) -> bool;
    /// The machine's own findings.
    fn diagnose(&self, request: &DoctorRequest) -> impl Future<Output = Result<Diagnosis>>;
}

/// One examination, which can be repeated. It changes nothing. A cluster or an identity that is missing costs only the
/// findings that need it, which are then listed as unchecked.
pub struct Examination<'a, P> {
    pub patients: &'a [P],
    pub request: DoctorRequest,
    pub cluster: Result<Cluster>,
    pub agents: Result<Agents>,
}

impl<P: Patient> Examination<'_, P> {
    fn cluster(&self) -> Result<&Cluster> {
        self.cluster.as_ref().map_err(Clone::clone)
    }

    /// `all` lists the nodes once for every patient.
    async fn examine(&self, patient: &P, all: Option<&Cluster>) -> Result<Diagnosis> {
        let mut diagnosis = match patient.diagnose(&self.request).await {
            Err(problem) if matches!(problem.code, Code::Unreachable | Code::Certificate) => {
                let remedy = problem.remedy.iter().map(|remedy| format!("{remedy}; ")).collect::<String>()
                    + "`sudo nodeagent doctor` on the node itself needs no agent";
                let findings = vec![Finding::new(id::AGENT_UNREACHABLE, Severity::Error, problem.detail, remedy)];
                Diagnosis { node_name: Some(patient.name().into()), findings, ..Diagnosis::default() }
            }
            answer => answer?,
        };
        let mut absence = None;
        let (part, view) = match &diagnosis.node_name {
            Some(name) => {
                let view = timeout(VIEW_LIMIT, async { cluster_view::findings(self.cluster()?, name).await }).await;
                let late = |_| Err(Problem::new(Code::Unreachable, "the apiserver does not answer this command"));
                let view = view.unwrap_or_else(late).map(|(findings, found)| {
                    absence = found;
                    findings
                });
                match (&view, all) {
                    (Err(problem), _) if problem.code == Code::Unreachable => {
                        let remedy = "run doctor on the control planes, or check the way from here to the apiserver";
                        let finding = Finding::new(id::APISERVER_UNREACHABLE, Severity::Error, &problem.detail, remedy);
                        diagnosis.findings.push(finding);
                    }
                    (Ok(_), Some(cluster)) => {
                        let (serving, twins) = tokio::join!(
                            timeout(VIEW_LIMIT, reach::kubelet(cluster, name)),
                            timeout(VIEW_LIMIT, reach::twins(cluster, name))
                        );
                        for (part, found) in [("logs and exec", serving), ("other nodes' ids and addresses", twins)] {
                            match found.unwrap_or_else(|_| Err(Problem::failed("the apiserver is too slow"))) {
                                Ok(findings) => diagnosis.findings.extend(findings),
                                Err(problem) => {
                                    diagnosis.unchecked.push(Unavailable { part: part.into(), reason: problem.detail })
                                }
                            }
                        }
                    }
                    _ => {}
                }
                ("the cluster's view", view)
            }
            None => {
                // A machine that has yet to join needs no cluster, so one that does not answer is not remarked on.
                let left = async { cluster_view::left_by_a_job(self.cluster()?, patient.name()).await };
                if patient.is_remote() {
                    diagnosis.findings.extend(timeout(CLUSTER_LIMIT, left).await.ok().and_then(Result::ok).flatten());
                }
                ("the cluster's fitness for Windows", self.fitness_for_windows(patient).await)
            }
        };
        match view {
            Ok(findings) => diagnosis.findings.extend(findings),
            Err(problem) => diagnosis.unchecked.push(Unavailable { part: part.into(), reason: problem.detail }),
        }
        if absence.as_ref().is_some_and(|absence| !absence.is_overdue()) {
            diagnosis.expected =
                diagnosis.findings.extract_if(.., |finding| OF_AN_ABSENCE.contains(&&*finding.id)).collect();
        }
        diagnosis.absence = absence.map(|absence| absence.to_string());
        Ok(diagnosis)
    }

    /// For a machine that has yet to join. None unless it runs Windows.
    async fn fitness_for_windows(&self, patient: &P) -> Result<Vec<Finding>> {
        if !async { patient.agent()?.status().await }.await.is_ok_and(|status| status.system.is_windows()) {
            return Ok(Vec::new());
        }
        windows::findings(self.cluster()?, &self.agents.clone()?, &Node::default()).await
    }

    /// Compares each agent's revocations with your own, the other patients', and those of a few more nodes.
    async fn compare_revocations(&self, diagnoses: &mut [Diagnosis]) {
        let Some(agents) = self.agents.as_ref().ok().filter(|_| self.patients.iter().any(P::is_remote)) else { return };
        let is_reached = |found: &Diagnosis| {
            found.findings.iter().chain(&found.expected).all(|finding| finding.id != id::AGENT_UNREACHABLE)
        };
        let reached = self.patients.iter().zip(&*diagnoses).filter(|(_, found)| is_reached(found));
        let mut members: Vec<_> = reached.map(|(patient, _)| (patient.name().to_owned(), patient.agent())).collect();
        // A cluster that does not answer is already listed as unchecked.
        let others = timeout(CLUSTER_LIMIT, async { witnesses(self.cluster()?, agents).await }).await;
        let others = others.ok().and_then(Result::ok).unwrap_or_default();
        members
            .extend(others.into_iter().filter(|(node, _)| self.patients.iter().all(|patient| patient.name() != node)));
        let survey = Survey::take(&agents.identity, &members, CLUSTER_LIMIT).await;
        for (patient, diagnosis) in self.patients.iter().zip(diagnoses) {
            diagnosis.findings.extend(survey.finding(patient.name()));
            if let Some((_, problem)) = survey.silent().find(|(node, _)| *node == patient.name()) {
                diagnosis
                    .unchecked
                    .push(Unavailable { part: "its revocations".into(), reason: problem.detail.clone() });
            }
        }
    }

    /// One diagnosis for each patient, or the name of the first that could not be examined.
    pub async fn run(&self) -> Result<Vec<Diagnosis>, (String, Problem)> {
        let all = self.cluster().ok().map(Cluster::remembering);
        let one = async |patient: &P| {
            self.examine(patient, all.as_ref()).await.map_err(|problem| (patient.name().to_owned(), problem))
        };
        let mut diagnoses = ask_each(self.patients, one).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        self.compare_revocations(&mut diagnoses).await;
        Ok(diagnoses)
    }

    /// After a fix: examines again until the symptoms have cleared, or have had time to.
    pub async fn run_until_settled(&self) -> Result<Vec<Diagnosis>, (String, Problem)> {
        let started = Instant::now();
        loop {
            let diagnoses = self.run().await?;
            let mut findings = diagnoses.iter().flat_map(|diagnosis| &diagnosis.findings);
            if started.elapsed() > SETTLING || !findings.any(|finding| SYMPTOMS.contains(&&*finding.id)) {
                return Ok(diagnoses);
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
