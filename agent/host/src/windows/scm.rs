//! One service, by name. sc.exe changes it; its state is read from the Service Control Manager, since sc.exe speaks
//! the machine's language and returns before anything has happened.

#![allow(unsafe_code, reason = "the Win32 boundary")]

use std::{
    io,
    os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle},
    path::Path,
    ptr::{null, null_mut},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use nodeagent_proto::{Code, Context, Problem, Result};
use windows_service::{
    service::{
        Service, ServiceAccess, ServiceAction, ServiceActionType, ServiceConfig, ServiceFailureActions,
        ServiceFailureResetPeriod, ServiceState, ServiceStatus,
    },
    service_manager::{ServiceManager, ServiceManagerAccess},
};
use windows_sys::Win32::{
    Foundation::{ERROR_SERVICE_DOES_NOT_EXIST, FILETIME},
    System::{
        Services::{
            ChangeServiceConfigW, QueryServiceStatusEx, SC_STATUS_PROCESS_INFO, SERVICE_AUTO_START,
            SERVICE_DEMAND_START, SERVICE_NO_CHANGE, SERVICE_STATUS_PROCESS,
        },
        Threading::{GetProcessTimes, OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION},
    },
};

use super::registry;
use crate::{
    command::{Command, last_words},
    os::checked,
};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Named<'a>(pub &'a str);

pub fn started_at(pid: u32) -> Option<Timestamp> {
    const SECONDS_FROM_1601_TO_1970: i64 = 11_644_473_600;
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: a handle that is not null is ours to close, and the outputs are valid.
    unsafe {
        let process = Some(OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, pid)).filter(|it| !it.is_null())?;
        let process = OwnedHandle::from_raw_handle(process);
        checked(GetProcessTimes(process.as_raw_handle(), &mut created, &mut exited, &mut kernel, &mut user)).ok()?;
    }
    let ticks = (i64::from(created.dwHighDateTime) << 32) | i64::from(created.dwLowDateTime);
    Timestamp::from_second(ticks / 10_000_000 - SECONDS_FROM_1601_TO_1970).ok()
}

impl Named<'_> {
    fn open(self, access: ServiceAccess) -> Result<Option<Service>> {
        let manager = ServiceManager::local_computer(None::<&str>, ServiceManagerAccess::CONNECT);
        let missing = Some(ERROR_SERVICE_DOES_NOT_EXIST.cast_signed());
        match manager.and_then(|manager| manager.open_service(self.0, access)) {
            Err(windows_service::Error::Winapi(error)) if error.raw_os_error() == missing => Ok(None),
            found => found.map(Some).context(format!("opening the service {}", self.0)),
        }
    }

    fn require(self, access: ServiceAccess) -> Result<Service> {
        self.open(access)?.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no service {}", self.0)))
    }

    pub fn status(self) -> Result<Option<ServiceStatus>> {
        let status = self.open(ServiceAccess::QUERY_STATUS)?.map(|service| service.query_status());
        status.transpose().context(format!("asking after the service {}", self.0))
    }

    pub fn state(self) -> Result<Option<ServiceState>> {
        Ok(self.status()?.map(|status| status.current_state))
    }

    /// Also of a service that is starting or stopping, which the library leaves out.
    pub fn pid(self) -> Result<Option<u32>> {
        let (service, mut status, mut needed) =
            (self.require(ServiceAccess::QUERY_STATUS)?, SERVICE_STATUS_PROCESS::default(), 0);
        let size = size_of_val(&status) as u32;
        // SAFETY: the handle is open, and `status` is of the kind and size given.
        let asked = unsafe {
            QueryServiceStatusEx(
                service.raw_handle(),
                SC_STATUS_PROCESS_INFO,
                (&raw mut status).cast(),
                size,
                &mut needed,
            )
        };
        checked(asked).context(format!("asking after the service {}", self.0))?;
        Ok(Some(status.dwProcessId).filter(|pid| *pid != 0))
    }

    pub fn config(self) -> Result<Option<ServiceConfig>> {
        let config = self.open(ServiceAccess::QUERY_CONFIG)?.map(|service| service.query_config());
        config.transpose().context(format!("reading the service {}", self.0))
    }

    pub fn command_line(self) -> Result<String> {
        Ok(self.config()?.map(|config| config.executable_path.display().to_string()).unwrap_or_default())
    }

    /// Waits out a start or a stop.
    async fn settled(self) -> Result<Option<ServiceState>> {
        let started = Instant::now();
        loop {
            match self.state()? {
                state @ (None | Some(ServiceState::Running | ServiceState::Stopped | ServiceState::Paused)) => {
                    return Ok(state);
                }
                Some(state) if started.elapsed() > PATIENCE => {
                    return Err(Problem::new(Code::Timeout, format!("the service {} stays in {state:?}", self.0)));
                }
                Some(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    /// Runs sc.exe, whose exit code is Windows' own error number, and waits until `is_done`.
    async fn change(self, verb: &str, options: &[&str], is_done: impl Fn(Option<ServiceState>) -> bool) -> Result<()> {
        let output = Command::new("sc", [verb, self.0]).args(options).limit(PATIENCE.as_secs() * 2).output().await?;
        let started = Instant::now();
        while !is_done(self.settled().await?) {
            let why = match output.code {
                Some(0) if verb != "start" && started.elapsed() < PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                }
                Some(0) if verb == "start" => "it stopped again at once".into(),
                Some(0) => "Windows has not done it; close the Services window, and whatever else holds it open".into(),
                Some(code @ 2..) => io::Error::from_raw_os_error(code).to_string(),
                _ => format!("sc.exe failed. {}", last_words(&output.stdout)),
            };
            return Err(Problem::failed(format!("could not {verb} the service {}: {}", self.0, why.trim())));
        }
        Ok(())
    }

    /// Windows starts what it needs. A paused one is a wrapper that waits to try its program again.
    pub async fn start(self) -> Result<()> {
        match self.settled().await? {
            Some(ServiceState::Running) => return Ok(()),
            Some(ServiceState::Paused) => self.stop().await?,
            _ => {}
        }
        self.change("start", &[], |state| matches!(state, Some(ServiceState::Running | ServiceState::Paused))).await
    }

    pub fn running_dependents(self) -> Result<Vec<String>> {
        let mut all = registry::dependents(self.0)?;
        all.retain(|name| Named(name).state().is_ok_and(|state| state.is_some_and(|it| it != ServiceState::Stopped)));
        Ok(all)
    }

    /// Windows refuses to stop a service that others need, so those stop first.
    pub async fn stop(self) -> Result<()> {
        let is_stopped = |state: Option<ServiceState>| state.is_none_or(|state| state == ServiceState::Stopped);
        for name in self.running_dependents()?.iter().map(String::as_str).chain([self.0]) {
            if !is_stopped(Named(name).settled().await?) {
                Named(name).change("stop", &[], is_stopped).await?;
            }
        }
        Ok(())
    }

    pub async fn restart(self) -> Result<()> {
        let dependents = self.running_dependents()?;
        self.stop().await?;
        for name in [self.0].into_iter().chain(dependents.iter().rev().map(String::as_str)) {
            Named(name).start().await?;
        }
        Ok(())
    }

    /// It starts at boot, and again whenever it dies. One that exists stays as it is.
    pub async fn create(self, program: &Path, arguments: &str, needs: Option<&str>) -> Result<()> {
        if self.state()?.is_some() {
            return Ok(());
        }
        let line = format!("\"{}\" {arguments}", program.display());
        let needs = needs.into_iter().flat_map(|name| ["depend=", name]);
        let options: Vec<_> = ["binPath=", &line, "start=", "auto"].into_iter().chain(needs).collect();
        self.change("create", &options, |state| state.is_some()).await?;
        self.restart_when_it_dies()
    }

    pub fn restart_when_it_dies(self) -> Result<()> {
        let again = ServiceAction { action_type: ServiceActionType::Restart, delay: Duration::from_secs(2) };
        let actions = ServiceFailureActions {
            reset_period: ServiceFailureResetPeriod::After(Duration::from_secs(3600)),
            reboot_msg: None,
            command: None,
            actions: Some(vec![again]),
        };
        let service = self.require(ServiceAccess::CHANGE_CONFIG | ServiceAccess::START)?;
        service.update_failure_actions(actions).context(format!("configuring the service {}", self.0))
    }

    pub async fn delete(self) -> Result<()> {
        if self.state()?.is_none() {
            return Ok(());
        }
        self.stop().await?;
        self.change("delete", &[], |state| state.is_none()).await
    }

    /// Unlike `sc.exe config`, the same call works under Wine, where it is tested.
    pub fn set_starts_at_boot(self, does: bool) -> Result<()> {
        let service = self.require(ServiceAccess::CHANGE_CONFIG)?;
        let (start, same) = (if does { SERVICE_AUTO_START } else { SERVICE_DEMAND_START }, SERVICE_NO_CHANGE);
        // SAFETY: the handle is open, and each null leaves its setting as it is.
        let changed = unsafe {
            ChangeServiceConfigW(
                service.raw_handle(),
                same,
                start,
                same,
                null(),
                null(),
                null_mut(),
                null(),
                null(),
                null(),
                null(),
            )
        };
        checked(changed).context(format!("configuring the service {}", self.0))
    }
}
