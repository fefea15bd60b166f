//! From the process list.

use std::{collections::BTreeMap, net::TcpListener};

use sysinfo::{ProcessRefreshKind, RefreshKind, System};

use super::Holder;
use crate::Paths;

/// Says only that the port is taken.
pub fn listener(_: &Paths, port: u16, _likely: Option<u32>) -> Option<Holder> {
    TcpListener::bind(("0.0.0.0", port)).is_err().then(Holder::default)
}

pub fn is_stopped(_: &Paths, _pid: u32) -> bool {
    false
}

pub fn own_environment(_: &Paths) -> BTreeMap<String, String> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

pub fn is_running(_: &Paths, program: &str) -> bool {
    let all = System::new_with_specifics(RefreshKind::nothing().with_processes(ProcessRefreshKind::nothing()));
    let name = format!("{program}.exe");
    all.is_ok_and(|all| all.processes().values().any(|process| process.name().eq_ignore_ascii_case(&name)))
}
