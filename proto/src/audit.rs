//! Who changed what, and who was turned away.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Serial;

/// Each is chained and bounded by itself, so that no flood of denials can push out the record of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AuditChain {
    Changes,
    Denials,
}

impl AuditChain {
    pub const ALL: [Self; 2] = [Self::Changes, Self::Denials];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub caller: String,
    pub role: String,
    pub serial: Option<Serial>,
    pub address: String,
    pub request_id: Option<String>,
    /// The method and path, and what was asked for. Never a token.
    pub request: String,
    /// The id of the operation that it began, steered or ended.
    pub operation: Option<String>,
    pub result: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deed: Option<Deed>,
}

/// Something that no agent had a part in, as whoever did it reports it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deed {
    pub kind: DeedKind,
    /// What it was done to. Another agent keeps it for a node that is down.
    pub node: String,
    #[serde(default)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum DeedKind {
    Cordon,
    Uncordon,
    Drain,
    Label,
    Taint,
    Adopt,
    Backup,
    /// Also what a kind from a newer version reads as.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    pub chain: AuditChain,
    /// Counts from 1 within its chain.
    pub seq: u32,
    pub at: Timestamp,
    #[serde(flatten)]
    pub entry: AuditEntry,
    /// The hash of the record before it; empty for the first.
    pub previous: String,
    /// SHA-256 of this record as it is stored, which is without this field.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hash: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ChainState {
    pub chain: AuditChain,
    /// How many records are kept.
    pub records: u32,
    /// The hash of the newest.
    pub head: String,
    /// The first fault found in checking every record. Absent when the chain is intact.
    pub damage: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Audit {
    /// The newest of both chains, oldest first.
    pub records: Vec<AuditRecord>,
    pub chains: Vec<ChainState>,
}
