//! An enrolment token is a short-lived identity on one line. Nobody accepts it for anything but asking its holder for
//! a key to sign, so enrolment needs no server of ours and no route that skips mTLS.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use nodeagent_proto::{Problem, Result, Revocation};
use serde::{Deserialize, Serialize};

use crate::{Identity, Revoked, Role};

const PREFIX: &str = "nodeagent-enrol.";
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Content {
    version: u32,
    ca: String,
    certificate: String,
    key: String,
    revoked: Vec<Revocation>,
}

impl Identity {
    pub(crate) fn to_token(&self) -> String {
        let Self { ca, certificate, key, revoked, .. } = self.clone();
        let content = Content { version: FORMAT_VERSION, ca, certificate, key, revoked: revoked.list() };
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(content).to_string()))
    }

    /// Forgives quotes, and the line breaks of YAML and mail. Errors never quote it.
    pub fn from_token(text: &str) -> Result<Self> {
        let refuse = |detail| Problem::invalid(detail, "give all that `nodeagent identity token NAME` printed");
        let text: String = text.chars().filter(|c| !c.is_whitespace() && !"\"'\u{feff}".contains(*c)).collect();
        let encoded = text.strip_prefix(PREFIX).ok_or_else(|| refuse("that is not an enrolment token"))?;
        let content = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let damaged = || refuse("the enrolment token is cut short or damaged");
        let Content { version, ca, certificate, key, revoked: list } = content.ok_or_else(damaged)?;
        if version > FORMAT_VERSION {
            return Err(Problem::invalid("the enrolment token is from a newer nodeagent", "install that version"));
        }
        let mut revoked = Revoked::default();
        revoked.add(list);
        let identity = Self::new(ca, certificate, &key, revoked).ok();
        identity.filter(|identity| identity.principal.role == Role::Enrolling).ok_or_else(damaged)
    }
}
