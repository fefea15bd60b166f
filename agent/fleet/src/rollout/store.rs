//! Rollouts in the cluster: an index, and for each a header and shards of its targets. All are ConfigMaps written by
//! compare-and-swap, and none is ever listed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use nodeagent_proto::{Code, Context, Problem, Result, printable};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::status::{Phase, Rollout, RolloutMeta, Target};
use crate::{Cluster, NAMESPACE, cluster::refusal, for_each};

/// Version 1 reads as it is. Its readers would pass over what was added: freezes, patches, nodes that are left out.
const FORMAT_VERSION: u64 = 2;
const KEY: &str = "rollout.json";
const INDEX: &str = "rollouts";
const KEPT: usize = 10;
pub const SHARD_SIZE: usize = 200;

#[derive(Default, Serialize, Deserialize)]
struct Index {
    /// Oldest first.
    ids: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Shard {
    /// Of the driver that wrote it.
    epoch: u32,
    targets: Vec<Target>,
}

fn header_name(id: &str) -> String {
    format!("rollout.{id}")
}

fn shard_name(id: &str, shard: usize) -> String {
    format!("rollout.{id}.{shard}")
}

fn unusable(name: &str, why: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Storage, format!("the ConfigMap {NAMESPACE}/{name} cannot be used: {why}")).remedy(format!(
        "check the nodes by hand, then `kubectl -n {NAMESPACE} delete configmap {INDEX}`, which forgets all rollouts"
    ))
}

async fn load<T: DeserializeOwned>(cluster: &Cluster, name: &str) -> Result<Option<(T, ConfigMap)>> {
    let Some(map) = cluster.get::<ConfigMap>(&cluster.within(NAMESPACE), name).await? else { return Ok(None) };
    let text = map.data.as_ref().and_then(|data| data.get(KEY)).map_or("", String::as_str);
    let document: Value = serde_json::from_str(text).map_err(|error| unusable(name, error))?;
    if document["version"].as_u64() > Some(FORMAT_VERSION) {
        return Err(unusable(name, "it was written by a newer nodeagent").remedy("use that version"));
    }
    Ok(Some((serde_json::from_value(document).map_err(|error| unusable(name, error))?, map)))
}

fn data(value: &impl Serialize) -> Result<Option<BTreeMap<String, String>>> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u64,
        #[serde(flatten)]
        value: T,
    }
    let text = serde_json::to_string(&Versioned { version: FORMAT_VERSION, value }).context("writing the rollout")?;
    Ok(Some([(KEY.to_owned(), text)].into()))
}

/// Stores what `change` makes of the stored value, if that is still there by then.
async fn edit<T: Serialize + DeserializeOwned>(
    cluster: &Cluster,
    name: &str,
    change: impl Fn(Option<T>) -> Result<T>,
) -> Result<T> {
    loop {
        let (stored, map) = load(cluster, name).await?.unzip();
        let (value, exists, mut map) = (change(stored)?, map.is_some(), map.unwrap_or_default());
        (map.metadata.name, map.data) = (Some(name.into()), data(&value)?);
        match cluster.store_own(&map).await? {
            Ok(_) => return Ok(value),
            Err(status) if status.code == 409 || (exists && status.code == 404) => {}
            Err(status) => return Err(refusal("writing the rollout", &status)),
        }
    }
}

fn check_epoch(stored: Option<u32>, own: u32) -> Result<()> {
    if stored > Some(own) {
        Err(Problem::new(Code::Superseded, "another driver has taken the rollout over"))
    } else {
        Ok(())
    }
}

pub async fn header(cluster: &Cluster, id: &str) -> Result<Option<RolloutMeta>> {
    Ok(load(cluster, &header_name(id)).await?.map(|(header, _)| header))
}

pub async fn ids(cluster: &Cluster) -> Result<Vec<String>> {
    Ok(load::<Index>(cluster, INDEX).await?.map(|(index, _)| index.ids).unwrap_or_default())
}

pub async fn with_targets(cluster: &Cluster, header: RolloutMeta) -> Result<Rollout> {
    let names: Vec<_> = (0..header.size.div_ceil(SHARD_SIZE)).map(|shard| shard_name(&header.id, shard)).collect();
    let read = async |name: &String| load::<Shard>(cluster, name).await?.ok_or_else(|| unusable(name, "it is missing"));
    let shards = for_each(&names, 8, read).await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(Rollout { header, targets: shards.into_iter().flat_map(|(shard, _)| shard.targets).collect() })
}

/// Newest first.
pub async fn headers(cluster: &Cluster, ids: &[String]) -> Result<Vec<RolloutMeta>> {
    let found = for_each(ids, 8, async |id| header(cluster, id).await).await;
    found.into_iter().rev().filter_map(Result::transpose).collect()
}

/// An id with no header is of a rollout whose driver died while storing it.
pub async fn latest(cluster: &Cluster) -> Result<Option<RolloutMeta>> {
    for id in ids(cluster).await?.iter().rev() {
        if let Some(header) = header(cluster, id).await? {
            return Ok(Some(header));
        }
    }
    Ok(None)
}

pub async fn edit_header(
    cluster: &Cluster,
    id: &str,
    change: impl Fn(&mut RolloutMeta) -> Result<()>,
) -> Result<RolloutMeta> {
    let name = header_name(id);
    let apply = |stored: Option<RolloutMeta>| {
        let mut header = stored.ok_or_else(|| unusable(&name, "it is missing"))?;
        change(&mut header).map(|()| RolloutMeta { updated: Timestamp::now(), ..header })
    };
    edit(cluster, &name, apply).await
}

/// For the driver, whose word counts only while it is the latest. One that has been deleted comes back as aborted.
pub async fn edit_own_header(
    cluster: &Cluster,
    own: &RolloutMeta,
    change: impl Fn(&mut RolloutMeta),
) -> Result<RolloutMeta> {
    let apply = |stored: Option<RolloutMeta>| {
        let mut header = stored.unwrap_or(RolloutMeta { phase: Phase::Aborted, ..own.clone() });
        check_epoch(Some(header.epoch), own.epoch)?;
        change(&mut header);
        Ok(RolloutMeta { updated: Timestamp::now(), ..header })
    };
    edit(cluster, &header_name(&own.id), apply).await
}

/// A program's last words can be long, and a whole shard may fail in the same way. An object holds 1 MiB at most.
fn stored(target: &Target) -> Target {
    let brief = |text: String| {
        // Escaped first, since JSON would spend six bytes on each control character.
        let text = printable(&text);
        text[..text.floor_char_boundary(600)].to_owned()
    };
    let problem = target.problem.clone().map(|problem| Problem {
        detail: brief(problem.detail),
        state: problem.state.map(brief),
        remedy: problem.remedy.map(brief),
        ..problem
    });
    Target { step: None, left_cordoned: false, problem, ..target.clone() }
}

async fn save_shard(cluster: &Cluster, header: &RolloutMeta, shard: usize, targets: &[Target]) -> Result<()> {
    let replace = |earlier: Option<Shard>| {
        check_epoch(earlier.map(|earlier| earlier.epoch), header.epoch)?;
        Ok(Shard { epoch: header.epoch, targets: targets.iter().map(stored).collect() })
    };
    edit(cluster, &shard_name(&header.id, shard), replace).await.map(drop)
}

/// For the driver, who knows the resource version that it last wrote. Returns the new one, unless it had to read.
pub async fn replace_shard(
    cluster: &Cluster,
    header: &RolloutMeta,
    (shard, known): (usize, Option<String>),
    targets: &[Target],
) -> Result<Option<String>> {
    let name = shard_name(&header.id, shard);
    let mut map = ConfigMap::default();
    (map.metadata.name, map.metadata.resource_version) = (Some(name.clone()), known);
    if map.metadata.resource_version.is_none()
        && let Some((earlier, found)) = load::<Shard>(cluster, &name).await?
    {
        check_epoch(Some(earlier.epoch), header.epoch)?;
        map = found;
    }
    map.data = data(&Shard { epoch: header.epoch, targets: targets.iter().map(stored).collect() })?;
    match cluster.store_own(&map).await? {
        Ok(written) => Ok(written.metadata.resource_version),
        Err(status) if [404, 409].contains(&status.code) => {
            save_shard(cluster, header, shard, targets).await.map(|()| None)
        }
        Err(status) => Err(refusal("writing the rollout", &status)),
    }
}

async fn delete(cluster: &Cluster, id: &str) -> Result<()> {
    let (api, options) = (cluster.within::<ConfigMap>(NAMESPACE), DeleteParams::default());
    let mut names = vec![header_name(id)];
    while cluster.get(&api, &shard_name(id, names.len() - 1)).await?.is_some() {
        names.insert(1, shard_name(id, names.len() - 1));
    }
    for name in &names {
        cluster.ensure("deleting an old rollout", &[404], || api.delete(name, &options)).await?;
    }
    Ok(())
}

/// The controller takes up a stopped one again, or must know that it has failed.
fn is_in_use(header: &RolloutMeta) -> bool {
    header.phase.is_active() || (header.is_unattended() && !header.phase.is_final())
}

/// Lists a new rollout, unless another has been listed after `newest`, and prunes old ones that are not under way. The id
/// comes first and the header last, so whatever a crash leaves is pruned in time and never read.
pub async fn enter(cluster: &Cluster, id: &str, newest: Option<&String>) -> Result<()> {
    let (listed, mut pruned) = (ids(cluster).await?, Vec::new());
    for old in &listed[..listed.len().saturating_sub(KEPT - 1)] {
        if old != id && header(cluster, old).await?.is_none_or(|header| !is_in_use(&header)) {
            delete(cluster, old).await?;
            pruned.push(old);
        }
    }
    let append = |index: Option<Index>| {
        let mut ids = index.unwrap_or_default().ids;
        // Our own write may have taken effect, and lost its answer.
        ids.retain(|other| other != id);
        if ids.last().is_some_and(|last| Some(last) != newest) {
            return Err(changed_since_preview());
        }
        ids.retain(|other| !pruned.contains(&other));
        ids.push(id.into());
        Ok(Index { ids })
    };
    edit(cluster, INDEX, append).await.map(drop)
}

pub fn changed_since_preview() -> Problem {
    Problem::new(Code::PlanChanged, "another command has worked on a rollout since the plan was shown")
        .remedy("see `nodeagent rollouts show`, or run the same command again")
}

/// Stores the whole rollout under its epoch. `earlier` is the header as the caller last saw it.
pub async fn save(
    cluster: &Cluster,
    Rollout { header, targets }: &Rollout,
    earlier: Option<&RolloutMeta>,
) -> Result<()> {
    for (shard, targets) in targets.chunks(SHARD_SIZE).enumerate() {
        save_shard(cluster, header, shard, targets).await?;
    }
    let replace = |stored: Option<RolloutMeta>| {
        check_epoch(stored.as_ref().map(|stored| stored.epoch), header.epoch)?;
        // Someone's pause or abort of a moment ago stands.
        let steered = stored.filter(|stored| earlier.is_some_and(|earlier| earlier.phase != stored.phase));
        Ok(steered.map_or(header.clone(), |RolloutMeta { phase, steered_by, .. }| RolloutMeta {
            phase,
            steered_by,
            ..header.clone()
        }))
    };
    edit(cluster, &header_name(&header.id), replace).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_of_the_worst_failures_fits_an_object() {
        for text in ["\"", "\u{1b}", "𝄞"].map(|letter| letter.repeat(5000)) {
            let problem = Some(Problem::failed(&text).state(&text).remedy(&text));
            let spent = vec![(crate::job::Activity::Restart, 86_400_000); 12];
            let target = Target { name: "n".repeat(253), work: "w".repeat(300), problem, spent, ..Target::default() };
            let bytes =
                serde_json::json!(Shard { epoch: 1, targets: vec![stored(&target); SHARD_SIZE] }).to_string().len();
            assert!(bytes < 1000 << 10, "{bytes}");
        }
    }
}
