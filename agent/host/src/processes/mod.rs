//! What runs on the machine.

#[cfg(unix)]
mod procfs;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::procfs::*;
#[cfg(windows)]
pub use self::windows::*;

#[derive(Clone, Debug, Default)]
pub struct Holder {
    /// Absent when the process cannot be seen, as without root.
    pub pid: Option<u32>,
    pub name: String,
    pub unit: Option<String>,
}
