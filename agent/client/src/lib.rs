//! The typed client of the nodeagent API, for the CLI and for other orchestrators. `examples/restart_kubelet.rs`
//! is a whole program.

mod address;
mod capabilities;
mod follow;
mod transport;

use std::{collections::BTreeMap, net::IpAddr, path::Path, time::Duration};

pub use address::{Address, Proxy};
pub use follow::{ROLLED_BACK, outcome};
use futures::{Stream, TryStreamExt};
use jiff::Timestamp;
use nodeagent_pki::{Expected, Identity};
use nodeagent_proto::{
    Audit, BackupKey, Blueprint, Claim, Deed, DeedKind, Diagnosis, DoctorRequest, Drift, Etcd, Grant, KeyRequest,
    LogSource, Operation, OperationRequest, OsUpdates, PatchPreview, Patching, Plan, Probe, ProbeResult,
    PublicIdentity, ReadBack, Repository, RestorePreview, Result, Revocation, Revocations, SecretFiles, Snapshot,
    Status, Unit, Upload, Wanted,
};
use reqwest::Method;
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
        Self::reach(identity, Expected { node: node.to_owned(), token: None }, address, None)
    }

    /// Like [`Self::remote`], but also through a bastion, or to a machine that waits to be enrolled.
    pub fn reach(identity: &Identity, expected: Expected, address: &Address, proxy: Option<&Proxy>) -> Result<Self> {
        Transport::remote(identity, expected, address, proxy).map(Self)
    }

    pub fn local(socket: &Path) -> Result<Self> {
        Transport::local(socket).map(Self)
    }

    pub async fn status(&self) -> Result<Status> {
        self.0.json(self.0.request(Method::GET, &["status"]).timeout(QUICK)).await
    }

    pub async fn doctor(&self, request: &DoctorRequest) -> Result<Diagnosis> {
        self.0.json(self.0.request(Method::POST, &["doctor"]).json(request).timeout(QUICK * 4)).await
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

    /// As [`Self::logs`], and of the control plane's containers, the kernel and the agent too.
    pub async fn log_of(
        &self,
        source: LogSource,
        lines: u32,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let request = self.0.request(Method::GET, &["logs", &source.to_string()]);
        self.bytes(request.query(&[("lines", lines.to_string()), ("follow", follow.to_string())])).await
    }

    /// The journal of the unit that runs the kubelet. On RKE2, that is not the kubelet's own log.
    pub async fn journal(&self, lines: u32, follow: bool) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let request = self.0.request(Method::GET, &["logs", "kubelet"]).query(&[("lines", lines)]);
        self.bytes(request.query(&[("follow", follow), ("journal", true)])).await
    }

    /// Has the agent check one of the snapshots that it keeps.
    pub async fn verify_snapshot(&self, name: &str) -> Result<Snapshot> {
        self.0.json(self.0.request(Method::GET, &["snapshots", name]).timeout(SLOW)).await
    }

    pub async fn download_snapshot(&self, name: &str) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        self.bytes(self.0.request(Method::GET, &["snapshots", name, "file"])).await
    }

    /// That snapshot and `/etc/kubernetes`, encrypted to the agent's backup key. Refused unless it has this checksum.
    pub async fn download_backup(
        &self,
        name: &str,
        sha256: &str,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        self.bytes(self.0.request(Method::GET, &["snapshots", name, "backup"]).query(&[("sha256", sha256)])).await
    }

    /// The places, as `CLUSTER/SERIES/FILE`, of the encrypted backups that the node keeps for its cluster.
    pub async fn kept_backups(&self) -> Result<Vec<String>> {
        self.0.json(self.0.request(Method::GET, &["backups"]).timeout(QUICK)).await
    }

    fn at_backup(&self, method: Method, place: &str) -> reqwest::RequestBuilder {
        self.0.request(method, &Vec::from_iter(["backups"].into_iter().chain(place.split('/'))))
    }

    /// The agent refuses one that has another size or checksum.
    pub async fn keep_backup(
        &self,
        place: &str,
        expected: &Upload,
        content: impl Stream<Item = std::io::Result<Vec<u8>>> + Send + 'static,
    ) -> Result<()> {
        let call =
            self.at_backup(Method::PUT, place).query(expected).header("Content-Type", "application/octet-stream");
        self.0.send(call.body(reqwest::Body::wrap_stream(content)).timeout(SLOW * 15)).await.map(drop)
    }

    pub async fn download_kept_backup(&self, place: &str) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        self.bytes(self.at_backup(Method::GET, place)).await
    }

    pub async fn delete_kept_backup(&self, place: &str) -> Result<()> {
        self.0.send(self.at_backup(Method::DELETE, place).timeout(QUICK)).await.map(drop)
    }

    /// Gives containerd an image of the agent's own program, unless it has that, and says which program that is.
    pub async fn import_controller_image(&self) -> Result<Upload> {
        self.0.json(self.0.request(Method::PUT, &["controller-image"]).timeout(SLOW * 2)).await
    }

    pub async fn remove_controller_image(&self) -> Result<()> {
        self.0.send(self.0.request(Method::DELETE, &["controller-image"]).timeout(SLOW)).await.map(drop)
    }

    /// The public key that the agent encrypts backups to, if it has one.
    pub async fn backup_key(&self) -> Result<Option<String>> {
        Ok(self.0.json::<BackupKey>(self.0.request(Method::GET, &["backup-key"]).timeout(QUICK)).await?.recipient)
    }

    pub async fn set_backup_key(&self, recipient: &str) -> Result<()> {
        let call = self.0.request(Method::PUT, &["backup-key"]).json(&BackupKey { recipient: Some(recipient.into()) });
        self.0.send(call.timeout(QUICK)).await.map(drop)
    }

    /// All that a restore needs from `/etc/kubernetes`, in base64 by path.
    pub async fn control_plane_files(&self) -> Result<BTreeMap<String, String>> {
        self.0.json(self.0.request(Method::GET, &["control-plane", "files"]).timeout(SLOW)).await
    }

    /// What a new control plane needs from this one. With `names_only`, the same checks are made and no content is sent.
    pub async fn shared_files(&self, names_only: bool) -> Result<SecretFiles> {
        let request = self.0.request(Method::GET, &["control-plane", "shared"]).query(&[("names_only", names_only)]);
        self.0.json(request.timeout(SLOW)).await
    }

    /// A control plane's `admin.conf`.
    pub async fn admin_kubeconfig(&self) -> Result<String> {
        self.0.json(self.0.request(Method::GET, &["control-plane", "kubeconfig"]).timeout(QUICK)).await
    }

    pub async fn etcd(&self) -> Result<Etcd> {
        self.0.json(self.0.request(Method::GET, &["etcd"]).timeout(QUICK * 4)).await
    }

    /// Sends the snapshot for a restore. The agent refuses one that is damaged or another cluster's.
    pub async fn send_snapshot(
        &self,
        sha256: &str,
        bytes: u64,
        content: impl Stream<Item = std::io::Result<Vec<u8>>> + Send + 'static,
    ) -> Result<RestorePreview> {
        let call = self.0.request(Method::PUT, &["etcd", "sent", sha256]).query(&[("bytes", bytes)]);
        let call = call.header("Content-Type", "application/octet-stream");
        self.0.json(call.body(reqwest::Body::wrap_stream(content))).await
    }

    /// Deletes that snapshot again, with data that was prepared from it and never used.
    pub async fn discard_snapshot(&self, sha256: &str) -> Result<()> {
        self.0.send(self.0.request(Method::DELETE, &["etcd", "sent", sha256]).timeout(SLOW)).await.map(drop)
    }

    pub async fn repository(&self) -> Result<Repository> {
        self.0.json(self.0.request(Method::GET, &["repository"]).timeout(QUICK)).await
    }

    /// What a new node needs to be like this one, with its passwords.
    pub async fn blueprint(&self) -> Result<Blueprint> {
        self.0.json(self.0.request(Method::GET, &["blueprint"]).timeout(QUICK)).await
    }

    /// The newest `limit` records, and the verdict on all of them.
    pub async fn audit(&self, limit: u32) -> Result<Audit> {
        self.0.json(self.0.request(Method::GET, &["audit"]).query(&[("limit", limit)]).timeout(SLOW)).await
    }

    /// The same, of the records since then, or of the deeds of one kind.
    pub async fn search_audit(&self, limit: u32, since: Option<Timestamp>, deed: Option<DeedKind>) -> Result<Audit> {
        let request = self.0.request(Method::GET, &["audit"]).query(&[("limit", limit)]).query(&[("since", since)]);
        self.0.json(request.query(&[("deed", deed)]).timeout(SLOW)).await
    }

    pub async fn record_deed(&self, deed: &Deed) -> Result<()> {
        self.0.send(self.0.request(Method::POST, &["audit", "deeds"]).json(deed).timeout(QUICK)).await.map(drop)
    }

    pub async fn os_updates(&self) -> Result<OsUpdates> {
        self.0.json(self.0.request(Method::GET, &["os", "updates"]).timeout(SLOW * 2)).await
    }

    pub async fn preview_patch(&self, patching: &Patching) -> Result<PatchPreview> {
        self.0.json(self.0.request(Method::POST, &["os", "preview"]).json(patching).timeout(SLOW * 2)).await
    }

    pub async fn drift(&self, wanted: &Wanted) -> Result<Drift> {
        self.0.json(self.0.request(Method::POST, &["settings", "drift"]).json(wanted).timeout(SLOW)).await
    }

    /// Each setting that was applied and is not in effect.
    pub async fn read_back(&self, asked: &ReadBack) -> Result<Vec<String>> {
        self.0.json(self.0.request(Method::POST, &["settings", "read-back"]).json(asked).timeout(QUICK)).await
    }

    pub async fn identity(&self) -> Result<PublicIdentity> {
        self.0.json(self.0.request(Method::GET, &["identity"]).timeout(QUICK)).await
    }

    /// A signing request for a new key on the node: the same key, until it is granted a certificate.
    pub async fn request_key(&self) -> Result<String> {
        let call = self.0.request(Method::POST, &["identity", "key"]).timeout(QUICK);
        Ok(self.0.json::<KeyRequest>(call).await?.request)
    }

    pub async fn grant(&self, grant: &Grant) -> Result<PublicIdentity> {
        self.revoke(&grant.revoked).await?;
        let grant = Grant { revoked: Vec::new(), ..grant.clone() };
        self.0.json(self.0.request(Method::PUT, &["identity"]).json(&grant).timeout(QUICK)).await
    }

    /// Sent in parts, so that a list of any length fits the agent's cap on a body.
    pub async fn revoke(&self, revoked: &[Revocation]) -> Result<()> {
        for part in revoked.chunks(100) {
            let call = self.0.request(Method::POST, &["revocations"]).json(&Revocations { revoked: part.to_vec() });
            self.0.send(call.timeout(QUICK)).await?;
        }
        Ok(())
    }

    /// Sends the program for a `self-update`. The agent refuses it unless it has that checksum.
    pub async fn upload_agent(&self, sha256: &str, program: Vec<u8>) -> Result<Upload> {
        let call = self.0.request(Method::PUT, &["agent", sha256]).header("Content-Type", "application/octet-stream");
        self.0.json(call.body(program).timeout(SLOW * 4)).await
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
