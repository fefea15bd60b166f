//! Renewing certificates, on a control plane and on a worker.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{
    certificates,
    control_plane::StaticPod,
    kubelet::{self, Credentials},
};
use nodeagent_proto::{Discovery, Plan, Problem, Result, id};

use super::Planner;
use crate::steps::{
    certificates::{ReloadCertificates, RenewCertificates, RenewKubelet},
    reset::BackUp,
    settling::AwaitControlPlane,
};

impl Planner<'_> {
    /// A kubelet that renews its own in time is left alone.
    async fn kubelet_renewal(&self, plan: &mut Plan, endpoint: Option<&str>) -> Result<Option<RenewKubelet>> {
        let paths = &self.host.paths;
        let (Some(credentials), Some(member)) = (Credentials::read(paths)?, kubelet::membership(paths)?) else {
            return Ok(None);
        };
        let client = certificates::is_overdue(&credentials.facts()?);
        let serving = certificates::worn_serving_certificate(paths).is_some();
        if !client && !serving {
            return Ok(None);
        }
        self.examine_kubelet(plan, Some(id::KUBELET_CERTIFICATE_EXPIRED)).await;
        Ok(Some(RenewKubelet { node_name: member.node_name, client, serving, endpoint: endpoint.map(Into::into) }))
    }

    pub(super) async fn renew_kubelet(&self, endpoint: Option<&str>) -> Result<Plan> {
        self.check_is_worker().map_err(|problem| problem.remedy("ask for renew-certificates"))?;
        endpoint.map_or(Ok(()), Discovery::check_endpoint)?;
        let mut plan = Plan::new("renew the kubelet's certificates");
        if let Some(renewal) = self.kubelet_renewal(&mut plan, endpoint).await? {
            plan.facts.insert("needs_token".into(), renewal.client.to_string());
            plan.then(renewal);
        }
        Ok(plan)
    }

    pub(super) async fn renew_certificates(&self) -> Result<Plan> {
        let (host, mut plan) = (self.host, Plan::new("renew the control plane's certificates"));
        let apiserver = StaticPod::read(&host.paths, "kube-apiserver")?.ok_or_else(|| {
            Problem::blocked("this node has no kube-apiserver manifest", "name a kubeadm control plane")
        })?;
        plan.require(certificates::check_authorities(&host.paths));
        plan.require(host.kubeadm.version().await);
        plan.require(host.runtime.check_ready(&kubelet::cri_socket(&host.paths)).await);
        for file in certificates::renewable(&host.paths) {
            let read = certificates::read(&host.paths, &file);
            plan.require(
                read.map_err(|problem| problem.remedy("put it back from a backup, which has it under kubernetes/")),
            );
        }
        let is_serving = match apiserver.address() {
            Some(address) => host.apiserver.check_ready(address).await.is_ok(),
            None => true,
        };
        plan.facts.insert("is_serving".into(), is_serving.to_string());
        let renewal = self.kubelet_renewal(&mut plan, None).await?;
        plan.then(BackUp {}).then(RenewCertificates {});
        if let Some(renewal) = renewal {
            plan.then(renewal);
        }
        plan.then(ReloadCertificates {}).then(AwaitControlPlane {});
        Ok(plan)
    }
}
