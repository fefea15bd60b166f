//! The Application event log, under the source `nodeagent`.

#![allow(unsafe_code, reason = "the Win32 boundary")]

use std::{
    io,
    ptr::{null, null_mut},
};

use windows_registry::LOCAL_MACHINE;
use windows_sys::Win32::System::EventLog as log;

use super::own_service::AGENT;
use crate::os::wide;

#[derive(Clone, Copy)]
#[repr(u16)]
pub enum Kind {
    Error = log::EVENTLOG_ERROR_TYPE,
    Warning = log::EVENTLOG_WARNING_TYPE,
    Information = log::EVENTLOG_INFORMATION_TYPE,
}

/// Windows' own EventCreate.exe has a message that is just its argument, so no file of ours is needed.
pub fn register() -> io::Result<()> {
    let key = LOCAL_MACHINE.create(format!(r"SYSTEM\CurrentControlSet\Services\EventLog\Application\{AGENT}"))?;
    Ok(key.set_expand_string("EventMessageFile", r"%SystemRoot%\System32\EventCreate.exe")?)
}

/// Each write is one event.
pub struct Writer(pub Kind);

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = wide(String::from_utf8_lossy(bytes).trim().chars().take(16_000).collect::<String>());
        // SAFETY: both strings end in a zero and outlive the calls, and the source is closed once.
        unsafe {
            let source = log::RegisterEventSourceW(null(), wide(AGENT).as_ptr());
            if !source.is_null() {
                log::ReportEventW(source, self.0 as u16, 0, 1, null_mut(), 1, 0, &text.as_ptr(), null());
                log::DeregisterEventSource(source);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
