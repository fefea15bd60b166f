//! The firewall and HNS, through PowerShell. Every script is a constant, and takes its data on standard input.

use base64::{Engine, prelude::BASE64_STANDARD};
use nodeagent_proto::Result;

use crate::command::Command;

const OPEN_PORT: &str = include_str!("scripts/open-port.ps1");
const CLOSE_PORT: &str = include_str!("scripts/close-port.ps1");
pub const LIST_NETWORKS: &str = include_str!("scripts/list-networks.ps1");
pub const REMOVE_NETWORK: &str = include_str!("scripts/remove-network.ps1");

/// Errors end the script, and are said in plain text where PowerShell would say them in XML.
fn framed(script: &str) -> String {
    format!(
        "$ErrorActionPreference = 'Stop'; $ProgressPreference = 'SilentlyContinue'\n\
         try {{\n{script}}} catch {{ [Console]::Error.WriteLine($_.Exception.Message); exit 1 }}\nexit 0"
    )
}

pub async fn run(script: &str, input: &str) -> Result<String> {
    // Encoded, so that no quoting rule can touch it.
    let encoded = BASE64_STANDARD.encode(framed(script).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let flags = ["-NoProfile", "-NonInteractive", "-InputFormat", "None", "-EncodedCommand", &encoded];
    Command::new("powershell", flags).input(input).limit(120).run().await
}

/// With a port, adds a rule of that name unless there is one. With none, removes it.
pub async fn set_firewall_rule(name: &str, port: Option<u16>) -> Result<()> {
    match port {
        Some(port) => run(OPEN_PORT, &format!("{name} {port}")).await.map(drop),
        None => run(CLOSE_PORT, name).await.map(drop),
    }
}
