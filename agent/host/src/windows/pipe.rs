//! Named pipes: the agent's own, and the runtime's.

#![allow(unsafe_code, reason = "the Win32 boundary")]

use std::{io, os::windows::io::AsRawHandle, time::Duration};

use hyper_util::rt::TokioIo;
use tokio::{
    net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer, ServerOptions},
    sync::Mutex,
};
use windows_sys::Win32::{Foundation::ERROR_PIPE_BUSY, System::Pipes::GetNamedPipeClientProcessId};

use super::security::Descriptor;
use crate::os::checked;

/// The caller's own time limit bounds the wait for a free instance.
pub(crate) async fn connect(name: String) -> io::Result<TokioIo<NamedPipeClient>> {
    loop {
        match ClientOptions::new().open(&name) {
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY.cast_signed()) => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            opened => return opened.map(TokioIo::new),
        }
    }
}

fn instance(name: &str, is_first: bool) -> io::Result<NamedPipeServer> {
    let descriptor = Descriptor::administrators_only()?;
    let mut attributes = descriptor.attributes();
    let mut options = ServerOptions::new();
    // SAFETY: the attributes and their descriptor outlive the call.
    unsafe {
        options.first_pipe_instance(is_first).create_with_security_attributes_raw(name, (&raw mut attributes).cast())
    }
}

/// Only administrators on this machine can open it.
pub struct Listener {
    name: &'static str,
    waiting: Mutex<Vec<NamedPipeServer>>,
}

impl Listener {
    /// Fails if some process already serves that name.
    pub fn bind(name: &'static str) -> io::Result<Self> {
        // An instance takes one caller, and a caller that finds none free is turned away.
        let waiting = (0..8).map(|at| instance(name, at == 0)).collect::<io::Result<_>>()?;
        Ok(Self { name, waiting: Mutex::new(waiting) })
    }

    /// With the caller's process id.
    pub async fn accept(&self) -> io::Result<(NamedPipeServer, Option<u32>)> {
        let mut waiting = self.waiting.lock().await;
        let (connected, at, _) = futures::future::select_all(waiting.iter().map(|it| Box::pin(it.connect()))).await;
        let (pipe, mut pid) = (std::mem::replace(&mut waiting[at], instance(self.name, false)?), 0);
        // SAFETY: the handle is open, and the output is valid.
        let asked = checked(unsafe { GetNamedPipeClientProcessId(pipe.as_raw_handle(), &mut pid) });
        connected.map(|()| (pipe, asked.ok().map(|()| pid)))
    }
}
