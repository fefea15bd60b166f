//! End-to-end tests on real nodes. They need root; `tests/run` runs them.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod access;
mod add;
mod adopt;
mod another_control_plane;
mod certificates;
mod command_line;
mod control_planes;
mod controller;
mod controller_life;
mod daemonsets;
mod distributions;
mod doctor;
mod drain;
mod duties;
mod etcd;
mod etcd_care;
mod everyday;
mod firewalls;
mod hard_drains;
mod host;
mod host_etcd;
mod identity;
mod installed;
mod keeping;
mod like_kubectl;
mod limits;
mod machines;
mod maintenance;
mod membership;
mod minors;
mod monitoring;
mod network;
mod next_start;
mod no_drain;
mod one_budget;
mod orchestrators;
mod other_actors;
mod owners_choices;
mod ownership;
mod packages;
mod patches;
mod paths;
mod people;
mod plain;
mod pools;
mod removal;
mod repositories;
mod resume;
mod rollback;
mod rollouts;
mod rpm;
mod secrecy;
mod settings;
mod sweep;
mod unchecked;
mod upgrade;
mod vm;
mod windows;

const REJOIN: &str = "nodeagent upgrade w1 --to 1.34.3 --strategy rejoin --yes";
const IN_PLACE: &str = "nodeagent upgrade w1 --to 1.34.3 --yes";

/// Makes the maintainer script of kubelet 1.34.3 fail, which leaves that package half-configured.
const BREAK_INSTALL: &str = r#"install /dev/stdin /usr/local/bin/systemctl <<'END'
#!/bin/sh
[ "$1" = enable ] && kubelet --version | grep -q 1.34.3 && exit 1
exec /usr/bin/systemctl "$@"
END"#;
