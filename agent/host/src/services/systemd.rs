//! systemd, over D-Bus.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use jiff::Timestamp;
use nodeagent_proto::{Context, Problem, Result, Service, ServiceAction, Unit};
use zbus::{Connection, OwnedObjectPath, OwnedVariant, Variant, proxy};

use super::{
    Argument, Daemon, OwnService, Services, daemons, jobs, logind, own_unit::AGENT, parse_environment,
    unit_files::Definition,
};
use crate::{Paths, Say, command::Command, distribution, logs::lines_of};

type UnitFileChanges = Vec<(String, String, String)>;
pub(super) type Properties<'a> = [(&'a str, Variant<'a>)];
type UnitRow = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
type ExecCommand = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);

#[proxy(
    interface = "org.freedesktop.systemd1.Manager",
    default_service = "org.freedesktop.systemd1",
    default_path = "/org/freedesktop/systemd1"
)]
pub(super) trait Manager {
    fn subscribe(&self) -> zbus::Result<()>;
    fn reload(&self) -> zbus::Result<()>;
    fn load_unit(&self, name: &str) -> zbus::Result<OwnedObjectPath>;
    fn start_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn stop_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn restart_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn reset_failed_unit(&self, name: &str) -> zbus::Result<()>;
    fn enable_unit_files(&self, files: &[&str], runtime: bool, force: bool) -> zbus::Result<(bool, UnitFileChanges)>;
    fn disable_unit_files(&self, files: &[&str], runtime: bool) -> zbus::Result<UnitFileChanges>;
    fn list_units(&self) -> zbus::Result<Vec<UnitRow>>;
    fn list_units_by_patterns(&self, states: &[&str], patterns: &[&str]) -> zbus::Result<Vec<UnitRow>>;
    fn start_transient_unit(
        &self,
        name: &str,
        mode: &str,
        properties: &Properties<'_>,
        auxiliary: &[(&str, &Properties<'_>)],
    ) -> zbus::Result<OwnedObjectPath>;

    #[zbus(property(emits_changed_signal = "false"))]
    fn environment(&self) -> zbus::Result<Vec<String>>;

    #[zbus(property(emits_changed_signal = "false"))]
    fn version(&self) -> zbus::Result<String>;

    #[zbus(signal)]
    fn job_removed(&self, id: u32, job: OwnedObjectPath, unit: String, result: String) -> zbus::Result<()>;
}

/// For D-Bus to come back from a restart, and systemd to join it again.
const RECONNECT_LIMIT: Duration = Duration::from_secs(60);

/// One connection for each piece of work.
#[derive(Clone)]
pub(super) struct Bus {
    connection: Connection,
    pub manager: ManagerProxy<'static>,
}

pub(super) struct UnitProperties(HashMap<String, OwnedVariant>);

impl UnitProperties {
    pub fn take<T: TryFrom<OwnedVariant> + Default>(&mut self, name: &str) -> T {
        self.0.remove(name).and_then(|value| value.try_into().ok()).unwrap_or_default()
    }

    /// What the next start would use. A start and a boot both take in files that systemd has not loaded yet.
    fn definition(&mut self, unit: &str) -> Result<Definition> {
        if self.take("NeedDaemonReload") {
            return Definition::read(&Paths::system(), unit);
        }
        let (program, words) = self.take::<Vec<ExecCommand>>("ExecStart").pop().map(|it| (it.0, it.1)).unzip();
        Ok(Definition {
            command: program.into_iter().chain(words.into_iter().flatten().skip(1)).collect(),
            environment: self.take("Environment"),
            environment_files: self
                .take::<Vec<(String, bool)>>("EnvironmentFiles")
                .into_iter()
                .map(|it| it.0)
                .collect(),
            ..Definition::default()
        })
    }
}

impl Bus {
    pub async fn connect() -> Result<Self> {
        let builder = zbus::connection::Builder::system().method_timeout(Duration::from_secs(25));
        let connection = builder.build().await.context("connecting to systemd over D-Bus")?;
        let manager = ManagerProxy::new(&connection).await.context("connecting to systemd")?;
        Ok(Self { connection, manager })
    }

    /// Does `work`, and does it again on a new connection if D-Bus is restarted under it, as its package's upgrade does.
    pub async fn with<T, F: Future<Output = Result<T>>>(work: impl Fn(Self) -> F) -> Result<T> {
        let mut lost_at = None;
        loop {
            let problem = match Self::connect().await {
                Ok(bus) => match work(bus.clone()).await {
                    Err(problem) if bus.manager.version().await.is_err() => problem,
                    outcome => return outcome,
                },
                // A machine with no D-Bus is not waited for. One that is cut off while it connects is tried once more.
                Err(problem) if lost_at.is_none() => match Self::connect().await {
                    Ok(_) => problem,
                    Err(_) => return Err(problem),
                },
                Err(problem) => problem,
            };
            if lost_at.get_or_insert_with(Instant::now).elapsed() > RECONNECT_LIMIT {
                return Err(problem);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Queues a job and waits for its result, such as `done` or `failed`.
    pub async fn finish(&self, queue: impl Future<Output = zbus::Result<OwnedObjectPath>>) -> Result<String> {
        // Listening starts first: a quick job ends before the call that queued it returns.
        let mut removals = self.manager.receive_job_removed().await.context("listening to systemd")?;
        self.manager.subscribe().await.or_else(already_subscribed).context("subscribing to systemd")?;
        let job = queue.await.context("systemd refused")?;
        while let Some(removal) = removals.next().await {
            let removal = removal.args().context("reading systemd's signal")?;
            if removal.job == job {
                return Ok(removal.result);
            }
        }
        Err(Problem::failed("the connection to systemd closed before its job ended"))
    }

    pub async fn properties(&self, unit: &str) -> Result<UnitProperties> {
        let attempt = format!("asking systemd about {unit}");
        let path = self.manager.load_unit(unit).await.context(&attempt)?;
        let (systemd, interface) = (Some("org.freedesktop.systemd1"), Some("org.freedesktop.DBus.Properties"));
        let reply = self.connection.call_method(systemd, &path, interface, "GetAll", &"").await.context(&attempt)?;
        reply.body().deserialize().map(UnitProperties).context(&attempt)
    }

    /// Packages replace unit files and drop-ins without telling systemd.
    async fn reload_if_needed(&self, unit: &str) -> Result<()> {
        if self.properties(unit).await?.take("NeedDaemonReload") {
            self.manager.reload().await.context("reloading systemd's units")?;
        }
        Ok(())
    }

    pub async fn act(&self, unit: &str, action: ServiceAction) -> Result<()> {
        let manager = &self.manager;
        let attempt = format!("could not {action} {unit}");
        self.reload_if_needed(unit).await?;
        if matches!(action, ServiceAction::Start | ServiceAction::Restart) {
            // Clears the start limit. Refused for a unit that is not loaded, which has none to clear.
            let _ = manager.reset_failed_unit(unit).await;
        }
        let result = match action {
            ServiceAction::Start => self.finish(manager.start_unit(unit, "replace")).await,
            ServiceAction::Stop => self.finish(manager.stop_unit(unit, "replace")).await,
            ServiceAction::Restart => self.finish(manager.restart_unit(unit, "replace")).await,
            ServiceAction::Enable => {
                manager.enable_unit_files(&[unit], false, false).await.context(&attempt)?;
                return manager.reload().await.context(&attempt);
            }
            ServiceAction::Disable => {
                manager.disable_unit_files(&[unit], false).await.context(&attempt)?;
                return manager.reload().await.context(&attempt);
            }
        };
        match result.map_err(|problem| problem.during(&attempt))?.as_str() {
            // A unit that exits badly when told to stop has not crashed, and must not look as if it had.
            "done" if action == ServiceAction::Stop => manager.reset_failed_unit(unit).await.or(Ok(())),
            "done" => Ok(()),
            result => Err(Problem::failed(format!("{attempt}: systemd's job ended as '{result}'"))
                .remedy(format!("read its log with `journalctl -u {unit}`"))),
        }
    }
}

fn already_subscribed(error: zbus::Error) -> zbus::Result<()> {
    match &error {
        zbus::Error::MethodError(name, ..) if name.ends_with("AlreadySubscribed") => Ok(()),
        _ => Err(error),
    }
}

fn name_of(unit: Unit) -> String {
    distribution::unit_name(&Paths::system(), unit)
}

async fn properties(unit: &str) -> Result<UnitProperties> {
    Bus::with(|bus| async move { bus.properties(unit).await }).await
}

async fn definition(unit: Unit) -> Result<Definition> {
    let name = name_of(unit);
    properties(&name).await?.definition(&name)
}

pub struct Systemd;

#[async_trait]
impl Services for Systemd {
    async fn state(&self, unit: Unit) -> Result<Service> {
        let mut found = properties(&name_of(unit)).await?;
        let (active, detail): (String, String) = (found.take("ActiveState"), found.take("SubState"));
        let started = i64::try_from(found.take::<u64>("ExecMainStartTimestamp")).ok().filter(|_| active == "active");
        Ok(Service {
            unit,
            installed: found.take::<String>("LoadState") != "not-found",
            state: format!("{active} ({detail})"),
            running: active == "active",
            // With `Restart=always`, a unit that keeps exiting never reaches "failed".
            crashed: active == "failed" || detail.starts_with("auto-restart"),
            enabled: found.take::<String>("UnitFileState") == "enabled",
            pid: Some(found.take("MainPID")).filter(|pid| *pid != 0),
            since: started.and_then(|micros| Timestamp::from_microsecond(micros).ok()),
            restarts: found.take("NRestarts"),
        })
    }

    async fn act(&self, unit: Unit, action: ServiceAction) -> Result<()> {
        Bus::with(|bus| async move { bus.act(&name_of(unit), action).await }).await
    }

    async fn reload(&self, unit: Unit) -> Result<()> {
        Bus::with(|bus| async move { bus.reload_if_needed(&name_of(unit)).await }).await
    }

    async fn arguments(&self, unit: Unit) -> Result<Vec<Argument>> {
        definition(unit).await?.arguments(&name_of(unit))
    }

    async fn program(&self, unit: Unit) -> Result<Option<PathBuf>> {
        Ok(definition(unit).await?.command.first().map(PathBuf::from))
    }

    async fn obstacle(&self, unit: Unit) -> Result<Option<String>> {
        let (name, paths) = (name_of(unit), Paths::system());
        let needs = Definition::read(&paths, &name)?.needs;
        if let Some(file) = needs.missing_file(&paths) {
            return Ok(Some(format!("{name} needs {file}, which is missing")));
        }
        for other in needs.units.iter().filter(|other| other.ends_with(".service") && !other.contains('%')) {
            let state: String = properties(other).await?.take("LoadState");
            if ["not-found", "masked"].contains(&&*state) {
                return Ok(Some(format!("{name} requires {other}, which is {}", state.replace('-', " "))));
            }
        }
        Ok(None)
    }

    async fn environment(&self, unit: Unit) -> Result<BTreeMap<String, String>> {
        let shared = Bus::with(|bus| async move { bus.manager.environment().await.context("asking systemd") }).await?;
        let shared = parse_environment(&shared.join("\n"));
        let own = definition(unit).await?.variables("")?;
        Ok(shared.into_iter().chain(own.into_iter().map(|(name, (value, _))| (name, value))).collect())
    }

    async fn logs(&self, unit: Unit, lines: u32, follow: bool) -> Result<BoxStream<'static, String>> {
        self.journal(&format!("--unit={}", name_of(unit)), lines, follow)
    }

    fn journal(&self, selection: &str, lines: u32, follow: bool) -> Result<BoxStream<'static, String>> {
        let selection = [selection.into(), format!("--lines={lines}")];
        let command = Command::new("journalctl", selection).args(["--no-pager", "--quiet", "--output=short-iso"]);
        lines_of(&command.args(follow.then_some("--follow")))
    }

    async fn state_by_name(&self, unit: &str) -> Result<Option<String>> {
        let mut found = properties(unit).await?;
        let state = format!("{} ({})", found.take::<String>("ActiveState"), found.take::<String>("SubState"));
        Ok((found.take::<String>("LoadState") != "not-found").then_some(state))
    }

    async fn is_lost_at_boot(&self, unit: &str) -> Result<bool> {
        let mut found = properties(unit).await?;
        Ok(found.take::<String>("ActiveState") == "active" && found.take::<String>("UnitFileState") == "disabled")
    }

    async fn is_enabled_and_idle(&self, unit: &str) -> Result<bool> {
        let mut found = properties(unit).await?;
        Ok(found.take::<String>("ActiveState") == "inactive" && found.take::<String>("UnitFileState") == "enabled")
    }

    async fn wait_for_jobs(&self, say: Say<'_>) -> Result<()> {
        jobs::wait_for_all(say).await
    }

    async fn stop_jobs(&self) -> Result<()> {
        jobs::stop_all().await
    }

    async fn check_can_reboot(&self) -> Result<()> {
        let bus = Bus::connect().await?;
        if bus.properties(AGENT).await?.take::<String>("UnitFileState") != "enabled" {
            return Err(Problem::blocked(
                "the agent does not start at boot",
                "run `systemctl enable nodeagent` on the node",
            ));
        }
        logind::check_not_blocked(&bus.connection).await
    }

    async fn reboot(&self) -> Result<()> {
        logind::reboot(&Bus::connect().await?.connection).await
    }

    async fn load_module(&self, name: &str) -> Result<()> {
        jobs::run_job(&Command::new("modprobe", [name]), None).await
    }

    async fn check_module(&self, name: &str) -> Result<()> {
        Command::new("modprobe", ["--dry-run", name]).run().await.map(drop)
    }

    async fn unload_module(&self, name: &str) -> Result<()> {
        jobs::run_job(&Command::new("modprobe", ["--remove", name]), None).await
    }

    async fn daemons(&self) -> Result<Vec<Daemon>> {
        Bus::with(daemons::list).await
    }

    async fn restart_by_name(&self, unit: &str) -> Result<()> {
        Bus::with(|bus| async move { bus.act(unit, ServiceAction::Restart).await }).await
    }

    fn own(&self) -> Result<&dyn OwnService> {
        Ok(self)
    }
}
