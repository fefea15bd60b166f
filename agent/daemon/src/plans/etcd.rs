//! Defragmenting an etcd member, and restoring one.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{
    certificates,
    control_plane::StaticPod,
    etcd::data::{DataDir, sent_snapshot},
    files, kubelet,
};
use nodeagent_proto::{Plan, Problem, Restore, RestoreStage, Result, SecretFiles};

use super::Planner;
use crate::steps::{
    defragment::{ClearAlarm, Compact, Defragment, check_all_answer},
    etcd_restore::{AwaitServing, BuildData, FinishRestore, ReplaceData, earlier_manifests, next_etcd},
    reset::BackUp,
    settling::AwaitControlPlane,
};

const AGAIN: &str = "run the restore again";

impl Planner<'_> {
    pub(super) async fn defragment(&self, name: &str, clear_alarm: bool) -> Result<Plan> {
        let (etcd, mut plan) =
            (self.host.etcd.report().await?, Plan::new(format!("defragment the etcd member {name}")));
        check_all_answer(&etcd)?;
        let member = etcd.members.iter().find(|member| member.name == name).ok_or_else(|| {
            Problem::blocked(format!("etcd has no member {name:?}"), "`nodeagent etcd status` lists them")
        })?;
        match DataDir::of(&self.host.paths).ok().filter(|_| etcd.peer_url.as_ref() == Some(&member.peer_url)) {
            // It writes a whole new file beside the old one.
            Some(dir) => drop(plan.require(files::check_space(&[(dir.0, member.bytes_in_use + (64 << 20))]))),
            None => {
                plan.warnings.push(format!("Not checked: whether the disk of {name} has room for a copy of its data"))
            }
        }
        if etcd.is_out_of_space() {
            plan.then(Compact {});
        }
        plan.then(Defragment { name: name.into() });
        if etcd.is_out_of_space() && clear_alarm {
            plan.then(ClearAlarm {});
        }
        Ok(plan)
    }

    /// What would keep the restored control plane from serving.
    async fn check_can_come_back(&self, plan: &mut Plan) {
        let paths = &self.host.paths;
        plan.require(self.host.runtime.check_ready(&kubelet::cri_socket(paths)).await);
        let has_expired =
            |file: &std::path::Path| certificates::read(paths, file).ok().flatten().is_some_and(|it| it.has_expired());
        let needed = certificates::renewable(paths).into_iter().filter(|file| !file.ends_with("super-admin.conf"));
        if let Some(file) = needed.into_iter().find(|file| has_expired(file)) {
            let remedy = "run `nodeagent certs renew --all` first; it renews them even if etcd then stays down";
            plan.blockers.push(Problem::blocked(format!("{} has expired", paths.show(&file)), remedy));
        }
        self.examine_kubelet(plan, None).await;
    }

    pub(super) async fn restore_etcd(
        &self,
        restore: &Restore,
        stage: RestoreStage,
        sent: &SecretFiles,
    ) -> Result<Plan> {
        restore.check()?;
        let (paths, restore) = (&self.host.paths, restore.clone());
        let (dir, snapshot, pod) =
            (DataDir::of(paths)?, sent_snapshot(paths, &restore.sha256)?, next_etcd(paths, sent)?);
        let own = restore.members.iter().find(|(_, url)| pod.peer_url().as_ref() == Some(url));
        let (name, _) = own.ok_or_else(|| Problem::blocked("this node's member is not among the restore's", AGAIN))?;
        let (name, mut plan) = (name.clone(), Plan::new("restore etcd"));
        let (is_prepared, is_replaced) = (dir.is_prepared(&restore.id), dir.is_replaced(&restore.id));
        match stage {
            RestoreStage::Prepare if is_prepared || is_replaced || snapshot.exists() => {
                self.check_can_come_back(&mut plan).await;
                if pod.flag("wal-dir").is_some() {
                    let detail = "etcd keeps its log apart from its data, with --wal-dir";
                    plan.blockers
                        .push(Problem::blocked(detail, "take that flag out of etcd.yaml, or restore with etcdutl"));
                }
                for text in earlier_manifests(paths, sent)?.values() {
                    plan.notes.extend(StaticPod::parse(text)?.image().map(|image| format!("It goes back to {image}")));
                }
                plan.notes.push(format!("The data that is replaced stays in {}", paths.show(&dir.beside(&restore.id))));
                plan.then(BuildData { restore, name })
            }
            RestoreStage::Replace if is_prepared || is_replaced => {
                plan.then(BackUp {}).then(ReplaceData { restore }).then(AwaitServing {})
            }
            RestoreStage::Finish if is_replaced => plan.then(AwaitControlPlane {}).then(FinishRestore { restore }),
            _ => return Err(Problem::blocked("this node has not come that far in this restore", AGAIN)),
        };
        Ok(plan)
    }
}
