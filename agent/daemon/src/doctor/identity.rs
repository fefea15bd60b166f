//! The agent's own certificate, and the fleet's CA.

use jiff::Timestamp;
use nodeagent_pki::{CertificateFacts, Identity, Role};
use nodeagent_proto::id;

use super::{Evidence, Found};

pub fn expiry(evidence: &Evidence) -> Vec<Found> {
    let Some(own) =
        Identity::load(&evidence.paths.agent_identity()).ok().filter(|own| own.principal.role == Role::Node)
    else {
        return Vec::new();
    };
    let renew = format!("run `nodeagent identity renew {}`, or have your own CA renew it", own.principal.name);
    let both = [
        ("the fleet's CA", own.root_facts(), "run `nodeagent identity rotate`"),
        ("the agent's certificate", own.facts(), &*renew),
    ];
    let found = both.into_iter().find_map(|(subject, facts, remedy)| {
        let end = facts.ok().filter(CertificateFacts::is_expiring)?.not_after;
        let verb = if end < Timestamp::now() { "expired" } else { "expires" };
        Some(Found::warning(id::IDENTITY_EXPIRING, format!("{subject} {verb} at {end:.0}"), remedy))
    });
    found.into_iter().collect()
}
