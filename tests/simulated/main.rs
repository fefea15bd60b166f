//! Tests on simulated machines. They need no root.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api;
mod backups;
mod busy_apiserver;
mod controller;
mod controller_world;
mod controller_year;
mod doctor;
mod duties;
mod fleet;
mod foreign;
mod formats;
mod host_plans;
mod imports;
mod job_world;
mod jobs;
mod left_behind;
mod limits;
mod next_start;
mod other_actors;
mod paths;
mod prestage;
mod recovery;
mod rollouts;
mod saved_forms;
mod stranded;
mod trust;
mod under_pods;
mod undo;
mod upkeep;
