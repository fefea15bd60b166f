//! The typed client of the nodeagent API, for the CLI and for other orchestrators.

mod follow;
mod transport;

use std::{collections::BTreeMap, net::IpAddr, path::Path, time::Duration};

pub use follow::outcome;
use futures::{Stream, TryStreamExt};
use nodeagent_pki::Identity;
use nodeagent_proto::{
    Claim, Diagnosis, DoctorRequest, Operation, OperationRequest, Plan, Probe, ProbeResult, Result, Snapshot, Status,
    Unit,
};
use reqwest::Method;
pub use transport::Address;
use transport::Transport;

const QUICK: Duration = Duration::from_secs(15);
/// Planning may have to wait for a package repository.
const SLOW: Duration = Duration::from_secs(240);

/// A connection to one agent. Clones share it.
#[derive(Clone)]
pub struct Client(Transport);

impl Client {
    /// Reaches `node` over mTLS, and refuses any other agent at that address.
    pub fn remote(identity: &Identity, node: &str, address: &Address) -> Result<Self> {
        Transport::remote(identity, node, address).map(Self)
    }

    pub fn local(socket: &Path) -> Result<Self> {
        Transport::local(socket).map(Self)
    }

    pub async fn status(&self) -> Result<Status> {
        self.0.json(self.0.request(Method::GET, &["status"]).timeout(QUICK)).await
    }

    pub async fn doctor(&self, request: &DoctorRequest) -> Result<Diagnosis> {
        self.0.json(self.0.request(Method::POST, &["doctor"]).json(request).timeout(QUICK)).await
    }

    /// Logs and settings by file name, with their secrets removed.
    pub async fn bundle(&self) -> Result<BTreeMap<String, String>> {
        self.0.json(self.0.request(Method::GET, &["bundle"]).timeout(SLOW)).await
    }

    /// The ids of the containers that the runtime says are running.
    pub async fn running_containers(&self) -> Result<Vec<String>> {
        self.0.json(self.0.request(Method::GET, &["containers"]).timeout(QUICK)).await
    }

    /// Whether `address` answers an ICMP echo from the agent's node.
    pub async fn probe(&self, address: IpAddr) -> Result<bool> {
        let request = self.0.request(Method::POST, &["probes"]).json(&Probe { address }).timeout(QUICK);
        Ok(self.0.json::<ProbeResult>(request).await?.reachable)
    }

    async fn bytes(&self, request: reqwest::RequestBuilder) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let transport = self.0.clone();
        Ok(self.0.send(request).await?.bytes_stream().map_ok(Vec::from).map_err(move |error| transport.explain(&error)))
    }

    pub async fn logs(
        &self,
        unit: Unit,
        lines: u32,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let request = self.0.request(Method::GET, &["logs", &unit.to_string()]);
        self.bytes(request.query(&[("lines", lines.to_string()), ("follow", follow.to_string())])).await
    }

    /// Has the agent check one of the snapshots that it keeps.
    pub async fn verify_snapshot(&self, name: &str) -> Result<Snapshot> {
        self.0.json(self.0.request(Method::GET, &["snapshots", name]).timeout(SLOW)).await
    }

    pub async fn download_snapshot(&self, name: &str) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        self.bytes(self.0.request(Method::GET, &["snapshots", name, "file"])).await
    }

    /// What the request would do. Changes nothing.
    pub async fn plan(&self, request: &OperationRequest) -> Result<Plan> {
        self.0.json(self.0.request(Method::POST, &["plans"]).json(request).timeout(SLOW)).await
    }

    pub async fn claim(&self, claim: &Claim) -> Result<Claim> {
        self.0.json(self.0.request(Method::PUT, &["claim"]).json(claim).timeout(QUICK)).await
    }

    /// Starts an operation. The same `key` always gives the first operation back, so it is safe to repeat.
    pub async fn submit(&self, request: &OperationRequest, key: &str) -> Result<Operation> {
        let call = self.0.request(Method::POST, &["operations"]).header("Idempotency-Key", key);
        self.0.json(call.json(request).timeout(SLOW)).await
    }

    /// Newest first.
    pub async fn operations(&self, limit: usize) -> Result<Vec<Operation>> {
        self.0.json(self.0.request(Method::GET, &["operations"]).query(&[("limit", limit)]).timeout(QUICK)).await
    }

    pub async fn operation_with_key(&self, key: &str) -> Result<Option<Operation>> {
        let request = self.0.request(Method::GET, &["operations"]).query(&[("key", key)]).timeout(QUICK);
        Ok(self.0.json::<Vec<Operation>>(request).await?.pop())
    }

    pub async fn operation(&self, id: &str) -> Result<Operation> {
        self.0.json(self.0.request(Method::GET, &["operations", id]).timeout(QUICK)).await
    }

    pub async fn resume(&self, id: &str) -> Result<Operation> {
        self.0.json(self.0.request(Method::POST, &["operations", id, "resume"]).timeout(QUICK)).await
    }

    pub async fn cancel(&self, id: &str) -> Result<Operation> {
        self.0.json(self.0.request(Method::POST, &["operations", id, "cancel"]).timeout(QUICK)).await
    }
}
