//! Finding the cluster as kubectl does.

use std::path::{Path, PathBuf};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use nodeagent_proto::{Context, Problem, Result, causes};

use crate::Cluster;

fn read_kubeconfig(given: Option<&Path>) -> Result<Kubeconfig> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let paths: Vec<PathBuf> = match (given, listed) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    // As in kubectl, a list may name files that do not exist.
    let mut present = paths.iter().filter(|path| path.exists()).peekable();
    if present.peek().is_none() {
        return Err(Problem::failed(format!("there is no kubeconfig at {}", paths[0].display())));
    }
    present.try_fold(Kubeconfig::default(), |merged, path| {
        // The parser's message quotes the file, which holds keys: only its first line is shown.
        let unreadable = |error| {
            Problem::failed(format!("{}: {}", path.display(), causes(&error).lines().next().unwrap_or_default()))
        };
        let bytes = std::fs::read(path).context(format!("reading {}", path.display()))?;
        // The library would panic on it.
        if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) && bytes.len() % 2 == 1 {
            return Err(Problem::failed(format!("{} is UTF-16 that was cut short or added to", path.display())));
        }
        Kubeconfig::read_from(path).and_then(|next| merged.merge(next)).map_err(unreadable)
    })
}

impl Cluster {
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self> {
        let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
        let config = match read_kubeconfig(kubeconfig) {
            Ok(file) => Config::from_custom_kubeconfig(file, &options).await.context("using the kubeconfig"),
            Err(missing) if kubeconfig.is_none() && context.is_none() => Config::incluster().map_err(|_| missing),
            Err(missing) => Err(missing),
        };
        let remedy = "check --kubeconfig, KUBECONFIG and --context; a machine in no cluster is reached with --agent NAME=ADDRESS";
        config.and_then(Self::new).map_err(|problem| Problem::invalid(problem, remedy))
    }
}
