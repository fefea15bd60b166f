//! Snapshots of a control plane's own etcd member, with no etcdctl needed.

mod bolt;
mod verify;

use std::{path::Path, time::Duration};

use async_trait::async_trait;
use nodeagent_proto::{Context, Problem, Result, Snapshot};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
pub use verify::verify;

use crate::{
    Paths, files,
    grpc::{self, Empty},
    kubelet::Flag,
};

#[async_trait]
pub trait Etcd: Send + Sync {
    /// The database's size. Fails where no member answers.
    async fn size(&self) -> Result<u64>;
    /// `file` appears only once it is whole, verified and on disk.
    async fn snapshot(&self, file: &Path) -> Result<Snapshot>;
}

#[derive(Clone, PartialEq, Message)]
struct StatusResponse {
    #[prost(uint64, tag = "3")]
    size: u64,
}

#[derive(Clone, PartialEq, Message)]
struct SnapshotResponse {
    #[prost(bytes = "vec", tag = "3")]
    blob: Vec<u8>,
}

pub struct LocalMember(pub Paths);

impl LocalMember {
    async fn connect(&self) -> Result<Channel> {
        let no_member = || Problem::blocked("this node runs no etcd member", "name a control plane with stacked etcd");
        let manifest = files::read_yaml(&self.0.manifests().join("etcd.yaml"))?.ok_or_else(no_member)?;
        let words = ["command", "args"].map(|list| &manifest["spec"]["containers"][0][list]);
        let words = words.iter().filter_map(|list| list.as_array()).flatten().filter_map(|word| word.as_str());
        let flags = Flag::parse_all(words.filter(|word| word.starts_with('-')).map(str::to_owned));
        let urls = flags
            .iter()
            .find(|flag| flag.name == "listen-client-urls")
            .map_or("https://127.0.0.1:2379", |flag| &flag.value);
        let url = urls.split(',').next().unwrap_or(urls).replace("0.0.0.0", "127.0.0.1");

        let pem = |name: &str| {
            let path = self.0.pki().join("etcd").join(name);
            std::fs::read(&path).context(format!("reading {}", path.display()))
        };
        // kubeadm always puts localhost in etcd's certificate, whichever address family it listens on.
        let tls = ClientTlsConfig::new()
            .domain_name("localhost")
            .ca_certificate(Certificate::from_pem(pem("ca.crt")?))
            .identity(Identity::from_pem(pem("healthcheck-client.crt")?, pem("healthcheck-client.key")?));
        let attempt = format!("connecting to etcd at {url}");
        let endpoint = Endpoint::from_shared(url).and_then(|endpoint| endpoint.tls_config(tls)).context(&attempt)?;
        let patience = Duration::from_secs(5);
        let endpoint = endpoint.connect_timeout(patience).timeout(patience * 2);
        tokio::time::timeout(patience, endpoint.connect()).await.context(&attempt)?.context(&attempt)
    }
}

#[async_trait]
impl Etcd for LocalMember {
    async fn size(&self) -> Result<u64> {
        Ok(grpc::call::<StatusResponse>(self.connect().await?, "/etcdserverpb.Maintenance/Status", Empty {})
            .await?
            .size)
    }

    async fn snapshot(&self, file: &Path) -> Result<Snapshot> {
        const METHOD: &str = "/etcdserverpb.Maintenance/Snapshot";
        let attempt = format!("writing {}", file.display());
        let draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file)).context(&attempt)?;
        let mut output = tokio::fs::File::from_std(draft.reopen().context(&attempt)?);
        let mut chunks = grpc::stream::<SnapshotResponse>(self.connect().await?, METHOD, Empty {}).await?;
        while let Some(chunk) = chunks.message().await.map_err(|status| grpc::explain(METHOD, &status))? {
            output.write_all(&chunk.blob).await.context(&attempt)?;
        }
        output.sync_all().await.context(&attempt)?;
        let written = draft.path().to_owned();
        let snapshot = files::blocking(move || verify(&written)).await?;
        files::rename(draft.path(), file)?;
        Ok(Snapshot { path: file.display().to_string(), ..snapshot })
    }
}
