//! The agent's own packages.

use super::{Lab, binary, built, source};

#[derive(Clone, Copy)]
pub enum Kind {
    Deb,
    Rpm,
    Msi,
}

impl Lab {
    /// The agent's program for that kind of package: a release's, where `NODEAGENT_RELEASE` names its directory.
    pub fn program(&self, kind: Kind) -> String {
        match (std::env::var("NODEAGENT_RELEASE"), kind) {
            (Ok(dir), Kind::Msi) => self.run(&format!("ls {dir}/*.exe")).ok(),
            (Ok(dir), _) => self.run(&format!("ls {dir}/*-linux-x86_64")).ok(),
            (_, Kind::Msi) => built("../x86_64-pc-windows-gnu/debug/nodeagent.exe"),
            _ => binary().display().to_string(),
        }
    }

    /// Puts the agent's package at `to` on `w1`. With a version, it is the same program under that number.
    pub fn send_package(&self, kind: Kind, version: Option<&str>, to: &str) {
        let (name, end) = match kind {
            Kind::Deb => ("deb", "amd64.deb"),
            Kind::Rpm => ("rpm", "x86_64.rpm"),
            Kind::Msi => ("msi", "x86_64.msi"),
        };
        let dir = std::env::var("NODEAGENT_RELEASE").ok().filter(|_| version.is_none()).unwrap_or_else(|| {
            let (wrap, program, version) = (source("packaging/wrap"), self.program(kind), version.unwrap_or_default());
            let settings = format!("NODEAGENT_NATIVE={} NODEAGENT_COMPRESSION=0", binary().display());
            self.run(&format!("rm -rf made; mkdir made; {settings} {wrap} {name} {program} made {version}")).ok();
            "made".into()
        });
        self.run(&format!("cat {dir}/*{end} | lab on w1 tee {to} >/dev/null")).ok();
    }
}
