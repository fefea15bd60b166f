//! Rollouts in the cluster: an index, and for each a header and shards of its targets. All are ConfigMaps written by
//! compare-and-swap, and none is ever listed.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, PostParams};
use nodeagent_proto::{Code, Problem, Result, printable};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Header, Rollout, Target};
use crate::{Cluster, NAMESPACE, cluster::refusal, for_each};

const FORMAT_VERSION: u64 = 1;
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

/// Stores what `change` makes of the stored value, if that is still there by then.
async fn edit<T: Serialize + DeserializeOwned>(
    cluster: &Cluster,
    name: &str,
    change: impl Fn(Option<T>) -> Result<T>,
) -> Result<T> {
    let (api, options) = (cluster.within::<ConfigMap>(NAMESPACE), PostParams::default());
    loop {
        let (stored, map) = load(cluster, name).await?.unzip();
        let (value, exists, mut map) = (change(stored)?, map.is_some(), map.unwrap_or_default());
        let mut document = json!(value);
        document["version"] = json!(FORMAT_VERSION);
        (map.metadata.name, map.data) = (Some(name.into()), Some([(KEY.to_owned(), document.to_string())].into()));
        let store = || async {
            if exists { api.replace(name, &options, &map).await } else { api.create(&options, &map).await }
        };
        match cluster.write(store).await? {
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

pub async fn header(cluster: &Cluster, id: &str) -> Result<Option<Header>> {
    Ok(load(cluster, &header_name(id)).await?.map(|(header, _)| header))
}

pub async fn ids(cluster: &Cluster) -> Result<Vec<String>> {
    Ok(load::<Index>(cluster, INDEX).await?.map(|(index, _)| index.ids).unwrap_or_default())
}

pub async fn with_targets(cluster: &Cluster, header: Header) -> Result<Rollout> {
    let names: Vec<_> = (0..header.size.div_ceil(SHARD_SIZE)).map(|shard| shard_name(&header.id, shard)).collect();
    let read = async |name: &String| load::<Shard>(cluster, name).await?.ok_or_else(|| unusable(name, "it is missing"));
    let shards = for_each(&names, 8, read).await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(Rollout { header, targets: shards.into_iter().flat_map(|(shard, _)| shard.targets).collect() })
}

/// An id with no header is of a rollout whose driver died while storing it.
pub async fn latest(cluster: &Cluster) -> Result<Option<Header>> {
    for id in ids(cluster).await?.iter().rev() {
        if let Some(header) = header(cluster, id).await? {
            return Ok(Some(header));
        }
    }
    Ok(None)
}

pub async fn edit_header(cluster: &Cluster, id: &str, change: impl Fn(&mut Header) -> Result<()>) -> Result<Header> {
    let name = header_name(id);
    let apply = |stored: Option<Header>| {
        let mut header = stored.ok_or_else(|| unusable(&name, "it is missing"))?;
        change(&mut header).map(|()| Header { updated: Timestamp::now(), ..header })
    };
    edit(cluster, &name, apply).await
}

/// For the driver, whose word counts only while it is the latest.
pub async fn edit_own_header(cluster: &Cluster, own: &Header, change: impl Fn(&mut Header)) -> Result<Header> {
    edit_header(cluster, &own.id, |header| check_epoch(Some(header.epoch), own.epoch).map(|()| change(header))).await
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
    Target { step: None, problem, ..target.clone() }
}

pub async fn save_shard(cluster: &Cluster, header: &Header, shard: usize, targets: &[Target]) -> Result<()> {
    let replace = |earlier: Option<Shard>| {
        check_epoch(earlier.map(|earlier| earlier.epoch), header.epoch)?;
        Ok(Shard { epoch: header.epoch, targets: targets.iter().map(stored).collect() })
    };
    edit(cluster, &shard_name(&header.id, shard), replace).await.map(drop)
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

/// Stores a new rollout, or a resumed one under its new epoch. The id comes first and the header last, so whatever a
/// crash leaves is pruned in time and never read. `earlier` is the header as the caller last saw it.
pub async fn save(cluster: &Cluster, Rollout { header, targets }: &Rollout, earlier: Option<&Header>) -> Result<()> {
    let listed = ids(cluster).await?;
    if !listed.contains(&header.id) {
        let (old, kept) = listed.split_at(listed.len().saturating_sub(KEPT - 1));
        for id in old {
            delete(cluster, id).await?;
        }
        edit(cluster, INDEX, |_| Ok(Index { ids: [kept, std::slice::from_ref(&header.id)].concat() })).await?;
    }
    for (shard, targets) in targets.chunks(SHARD_SIZE).enumerate() {
        save_shard(cluster, header, shard, targets).await?;
    }
    let replace = |stored: Option<Header>| {
        check_epoch(stored.as_ref().map(|stored| stored.epoch), header.epoch)?;
        // Someone's pause or abort of a moment ago stands.
        let steered = stored.filter(|stored| earlier.is_some_and(|earlier| earlier.phase != stored.phase));
        Ok(steered.map_or(header.clone(), |Header { phase, steered_by, .. }| Header {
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
            let target = Target { name: "n".repeat(253), work: "w".repeat(300), problem, ..Target::default() };
            let bytes = json!(Shard { epoch: 1, targets: vec![stored(&target); SHARD_SIZE] }).to_string().len();
            assert!(bytes < 900 << 10, "{bytes}");
        }
    }
}
