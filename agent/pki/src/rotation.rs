//! Replacing the fleet's CA, as far as the operator's own directory goes.
//!
//! The new CA waits in `next-ca.pem` until every agent trusts it, so an interrupted rotation carries on with the same
//! one. From then on `ca.crt` has both roots, until the old is retired.

use std::path::{Path, PathBuf};

use nodeagent_proto::{Problem, Result};

use crate::{
    Authority, Identity, USER_DAYS,
    files::{blocks, read_pem, remove, write_private},
};

const NEXT: &str = "next-ca.pem";

pub struct Rotation {
    home: PathBuf,
    own: Identity,
    pub authority: Authority,
}

impl Rotation {
    /// Whether the new CA issues, and the old is still trusted.
    pub fn is_overlapping(home: &Path) -> Result<bool> {
        Ok(!home.join(NEXT).exists() && blocks(&Identity::load(home)?.ca).count() > 1)
    }

    /// Makes the new CA, or finds the one that an earlier attempt made. The old CA's key is not needed.
    pub fn begin(home: &Path) -> Result<Self> {
        let own = Identity::load(home)?;
        if !home.join(NEXT).exists() {
            let next = Authority::generate_for(own.principal.fleet.clone())?;
            write_private(home, NEXT, &(next.key.serialize_pem() + &next.certificate))?;
        }
        let next = read_pem(&home.join(NEXT))?;
        let Ok([key, root]) = <[String; 2]>::try_from(blocks(&next).collect::<Vec<_>>()) else {
            let detail = format!("{} is damaged", home.join(NEXT).display());
            return Err(Problem::blocked(detail, "remove it, and run the same command again"));
        };
        let roots = blocks(&own.ca).filter(|old| *old != root).chain([root.clone()]).collect();
        Ok(Self { authority: Authority::assemble(home, &own, &key, roots)?, home: home.into(), own })
    }

    /// Both roots, for the agents.
    pub fn roots(&self) -> &str {
        &self.authority.roots
    }

    /// Makes the new CA the one that issues, beginning with the operator's own certificate.
    pub fn switch(self) -> Result<Identity> {
        let own = self.authority.issue_user(&self.own.principal.name, self.own.principal.role, USER_DAYS)?;
        own.save(&self.home)?;
        self.authority.save_key(&self.home)?;
        remove(&self.home.join(NEXT)).map(|()| own)
    }

    /// `own`, trusting only the CA that issues.
    pub fn without_old_roots(authority: &Authority, own: &Identity) -> Identity {
        Identity { ca: authority.certificate.clone(), ..own.clone() }
    }
}
