//! Who is calling, and what each role may do.

use std::{fmt, net::SocketAddr};

use nodeagent_pki::{CertificateDer, CertificateFacts, Gatekeeper, Principal, Role};
use nodeagent_proto::{AuditEntry, Code, Intent, Problem, Result, Serial};

/// In rising order; each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// A certificate that is revoked, or names no user of this fleet.
    Nothing,
    /// Any local user.
    Status,
    Viewer,
    Operator,
    Admin,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nothing => "none",
            Self::Status => "local-user",
            Self::Viewer => "viewer",
            Self::Operator => "operator",
            Self::Admin => "admin",
        })
    }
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
            | Intent::Rollback { .. }
            | Intent::StagePackages { .. }
            | Intent::PrepareControlPlane { .. }
            | Intent::UpgradeControlPlane { .. }
            | Intent::Reboot {}
            | Intent::StageRuntime { .. }
            | Intent::PinRuntime { .. }
            | Intent::UnpinRuntime {}
            | Intent::RenewCertificates {}
            | Intent::RenewKubelet { .. }
            | Intent::DefragmentEtcd { .. }
            | Intent::StagePatches { .. }
            | Intent::InstallPatches { .. }
            | Intent::RestorePatches { .. }
            | Intent::Activate { .. }
            | Intent::Fix {}
            | Intent::RestoreRuntime { .. } => Self::Operator,
            Intent::Reset {}
            | Intent::Leave {}
            | Intent::CleanNetwork {}
            | Intent::RestoreNetwork { .. }
            | Intent::Provision { .. }
            | Intent::RemoveEtcdMember { .. }
            | Intent::CreateService { .. }
            | Intent::DeleteService { .. }
            | Intent::SelfUpdate { .. }
            | Intent::RestoreEtcd { .. }
            | Intent::JoinControlPlane { .. }
            | Intent::ApplySettings { .. }
            | Intent::RestoreSettings { .. }
            | Intent::Join { .. } => Self::Admin,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub name: String,
    pub access: Access,
    pub serial: Option<Serial>,
    pub address: String,
    /// Empty on the local socket.
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The answer to whatever this connection asks.
    pub(crate) refusal: Option<Problem>,
}

impl Caller {
    pub fn new(name: impl Into<String>, access: Access, address: impl Into<String>) -> Self {
        Self { name: name.into(), access, serial: None, address: address.into(), chain: Vec::new(), refusal: None }
    }

    pub(crate) fn local(uid: u32, pid: Option<i32>) -> Self {
        let address = pid.map_or("local".into(), |pid| format!("local, pid {pid}"));
        match uid {
            0 => {
                Self::new(if cfg!(windows) { "administrator (local)" } else { "root (local)" }, Access::Admin, address)
            }
            _ => Self::new(format!("uid {uid} (local)"), Access::Status, address),
        }
    }

    /// Whoever a certificate claims to be, with no rights.
    pub(crate) fn claimed_by(leaf: Option<&CertificateDer<'_>>, address: SocketAddr) -> Self {
        let facts = leaf.and_then(|leaf| CertificateFacts::of(leaf).ok());
        let name = leaf.and_then(|leaf| Principal::of(leaf).ok()).map(|principal| principal.name);
        let name = name.or(facts.as_ref().map(|facts| facts.common_name.clone())).unwrap_or("no certificate".into());
        let address = SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();
        Self { serial: facts.map(|facts| facts.serial), ..Self::new(name, Access::Nothing, address) }
    }

    pub(crate) fn remote(chain: &[CertificateDer<'static>], address: SocketAddr, gatekeeper: &Gatekeeper) -> Self {
        // Nobody tells a machine that waits with a token of later revocations, so it waits no longer than the token lasts.
        let own = &gatekeeper.identity;
        let is_waiting = own.principal.role == Role::Enrolling;
        let admitted = if is_waiting { own.check_current() } else { Ok(()) }.and_then(|()| gatekeeper.admit(chain));
        let access = match admitted.as_ref().map(|principal| principal.role) {
            Ok(Role::Viewer) => Access::Viewer,
            Ok(Role::Operator) => Access::Operator,
            Ok(Role::Admin) => Access::Admin,
            Ok(Role::Node | Role::Enrolling) | Err(_) => Access::Nothing,
        };
        let refusal = admitted.err().map(|problem| problem.code(Code::Certificate));
        Self { access, refusal, chain: chain.to_vec(), ..Self::claimed_by(chain.first(), address) }
    }

    pub(crate) fn did(&self, request: String, result: String) -> AuditEntry {
        let Self { name, access, serial, address, .. } = self.clone();
        AuditEntry { caller: name, role: access.to_string(), serial, address, request, result, ..AuditEntry::default() }
    }

    pub fn require(&self, needed: Access) -> Result<()> {
        if self.access >= needed {
            return Ok(());
        }
        let role = needed.max(Access::Viewer);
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
