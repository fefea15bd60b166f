//! Control planes' backups: the key that nodes encrypt them to, where they are kept, and opening one.

pub mod backup_key;
pub mod backups;
pub mod keepers;
pub mod shelf;
pub(crate) mod source;
