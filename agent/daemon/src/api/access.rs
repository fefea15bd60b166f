//! Who is calling, and what each role may do.

use nodeagent_pki::{Principal, Role};
use nodeagent_proto::{Code, Intent, Problem, Result};

/// In rising order; each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// A certificate from the right CA that names no user of this fleet.
    Nothing,
    /// Any local user.
    Status,
    Viewer,
    Operator,
    Admin,
}

impl Access {
    pub fn needed_for(intent: &Intent) -> Self {
        match intent {
            Intent::Service { .. }
            | Intent::PinPackages { .. }
            | Intent::UnpinPackages {}
            | Intent::EtcdSnapshot {}
            | Intent::PrepareUpgrade { .. }
            | Intent::UpgradeInPlace { .. }
            | Intent::Rejoin { .. }
            | Intent::Rollback { .. } => Self::Operator,
            Intent::Reset {}
            | Intent::CleanNetwork {}
            | Intent::RestoreNetwork { .. }
            | Intent::Fix {}
            | Intent::Join { .. } => Self::Admin,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub name: String,
    pub access: Access,
}

impl Caller {
    pub fn local(uid: u32) -> Self {
        match uid {
            0 => Self { name: "root (local)".into(), access: Access::Admin },
            _ => Self { name: format!("uid {uid} (local)"), access: Access::Status },
        }
    }

    pub fn remote(principal: Option<Principal>, fleet: &str) -> Self {
        let Some(Principal { role, name, .. }) = principal.filter(|principal| principal.fleet == fleet) else {
            return Self { name: "a certificate that names nobody in this fleet".into(), access: Access::Nothing };
        };
        let access = match role {
            Role::Node => Access::Nothing,
            Role::Viewer => Access::Viewer,
            Role::Operator => Access::Operator,
            Role::Admin => Access::Admin,
        };
        Self { name, access }
    }

    pub fn require(&self, needed: Access) -> Result<()> {
        if self.access >= needed {
            return Ok(());
        }
        tracing::warn!(caller = self.name, "denied a call that needs {needed:?}");
        let role = format!("{:?}", needed.max(Access::Viewer)).to_lowercase();
        Err(match self.access {
            Access::Status => Problem::new(Code::Forbidden, "a local user other than root may only read status")
                .remedy("run it with sudo"),
            _ => {
                Problem::new(Code::Forbidden, format!("this needs the {role} role, which {} does not have", self.name))
                    .remedy(format!(
                        "use an identity from `nodeagent identity issue-user NAME --role {role} --out DIR`"
                    ))
            }
        })
    }
}
