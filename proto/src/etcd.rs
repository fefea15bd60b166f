//! etcd's health, and restoring it.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Problem, Result, Snapshot, Version, check_node_name, text::pattern};

/// etcd, as one control plane sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Etcd {
    /// Empty if no member answers, and then `problem` says why.
    pub members: Vec<EtcdMember>,
    pub problem: Option<String>,
    /// Such as `NOSPACE` and `CORRUPT`.
    pub alarms: Vec<String>,
    /// Not known of an external etcd before 3.6.
    pub quota_bytes: Option<u64>,
    /// Of the node's own member, if that is kubeadm's.
    pub peer_url: Option<String>,
    /// Of the node's own apiserver, by its manifest.
    pub apiserver_version: Option<String>,
    /// The last restore, while the node has its data.
    pub restore: Option<RestoreProgress>,
    /// Set if these members were left out of a restore, and have the data from before it. It names one that was restored.
    pub superseded_by: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EtcdMember {
    /// Empty until it has first started.
    pub name: String,
    /// In hexadecimal, as etcdctl prints it.
    pub id: String,
    pub peer_url: String,
    pub is_learner: bool,
    pub is_leader: bool,
    /// Why it does not answer, or has no leader.
    pub problem: Option<String>,
    /// This and the sizes are known only of one that answers.
    pub version: Option<String>,
    pub bytes: u64,
    /// The rest is what a defragmentation gives back.
    pub bytes_in_use: u64,
}

impl EtcdMember {
    /// Whether its peers reach it at this host.
    pub fn is_at(&self, host: &str) -> bool {
        let place = self.peer_url.split_once("://").and_then(|(_, place)| place.rsplit_once(':'));
        place.is_some_and(|(own, _)| own.trim_matches(['[', ']']) == host.trim_matches(['[', ']']))
    }
}

impl Etcd {
    pub fn has_quorum(&self) -> bool {
        let voters = || self.members.iter().filter(|member| !member.is_learner);
        self.superseded_by.is_none()
            && voters().filter(|member| member.problem.is_none()).count() > voters().count() / 2
    }

    pub fn is_healthy(&self) -> bool {
        self.has_quorum() && self.alarms.is_empty() && self.members.iter().all(|member| member.problem.is_none())
    }

    pub fn is_out_of_space(&self) -> bool {
        self.alarms.iter().any(|alarm| alarm == "NOSPACE")
    }

    pub fn unfinished_restore(&self) -> Option<&Restore> {
        self.restore.as_ref().filter(|it| it.stage == RestoreStage::Replace).map(|it| &it.restore)
    }

    pub fn apiserver_version(&self) -> Option<Version> {
        Version::within(self.apiserver_version.as_ref()?)
    }
}

/// One restore, which every member must be given alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    /// Letters, digits and '-'. The restored cluster's id follows from it, so no earlier member can join that.
    pub id: String,
    /// Of the snapshot that was sent.
    pub sha256: String,
    /// The peer URL of each member, by name.
    pub members: BTreeMap<String, String>,
    /// Added to the snapshot's revision. It must pass every revision that a client has seen.
    pub bump: u64,
}

impl Restore {
    /// How far a restore puts the revision past the highest known: room for all that is written between the plan and the
    /// exchange, or was written to members that cannot be read.
    pub const MARGIN: u64 = 1_000_000_000;

    pub fn check(&self) -> Result<()> {
        let is_plain = |text: &str, more: &str| {
            (1..=300).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
        };
        self.members.keys().try_for_each(|name| check_node_name(name))?;
        let urls_are_plain = self.members.values().all(|url| is_plain(url, "-._:/[]"));
        if is_plain(&self.id, "-") && self.id.len() <= 64 && urls_are_plain && (1..1 << 60).contains(&self.bump) {
            return Ok(());
        }
        Err(Problem::invalid("the restore's id, members or bump cannot be used", "see /v1/openapi.json"))
    }
}

/// In order. Every member is to be prepared before any is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RestoreStage {
    /// Builds the member's new data beside the old.
    Prepare,
    /// Exchanges the two, and waits until the control plane serves.
    Replace,
    Finish,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RestoreProgress {
    pub restore: Restore,
    /// The last that has taken effect.
    pub stage: RestoreStage,
    /// The directory that keeps the replaced data.
    pub kept: String,
}

/// What a node makes of a snapshot that it has been sent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RestorePreview {
    pub snapshot: Snapshot,
    /// Whether it holds this cluster's CA. That and the version cannot be read where ConfigMaps are encrypted.
    pub is_identified: bool,
    pub kubernetes_version: Option<String>,
    /// The names of the members that the cluster had then.
    pub members: Vec<String>,
    /// The highest that this node knows of.
    pub revision_now: i64,
    /// Absent if the node's own data cannot be read.
    pub losses: Option<Losses>,
}

/// What has happened since a snapshot. Events and Leases are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Losses {
    pub created: Objects,
    pub changed: Objects,
    pub deleted: Objects,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Objects {
    /// How many of each resource.
    pub counts: BTreeMap<String, u64>,
    /// The first few, as `RESOURCE/NAMESPACE/NAME`.
    pub examples: Vec<String>,
}

/// Whether a file is named as an encrypted backup is: `TIME-OPERATION-NODE.tar.age`.
pub fn is_backup_name(name: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[0-9]{8}T[0-9]{6}Z-[\w.-]+\.tar\.age$"));
    NAME.is_match(name)
}
