//! The kinds of job, each in its own file.

mod add;
mod another_control_plane;
mod control_plane;
mod maintain;
mod pin;
mod pin_runtime;
mod reboot;
mod remove;
mod restart;
mod revert;
mod roll;
mod rollback;
pub(crate) mod snapshot;
mod sparing;
mod upgrade;
pub(super) mod upkeep;

pub use add::{Add, parse_label};
use nodeagent_engine::on_heap;
use nodeagent_proto::{Intent, Result};
use serde::{Deserialize, Serialize};

use super::{draft::Draft, envelope::Steps, family::Family, kind::Kind, record::Record};

pub use maintain::Maintain;
pub use pin::Pin;
pub use pin_runtime::PinRuntime;
pub use reboot::Reboot;
pub use remove::Remove;
pub use restart::Restart;
pub use revert::Revert;
pub use roll::Roll;
pub use rollback::Rollback;
pub use sparing::Sparing;
pub use upgrade::{Goal, Upgrade};
pub use upkeep::{Patch, Upkeep};

macro_rules! job_kinds {
    ($($kind:ident),+) => {
        /// Any [`Kind`] of job, with its parameters. Its methods are that trait's.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(tag = "kind", rename_all = "kebab-case")]
        pub enum JobKind {
            $($kind($kind)),+
        }

        $(impl From<$kind> for JobKind {
            fn from(kind: $kind) -> Self {
                Self::$kind(kind)
            }
        })+

        impl JobKind {
            pub fn examples() -> Vec<Self> {
                [$($kind::examples().into_iter().map(Self::$kind).collect::<Vec<_>>()),+].concat()
            }

            pub fn name(&self) -> &'static str {
                match self { $(Self::$kind(_) => $kind::NAME),+ }
            }

            pub fn family(&self) -> Family {
                match self { $(Self::$kind(_) => $kind::FAMILY),+ }
            }

            pub fn is_same(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Self::$kind(own), Self::$kind(other)) => own.is_same(other),)+
                    _ => false,
                }
            }

            pub(super) async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
                match self { $(Self::$kind(kind) => on_heap(|| kind.plan(draft)).await),+ }
            }

            pub fn title(&self) -> String {
                match self { $(Self::$kind(kind) => kind.title()),+ }
            }

            pub fn command(&self, node: &str) -> String {
                match self { $(Self::$kind(kind) => kind.command(node)),+ }
            }

            pub fn drains(&self) -> bool {
                match self { $(Self::$kind(kind) => kind.drains()),+ }
            }

            pub(crate) fn repeats(&self) -> bool {
                match self { $(Self::$kind(kind) => kind.repeats()),+ }
            }

            pub(crate) fn is_conditional(&self) -> bool {
                match self { $(Self::$kind(kind) => kind.is_conditional()),+ }
            }

            pub(super) fn gives_up(&self, unfinished: Family) -> bool {
                match self { $(Self::$kind(kind) => kind.gives_up(unfinished)),+ }
            }

            pub(crate) fn spares_control_planes(&self) -> bool {
                match self { $(Self::$kind(kind) => kind.spares_control_planes()),+ }
            }

            pub(crate) fn staging(&self) -> Option<Intent> {
                match self { $(Self::$kind(kind) => kind.staging()),+ }
            }
        }
    };
}

job_kinds!(Add, Maintain, Pin, PinRuntime, Reboot, Remove, Restart, Revert, Roll, Rollback, Upgrade);

impl JobKind {
    /// `None` for a kind that this version does not know.
    pub fn of(record: &Record) -> Option<Self> {
        serde_json::from_value(record.kind.clone()).ok()
    }

    /// The patches and settings that it asks for, if any.
    pub(crate) fn upkeep(&self) -> Option<&Upkeep> {
        match self {
            Self::Maintain(Maintain { upkeep }) | Self::Upgrade(Upgrade { upkeep, .. }) => {
                Some(upkeep).filter(|it| !it.is_empty())
            }
            _ => None,
        }
    }

    pub fn may_reboot(&self) -> bool {
        matches!(self, Self::Reboot(_)) || self.upkeep().is_some_and(|upkeep| !upkeep.no_reboot)
    }

    pub(crate) fn patch_mut(&mut self) -> Option<&mut Patch> {
        match self {
            Self::Maintain(Maintain { upkeep }) | Self::Upgrade(Upgrade { upkeep, .. }) => upkeep.patch.as_mut(),
            _ => None,
        }
    }

    /// The first word of its name, with which the reasons of its Events begin: `Pin` for `pin-runtime`.
    pub(super) fn event_prefix(&self) -> String {
        let mut letters = self.name().chars().take_while(|letter| *letter != '-');
        letters.next().map(|initial| initial.to_ascii_uppercase()).into_iter().chain(letters).collect()
    }
}
