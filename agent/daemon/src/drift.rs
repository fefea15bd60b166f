//! How far this machine is from the settings that a caller wants.

use nodeagent_host::{Host, files, settings::Draft};
use nodeagent_proto::{Context, Problem, Result, Unit, Wanted};

use crate::steps::next_start::{check_swap, try_kubelet};

async fn try_on_kubelet(host: &Host, wanted: &Wanted, config: &str) -> Result<()> {
    files::make_dir(&host.paths.agent_cache(), 0o755)?;
    let scratch = tempfile::tempdir_in(host.paths.agent_cache()).context("making a directory for a trial")?;
    let (launch, file) = (host.launch(Unit::Kubelet).await?, scratch.path().join("wanted.yaml"));
    files::write(&file, config, 0o600)?;
    let is_wanted = |name: &String| wanted.settings.kubelet.contains_key(name.split(['.', '[']).next().unwrap_or(name));
    let unknown: Vec<_> =
        host.kubelet.unknown_settings(&launch.program, &file).await?.into_iter().filter(is_wanted).collect();
    if !unknown.is_empty() {
        let detail = format!("this kubelet has no setting {}", unknown.join(", "));
        return Err(Problem::blocked(
            detail,
            "correct the name, which is case-sensitive; for a later kubelet's, upgrade first",
        ));
    }
    check_swap(host, &launch, files::read_yaml(&file)?.unwrap_or_default())?;
    let tried =
        try_kubelet(host, &scratch.path().join("installed"), "as installed", Some(config), scratch.path()).await;
    tried.map_err(|problem| problem.remedy("correct that in the file, or in kube-system/kubelet-config"))
}

/// With a trial, the kubelet's own program says what it would make of its new configuration.
pub async fn draft<'a>(host: &'a Host, wanted: &'a Wanted, with_trial: bool) -> Result<Draft<'a>> {
    let mut draft = Draft::make(host, wanted).await?;
    if let Some(config) = draft.transition.text_after(&host.paths, &host.paths.kubelet_config()).filter(|_| with_trial)
    {
        draft.drift.blockers.extend(try_on_kubelet(host, wanted, config).await.err());
    }
    Ok(draft)
}
