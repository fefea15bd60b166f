//! The nodes that keep a cluster's backups, where it has no other place for them.

use std::{
    fmt,
    fs::File,
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use nodeagent_client::Client;
use nodeagent_proto::{Code, Context, Problem, Result, Upload};
use sha2::{Digest, Sha256};

use crate::{Agents, inventory::Remembered};

/// So that a backup outlasts any one machine.
const COPIES: usize = 2;
const SPARE_WORKERS: usize = 3;
const ASKED_AT_ONCE: usize = 256;

/// Control planes first.
#[derive(Clone, Default)]
pub struct Keepers(Option<Arc<(Agents, Vec<Remembered>)>>);

impl fmt::Debug for Keepers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.nodes().iter().map(|node| &node.name)).finish()
    }
}

impl Keepers {
    /// To look for a backup, which any of them may have been given.
    pub fn all(agents: &Agents, mut nodes: Vec<Remembered>) -> Self {
        nodes.retain(|node| node.labels.get("kubernetes.io/os").is_none_or(|system| system == "linux"));
        nodes.sort_by_cached_key(|node| (!node.is_control_plane(), node.name.clone()));
        Self(Some(Arc::new((agents.clone(), nodes))))
    }

    /// To store one: the control planes, and a few workers.
    pub fn few(agents: &Agents, nodes: Vec<Remembered>) -> Self {
        let all = Self::all(agents, nodes);
        let count = all.nodes().iter().filter(|node| node.is_control_plane()).count() + SPARE_WORKERS;
        Self::all(agents, all.nodes().iter().take(count).cloned().collect())
    }

    fn nodes(&self) -> &[Remembered] {
        self.0.as_ref().map_or(&[], |known| &known.1)
    }

    fn agent(&self, node: &Remembered) -> Result<Client> {
        self.0.as_ref().ok_or_else(none_known)?.0.client(&node.name, node.address.as_deref())
    }

    /// What each of those that answer keeps.
    async fn holdings(&self) -> Result<Vec<(&Remembered, Vec<String>)>> {
        let ask = |at: usize| async move { self.agent(&self.nodes()[at])?.kept_backups().await };
        let answers: Vec<_> = stream::iter(0..self.nodes().len()).map(ask).buffered(ASKED_AT_ONCE).collect().await;
        let (mut found, mut silence) = (Vec::new(), none_known());
        for (node, answer) in self.nodes().iter().zip(answers) {
            match answer {
                Ok(places) => found.push((node, places)),
                Err(problem) => silence = problem.during(format!("no node lists its backups; {}", node.name)),
            }
        }
        if found.is_empty() { Err(silence) } else { Ok(found) }
    }

    async fn holders(&self, place: &str) -> Result<Vec<&Remembered>> {
        let holdings = self.holdings().await?.into_iter();
        Ok(holdings.filter(|(_, places)| places.iter().any(|it| it == place)).map(|(node, _)| node).collect())
    }

    /// Whether the loss of one machine would lose it, although the cluster has others.
    pub(super) async fn is_at_risk(&self, place: &str) -> Result<bool> {
        Ok(self.holders(place).await?.len() < COPIES.min(self.nodes().len()))
    }

    pub(super) async fn list(&self) -> Result<Vec<String>> {
        let all = self.holdings().await?.into_iter().flat_map(|(_, places)| places);
        Ok(std::collections::BTreeSet::from_iter(all).into_iter().collect())
    }

    pub(super) async fn fetch(&self, place: &str, to: &Path) -> Result<()> {
        let mut failure = Problem::new(Code::NotFound, format!("no node that answers keeps {place}"));
        for node in self.holders(place).await? {
            let copy = async {
                let mut chunks = std::pin::pin!(self.agent(node)?.download_kept_backup(place).await?);
                let mut file = File::create(to).context("making a temporary file")?;
                while let Some(chunk) = chunks.try_next().await? {
                    file.write_all(&chunk).context(format!("writing {}", to.display()))?;
                }
                Ok::<_, Problem>(())
            };
            match copy.await {
                Ok(()) => return Ok(()),
                Err(problem) => failure = problem.during(&node.name),
            }
        }
        Err(failure)
    }

    /// One copy is better than none, so it fails only if no node takes it.
    pub(super) async fn store(&self, place: &str, file: &Path) -> Result<()> {
        let (open, mut hash) = (|| File::open(file).context(format!("reading {}", file.display())), Sha256::new());
        let bytes = std::io::copy(&mut open()?, &mut hash).context("reading the backup")?;
        let expected = Upload { sha256: hex::encode(hash.finalize()), bytes };
        let (mut copies, mut failure) = (0, none_known());
        for (node, _) in self.holdings().await? {
            let chunks = stream::try_unfold(open()?, async |mut file| {
                let mut chunk = Vec::new();
                Ok(((&mut file).take(1 << 18).read_to_end(&mut chunk)? > 0).then_some((chunk, file)))
            });
            match self.agent(node)?.keep_backup(place, &expected, chunks).await {
                Ok(()) => copies += 1,
                Err(problem) => failure = problem.during(format!("storing the backup on {}", node.name)),
            }
            if copies == COPIES {
                return Ok(());
            }
        }
        tracing::warn!("{place} is on {copies} of the {COPIES} nodes that should have it");
        if copies > 0 { Ok(()) } else { Err(failure) }
    }

    /// A node that is away lists it again later, and it is deleted then.
    pub(super) async fn delete(&self, place: &str) -> Result<()> {
        for node in self.holders(place).await? {
            self.agent(node)?.delete_kept_backup(place).await.map_err(|problem| problem.during(&node.name))?;
        }
        Ok(())
    }
}

fn none_known() -> Problem {
    Problem::blocked("no node is known that could keep backups", "name one with --agent NAME=ADDRESS")
}
