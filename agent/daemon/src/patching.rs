//! What is pending on this machine, and what a patch would do to it. Looking changes only the agent's own cache.

use std::time::Duration;

use nodeagent_host::{
    Host, files,
    patches::{self, Choice, Patcher, Pending, Stage, Transaction},
    services::Daemon,
};
use nodeagent_proto::{Code, OsUpdates, PatchPreview, PatchSet, Patching, RebootAnswer, RebootNeed, Result};

use crate::state::StateDir;

/// A rollout's preview, its download and a node's first turn follow one another, and need not each ask the mirror.
const LISTS_KEEP: Duration = Duration::from_secs(600);

/// Waits for the package manager's answer, and counts the services that only a reboot renews.
pub async fn reboot_need(host: &Host, daemons: &[Daemon]) -> RebootNeed {
    let (mut need, mut tries) = (host.reboot_need().await, 0..300);
    while need.answer == RebootAnswer::Pending && tries.next().is_some() {
        tokio::time::sleep(Duration::from_millis(100)).await;
        need = host.reboot_need().await;
    }
    let stale: Vec<_> = daemons.iter().filter(|daemon| daemon.needs_reboot()).map(|daemon| &*daemon.unit).collect();
    if need.answer == RebootAnswer::Required || stale.is_empty() {
        return need;
    }
    RebootAnswer::Required
        .because(format!("replaced code runs in {}, which cannot be restarted safely", stale.join(", ")))
}

async fn refresh(host: &Host, patcher: &dyn Patcher, if_older_than: Duration) -> Result<()> {
    let stamp = host.paths.agent_cache().join("updates/refreshed");
    let age = stamp.metadata().and_then(|found| found.modified()).ok().and_then(|at| at.elapsed().ok());
    if age.is_none_or(|age| age >= if_older_than) {
        files::check_space(&[(host.paths.agent_cache(), 100 << 20)])?;
        patcher.refresh().await.and_then(|()| files::write(&stamp, "", 0o600))?;
    }
    Ok(())
}

pub async fn updates(host: &Host) -> Result<OsUpdates> {
    let pending = async {
        let Ok(patcher) = host.packages.patcher() else { return Ok(Pending::default()) };
        refresh(host, patcher, Duration::ZERO).await?;
        patcher.pending().await
    };
    let (Pending { updates, marks_security }, daemons) = tokio::try_join!(pending, host.services.daemons())?;
    Ok(OsUpdates {
        unsupported: host.packages.patcher().err().map(|problem| problem.detail),
        running_kernel: host.running_kernel(),
        installed_kernels: host.installed_kernels()?,
        reboot: reboot_need(host, &daemons).await,
        stale_services: daemons.into_iter().filter(|daemon| daemon.is_stale).map(|daemon| daemon.unit).collect(),
        updates,
        marks_security,
    })
}

/// Also says whether that is downloaded. A download stands as long as it fits, since repositories drop a version when
/// the next one comes.
pub async fn resolve(host: &Host, state: &StateDir, patching: &Patching) -> Result<(Choice, bool)> {
    patching.fixed.iter().try_for_each(PatchSet::check)?;
    let (patcher, point) = (host.packages.patcher()?, state.patch_point(Some(&patching.restore_point))?);
    let fixed =
        patching.fixed.as_ref().map(|set| set.0.get(&patches::platform(&host.paths)).map_or(&[][..], Vec::as_slice));
    let stands = |it: &Transaction| {
        it.stage == Stage::Installing
            || (it.stage == Stage::Staged && fixed.is_some() && it.choice.fixed == fixed.map(patches::digest))
    };
    if let Some(staged) = point.read()?.filter(stands)
        && point.check_still_fits(patcher).await.is_ok()
    {
        return Ok((staged.choice, true));
    }
    host.packages.check().await?;
    refresh(host, patcher, if fixed.is_some() { LISTS_KEEP } else { Duration::ZERO }).await?;
    let choice = patches::choose(patcher, patching.all_updates, fixed).await?;
    if !choice.changes.is_empty() {
        // The earlier packages are kept uncompressed.
        let (download, installed) = patcher.sizes(&choice.changes).await?;
        patches::check_room(&host.paths, &choice.changes, download + installed, installed)?;
    }
    Ok((choice, false))
}

pub async fn preview(host: &Host, state: &StateDir, patching: &Patching) -> Result<PatchPreview> {
    let (resolved, daemons) = tokio::join!(resolve(host, state, patching), host.services.daemons());
    let (blocker, daemons) = (resolved.as_ref().err().cloned(), daemons?);
    if let Some(problem) = blocker.clone().filter(|problem| problem.code == Code::InvalidInput) {
        return Err(problem);
    }
    let (Choice { changes, left_out, .. }, is_staged) = resolved.unwrap_or_default();
    Ok(PatchPreview {
        platform: patches::platform(&host.paths),
        reboot: reboot_need(host, &daemons).await,
        stale_services: daemons.into_iter().filter(|it| it.is_stale && !it.needs_reboot()).map(|it| it.unit).collect(),
        blockers: blocker.into_iter().collect(),
        changes,
        is_staged,
        left_out,
    })
}

pub async fn clear_old_downloads(agent: std::sync::Arc<crate::Agent>) {
    let clear = async || {
        let _no_new_operation = agent.admission.lock().await;
        if agent.current()?.is_some() { Ok(()) } else { agent.state.patch_point(None)?.remove_if_old() }
    };
    loop {
        tokio::time::sleep(Duration::from_secs(3600)).await;
        if let Err(problem) = clear().await {
            tracing::warn!("an old patch's files stay: {problem}");
        }
    }
}
