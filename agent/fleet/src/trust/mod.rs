//! Whom the agents trust: renewing and revoking certificates, and replacing the fleet's CA.

pub mod controller;
pub mod identities;
pub mod ledger;
pub mod revocations;
pub mod rotation;
pub mod whole_fleet;
