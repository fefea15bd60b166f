//! The few calls that differ between operating systems, under one name each.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

pub fn hostname() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}
