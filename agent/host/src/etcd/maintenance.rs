//! etcd's health, size and alarms, and giving space back.

use std::time::Duration;

use nodeagent_proto::{Code, Etcd, EtcdMember, Problem, Restore, Result};
use prost::Message;

use super::{LocalMember, StatusResponse, data, members::Listed};
use crate::{
    control_plane::StaticPod,
    grpc::{self, Empty},
    pattern,
};

/// For a database of many gigabytes on a slow disk.
const SLOW: Duration = Duration::from_secs(15 * 60);
const ALARM: &str = "/etcdserverpb.Maintenance/Alarm";
const DEACTIVATE: i32 = 2;
const NOSPACE: i32 = 1;

#[derive(Clone, PartialEq, Message)]
struct CountRequest {
    #[prost(string, tag = "1")]
    key: String,
    /// Answered by the member alone.
    #[prost(bool, tag = "7")]
    serializable: bool,
    #[prost(bool, tag = "9")]
    count_only: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Count {
    #[prost(int64, tag = "4")]
    count: i64,
}

#[derive(Clone, PartialEq, Message)]
struct CompactRequest {
    #[prost(int64, tag = "1")]
    revision: i64,
    /// Answer only once the space is free.
    #[prost(bool, tag = "2")]
    physical: bool,
}

#[derive(Clone, PartialEq, Message)]
struct AlarmRequest {
    #[prost(int32, tag = "1")]
    action: i32,
    #[prost(uint64, tag = "2")]
    member: u64,
    #[prost(int32, tag = "3")]
    alarm: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Alarm {
    #[prost(uint64, tag = "1")]
    member: u64,
    #[prost(int32, tag = "2")]
    alarm: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Alarms {
    #[prost(message, repeated, tag = "2")]
    alarms: Vec<Alarm>,
}

fn describe(listed: &Listed, status: &Result<StatusResponse>) -> EtcdMember {
    let answer = status.as_ref().ok();
    let leaderless = || answer.filter(|status| status.leader == 0).map(|_| "it has no leader".into());
    EtcdMember {
        name: listed.name.clone(),
        id: format!("{:x}", listed.id),
        peer_url: listed.peer_urls.first().cloned().unwrap_or_default(),
        is_learner: listed.is_learner,
        is_leader: answer.is_some_and(|status| status.leader == listed.id),
        problem: status.as_ref().err().map(ToString::to_string).or_else(leaderless),
        version: answer.map(|status| status.version.clone()),
        bytes: answer.map_or(0, |status| status.size),
        bytes_in_use: answer.map_or(0, |status| status.size_in_use),
    }
}

impl LocalMember {
    async fn status_of(&self, member: &Listed) -> Result<StatusResponse> {
        let url = member.client_urls.first().ok_or_else(|| Problem::failed("it has never started"))?;
        let status = self.status_at(url.clone()).await?;
        if !status.is_from(member) {
            return Err(Problem::failed(format!(
                "another etcd answers at {url}, as after a loss of its data or a restore"
            ))
            .code(Code::Blocked));
        }
        if self.is_empty(url).await == Ok(true) {
            return Err(Problem::failed("it has lost its data, and has begun an empty cluster"));
        }
        Ok(status)
    }

    /// The member at whose address another cluster answers, with a revision that only a restore could have given it.
    async fn restored_stranger(&self, listed: &[Listed], statuses: &[Result<StatusResponse>]) -> Option<String> {
        let revision = |status: &StatusResponse| status.header.as_ref().map_or(0, |it| it.revision.unsigned_abs());
        let own = statuses.iter().flatten().map(revision).max()?;
        let is_other = |status: &Result<StatusResponse>| status.as_ref().is_err_and(|it| it.code == Code::Blocked);
        for (member, _) in listed.iter().zip(statuses).filter(|(_, status)| is_other(status)) {
            let theirs = self.status_at(member.client_urls.first()?.clone()).await;
            if theirs.is_ok_and(|theirs| revision(&theirs) > own + Restore::MARGIN / 2) {
                return Some(member.name.clone());
            }
        }
        None
    }

    /// Such a cluster is healthy by etcd's own measure.
    async fn is_empty(&self, url: &str) -> Result<bool> {
        let Some(apiserver) = StaticPod::read(&self.0, "kube-apiserver")? else { return Ok(false) };
        let (prefix, channel) =
            (apiserver.flag("etcd-prefix").unwrap_or("/registry".into()), self.connect_to(url.into()).await?);
        for name in ["kube-system/kubeadm-config", "kube-public/cluster-info"] {
            let key = format!("/{}/configmaps/{name}", prefix.trim_matches('/'));
            let request = CountRequest { key, serializable: true, count_only: true };
            if grpc::call::<Count>(channel.clone(), "/etcdserverpb.KV/Range", request).await?.count > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) async fn look(&self) -> Result<Etcd> {
        let access = self.access()?;
        let mut report = Etcd {
            quota_bytes: access.quota(&self.0),
            peer_url: access.pod.as_ref().and_then(StaticPod::peer_url),
            apiserver_version: StaticPod::read(&self.0, "kube-apiserver")?
                .and_then(|pod| pod.version())
                .map(Into::into),
            restore: data::progress(&self.0)?,
            ..Etcd::default()
        };
        let listed = self.list().await.map_err(|problem| report.problem = Some(problem.detail)).unwrap_or_default();
        let statuses = futures::future::join_all(listed.iter().map(|member| self.status_of(member))).await;
        report.members = listed.iter().zip(&statuses).map(|(listed, status)| describe(listed, status)).collect();
        report.superseded_by = self.restored_stranger(&listed, &statuses).await;
        report.members.sort_by(|one, other| one.name.cmp(&other.name));
        for status in statuses.iter().flatten() {
            let alarms = status.errors.iter().filter_map(|error| pattern(r"(?-u)alarm:\s*(\w+)").captures(error));
            report.alarms.extend(alarms.map(|found| found[1].to_owned()));
            report.quota_bytes = report.quota_bytes.or(u64::try_from(status.quota).ok().filter(|bytes| *bytes > 0));
        }
        report.alarms.sort();
        report.alarms.dedup();
        Ok(report)
    }

    pub(super) async fn drop_history(&self) -> Result<()> {
        let (url, status) = self.first_to_answer().await?;
        let request = CompactRequest { revision: status.header.unwrap_or_default().revision, physical: true };
        match grpc::call::<Empty>(self.connect_for(url, SLOW).await?, "/etcdserverpb.KV/Compact", request).await {
            Err(problem) if !problem.detail.contains("has been compacted") => Err(problem),
            _ => Ok(()),
        }
    }

    pub(super) async fn rewrite(&self, name: &str) -> Result<()> {
        let member = self.list().await?.into_iter().find(|member| member.name == name);
        let url = member.and_then(|member| member.client_urls.into_iter().next());
        let url = url.ok_or_else(|| Problem::failed(format!("etcd has no member {name}")))?;
        let channel = self.connect_for(url, SLOW).await?;
        grpc::call::<Empty>(channel, "/etcdserverpb.Maintenance/Defragment", Empty {}).await.map(drop)
    }

    /// Lifts NOSPACE; or, with `only_strangers`, any alarm of a member that the cluster does not have.
    pub(super) async fn disarm(&self, only_strangers: bool) -> Result<()> {
        let (channel, members) = (self.connect().await?, self.list().await?);
        let is_due = |found: &Alarm| match only_strangers {
            true => members.iter().all(|member| member.id != found.member),
            false => found.alarm == NOSPACE,
        };
        let Alarms { alarms } = grpc::call(channel.clone(), ALARM, AlarmRequest::default()).await?;
        for Alarm { member, alarm } in alarms.into_iter().filter(is_due) {
            grpc::call::<Empty>(channel.clone(), ALARM, AlarmRequest { action: DEACTIVATE, member, alarm }).await?;
        }
        Ok(())
    }
}
