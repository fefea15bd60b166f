//! Kubernetes' certificates.

use jiff::Timestamp;
use nodeagent_fleet::control_planes::Renewal;
use nodeagent_proto::{Certificate, Problem};

use super::{
    control_planes::{agree, watch},
    status::ask_all,
};
use crate::{
    args::{Changing, Global, Targets},
    failure::{Exit, Failure, Outcome},
    render::{since, table},
    targets::{Target, status_of},
    ui::{Ui, warn},
};

pub async fn list(targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    let ask = async |target: &Target| {
        let status = status_of(target).await?;
        let unread = status.unavailable.iter().filter(|missing| missing.part == "certificates");
        unread.for_each(|missing| warn(&format!("{}: not checked: {}", target.name, missing.reason)));
        Ok(status.certificates)
    };
    let row = |node: &str, Certificate { name, expires, .. }: &Certificate| {
        let left = if *expires < Timestamp::now() { "EXPIRED".into() } else { since(*expires) };
        vec![node.into(), name.clone(), format!("{expires:.0}"), left]
    };
    ask_all((targets, global, ui), "certificates", ask, |answers| {
        let rows = answers.iter().flat_map(|(node, all)| all.iter().map(|certificate| row(node, certificate)));
        table(&["NODE", "CERTIFICATE", "EXPIRES", "LEFT"], rows)
    })
    .await
}

pub async fn renew(changing: &Changing, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        if changing.targets.local {
            return Err(Problem::invalid("certificates are renewed from an operator's machine", "name the node there"));
        }
        Ok((changing.targets.to_change(global).await?, global.fleet_quietly()?))
    };
    let (targets, agents) = prepare.await.map_err(Failure::refused)?;
    let targets: Vec<_> = targets.iter().map(|target| (target.name.clone(), target.client())).collect();
    let renewal = Renewal::plan(agents, global.connect().await, &targets).await;
    if !agree(&renewal.outline, changing.consent, ui)? {
        return Ok(());
    }
    let done = watch(async |observer| renewal.run(observer).await).await?;
    ui.set("renewed", &done);
    if !done.nodes.is_empty() {
        ui.print(&format!("Renewed on {}.", done.nodes.join(", ")));
    }
    if let Some(file) = &done.kubeconfig {
        ui.print(&format!(
            "Your kubeconfig has expired. This one works, as the cluster's admin:\n  export KUBECONFIG={}",
            file.display()
        ));
    }
    ui.fail_for(done.failures, |problem| Failure::new(Exit::Failed, problem))
}
