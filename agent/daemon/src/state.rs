//! `/var/lib/nodeagent`. It holds keys and cluster secrets, so all of it is root-only.

use std::path::PathBuf;

use jiff::Timestamp;
use nodeagent_host::{Paths, changes::Changes, files, patches::Point};
use nodeagent_proto::{Intent, OperationRequest, Problem, Result};
use serde::{Deserialize, Serialize};

pub const KEPT_BACKUPS: usize = 5;
pub const KEPT_SNAPSHOTS: usize = 5;
pub const RESTORE_POINT_VERSION: u32 = 1;

fn checked(name: &str) -> Result<&str> {
    if name.is_empty() || name.len() > 64 || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(Problem::invalid(
            format!("{name:?} cannot name a restore point"),
            "use up to 64 letters, digits and '-'",
        ));
    }
    Ok(name)
}

fn last_or_named(all: PathBuf, name: Option<&str>) -> Result<PathBuf> {
    match name {
        Some(name) => Ok(all.join(checked(name)?)),
        None => Ok(files::list(&all)?
            .into_iter()
            .rfind(|dir| checked(&files::name_of(dir)).is_ok())
            .unwrap_or(all.join("none"))),
    }
}

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn of(paths: &Paths) -> Self {
        Self(paths.agent_state())
    }

    pub fn create(&self) -> Result<()> {
        files::make_dir(&self.0, 0o700)
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join("journal.db")
    }

    pub fn audit(&self) -> PathBuf {
        self.0.join("audit.db")
    }

    /// The running operation's secrets and working files, removed when it ends.
    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    pub fn token(&self) -> PathBuf {
        self.work().join("token")
    }

    pub fn blueprint(&self) -> PathBuf {
        self.work().join("blueprint.json")
    }

    pub fn secret_files(&self) -> PathBuf {
        self.work().join("files.json")
    }

    /// Stores what the operation needs of its request, and its journal must not hold.
    pub fn keep_secrets(&self, request: &OperationRequest) -> Result<()> {
        if let Intent::Provision { blueprint } = &request.intent {
            files::write(&self.blueprint(), serde_json::json!(blueprint).to_string(), 0o600)?;
        }
        if !request.files.is_empty() {
            files::write(&self.secret_files(), serde_json::json!(request.files).to_string(), 0o600)?;
        }
        request.token.as_ref().map_or(Ok(()), |token| files::write(&self.token(), token.expose(), 0o600))
    }

    pub fn pulse(&self) -> PathBuf {
        self.work().join("pulse")
    }

    pub fn join_note(&self) -> PathBuf {
        self.work().join("joining")
    }

    pub fn control_plane_join_note(&self) -> PathBuf {
        self.work().join("joining-control-plane")
    }

    pub fn join_receipt(&self) -> PathBuf {
        self.work().join("joined")
    }

    pub fn backups(&self) -> PathBuf {
        self.0.join("backups")
    }

    /// The whole cluster's, encrypted.
    pub fn kept_backups(&self) -> PathBuf {
        self.0.join("cluster-backups")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn restore_points(&self) -> PathBuf {
        self.0.join("restore")
    }

    pub fn restore_point(&self, name: &str) -> Result<RestorePoint> {
        Ok(RestorePoint(self.restore_points().join(checked(name)?)))
    }

    /// containerd's package as it was before a pin.
    pub fn runtime_point(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join("runtime").join(checked(name)?))
    }

    /// Only the last is kept, of these and of the next. With no name it is that one, if there is any.
    pub fn patch_point(&self, name: Option<&str>) -> Result<Point> {
        last_or_named(self.0.join("patches"), name).map(Point)
    }

    pub fn settings_point(&self, name: Option<&str>) -> Result<PathBuf> {
        last_or_named(self.settings_points(), name)
    }

    pub fn settings_points(&self) -> PathBuf {
        self.0.join("transitions")
    }

    /// Where the kubelet's settings are: on the machine, or only in the restore point if a failure has lost them.
    pub fn kubelet_files(&self, live: &Paths) -> Result<Paths> {
        let is_there = live.kubelet_config().metadata().is_ok_and(|file| file.len() > 0);
        let point = if is_there { None } else { self.latest_restore_point()? };
        Ok(point.map_or(live.clone(), |point| point.files()))
    }

    /// Only one is kept, but a cut between saving and pruning leaves two.
    pub fn latest_restore_point(&self) -> Result<Option<RestorePoint>> {
        let mut found = Vec::new();
        for point in
            files::list(&self.restore_points())?.iter().filter_map(|dir| self.restore_point(&files::name_of(dir)).ok())
        {
            found.extend(point.header()?.map(|header| (header.saved, point)));
        }
        Ok(found.into_iter().max_by_key(|(saved, _)| *saved).map(|(_, point)| point))
    }
}

/// What an upgrade changes, as it was before: packages, holds, repository, and the kubelet's credentials and settings.
#[derive(Clone, Debug)]
pub struct RestorePoint(pub PathBuf);

#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub saved: Timestamp,
    pub kubelet_enabled: bool,
}

impl RestorePoint {
    pub fn name(&self) -> String {
        files::name_of(&self.0)
    }

    pub fn header_file(&self) -> PathBuf {
        self.0.join("header.json")
    }

    /// `None` if this point was never saved.
    pub fn header(&self) -> Result<Option<Header>> {
        match files::read_json::<Header>(&self.header_file())? {
            Some(header) if header.version > RESTORE_POINT_VERSION => Err(Problem::blocked(
                format!("{} was saved by a newer nodeagent", self.0.display()),
                "install that version again",
            )),
            found => Ok(found),
        }
    }

    pub fn files(&self) -> Paths {
        Paths::at(self.0.join("files"))
    }

    pub fn changes<'a>(&'a self, live: &'a Paths) -> Changes<'a> {
        Changes::at(&self.0, live)
    }

    pub fn packages(&self) -> PathBuf {
        self.0.join("packages")
    }

    /// Exists from just before an upgrade first touches the kubelet until a rollback has put it back.
    pub fn touched(&self) -> PathBuf {
        self.0.join("kubelet-touched")
    }
}
