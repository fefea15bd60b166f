//! Being a Windows service.

#![allow(unsafe_code, reason = "the Win32 boundary")]

use std::{
    ffi::OsString,
    sync::{Mutex, OnceLock},
    time::Duration,
};

use nodeagent_proto::{Context, Result};
use tokio::sync::{oneshot, watch};
pub use windows_service::service::ServiceState;
use windows_service::{
    define_windows_service,
    service::{ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceStatus, ServiceType},
    service_control_handler::{self, ServiceControlHandlerResult, ServiceStatusHandle},
    service_dispatcher,
};
use windows_sys::Win32::System::{JobObjects as jobs, Threading::GetCurrentProcess};

use crate::os::checked;

static NAME: OnceLock<&str> = OnceLock::new();
static HANDOVER: Mutex<Option<oneshot::Sender<ThisService>>> = Mutex::new(None);

pub struct ThisService {
    handle: ServiceStatusHandle,
    stop: watch::Receiver<bool>,
}

define_windows_service!(entry_point, hand_over);

fn hand_over(_: Vec<OsString>) {
    let (ask_to_stop, stop) = watch::channel(false);
    let on_control = move |control| match control {
        ServiceControl::Stop | ServiceControl::Shutdown => {
            ask_to_stop.send_replace(true);
            ServiceControlHandlerResult::NoError
        }
        ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
        _ => ServiceControlHandlerResult::NotImplemented,
    };
    let handle = service_control_handler::register(NAME.get().copied().unwrap_or_default(), on_control);
    if let (Ok(handle), Some(waiting)) = (handle, HANDOVER.lock().ok().and_then(|mut waiting| waiting.take())) {
        let _ = waiting.send(ThisService { handle, stop });
    }
    // The work goes on in other threads, and ends the process.
    loop {
        std::thread::park();
    }
}

impl ThisService {
    /// `None` when a person ran the program, and not the Service Control Manager.
    pub async fn connect(name: &'static str) -> Option<Self> {
        let (sender, handed_over) = oneshot::channel();
        *HANDOVER.lock().ok()? = Some(sender);
        NAME.set(name).ok()?;
        std::thread::spawn(move || {
            let _ = service_dispatcher::start(name, entry_point);
            HANDOVER.lock().map(|mut waiting| drop(waiting.take())).ok()
        });
        handed_over.await.ok().inspect(|service| service.report(ServiceState::StartPending))
    }

    pub fn report(&self, state: ServiceState) {
        let is_steady = matches!(state, ServiceState::Running | ServiceState::Paused);
        let accepted = ServiceControlAccept::STOP | ServiceControlAccept::SHUTDOWN;
        let _ = self.handle.set_service_status(ServiceStatus {
            service_type: ServiceType::OWN_PROCESS,
            current_state: state,
            controls_accepted: if is_steady { accepted } else { ServiceControlAccept::empty() },
            exit_code: ServiceExitCode::NO_ERROR,
            checkpoint: 0,
            wait_hint: Duration::from_secs(if is_steady { 0 } else { 30 }),
            process_id: None,
        });
    }

    pub async fn is_asked_to_stop(&self) {
        let _ = self.stop.clone().wait_for(|asked| *asked).await;
    }

    /// After a failure the process ends without a word, since only that makes Windows start it again.
    pub fn finish(&self, outcome: Result<()>) -> Result<()> {
        outcome.inspect(|()| self.report(ServiceState::Stopped))
    }
}

/// From now on, whatever this process starts ends with it, however it ends.
pub fn take_children_along() -> Result<()> {
    let mut limits = jobs::JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = jobs::JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let (class, size) = (jobs::JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
    // SAFETY: `limits` is of the class and size given. The handle is never closed, as closing it ends the job.
    let joined = unsafe {
        let job = jobs::CreateJobObjectW(std::ptr::null(), std::ptr::null());
        checked(jobs::SetInformationJobObject(job, class, (&raw const limits).cast(), size))
            .and_then(|()| checked(jobs::AssignProcessToJobObject(job, GetCurrentProcess())))
    };
    joined.context("making a job object")
}
