//! Sending the agent to a node through a pod, and certifying the key that it makes there.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_pki::{Principal, read_certificates};
use nodeagent_proto::{Context, Grant, Offer, Problem, Result, VERSION, Version};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::{
    Adopter, Visits,
    binary::Binary,
    pod::{Input, Output},
};

/// Takes the binary's size and checksum. It counts bytes because older apiservers cannot signal the end of input.
const INSTALL: &str = r#"new=/usr/local/bin/.nodeagent-new
trap 'rm -f $new' EXIT
mkdir -p /usr/local/bin
rm -f $new
head -c "$1" >$new
[ "$(sha256sum <$new)" = "$2  -" ] || { echo "the binary arrived damaged" >&2; exit 1; }
chmod 700 $new
$new --version >/dev/null || { echo "this build cannot run there; give --binary one that can" >&2; exit 1; }
$new install --exchange"#;

fn addresses_of(node: &Node) -> BTreeSet<String> {
    let reported = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    reported.map(|found| found.address.clone()).chain([node.name_any()]).collect()
}

/// A kubelet reports its own addresses. One that two Nodes claim is certified for neither, since a client such as curl
/// knows a node only by its address.
pub(super) fn shared_addresses(nodes: &[Node]) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    nodes.iter().flat_map(addresses_of).filter(|address| !seen.insert(address.clone())).collect()
}

impl Adopter {
    fn answer(&self, node: &Node, offer: &Offer, shared: &BTreeSet<String>) -> Result<Grant> {
        let (name, own) = (node.name_any(), &self.agents.identity);
        if let Some(newer) = offer.version.filter(|found| !self.force && Some(*found) > Version::within(VERSION)) {
            let detail = format!("its agent, {newer}, is newer than this nodeagent");
            return Err(Problem::blocked(detail, "use that version, or go back with --force"));
        }
        if let Some(installed) = offer.installed.as_ref().filter(|_| !self.force) {
            // Its roots stay as they are: ours may still have one that the fleet has retired.
            if own.accepts_node(&name, &installed.certificate) && own.is_trusted_under(&installed.ca) {
                return Ok(Grant { ca: installed.ca.clone(), ..own.grant(None) });
            }
            let holder = Principal::of(&read_certificates(installed.certificate.as_bytes())?[0])?;
            if holder.fleet != own.principal.fleet {
                let detail = format!("its agent belongs to another fleet, {}", holder.fleet);
                let remedy = "point NODEAGENT_HOME at that fleet's identity, or take the node over with --force";
                return Err(Problem::blocked(detail, remedy));
            }
        }
        let given = self.agents.addresses.get(&name).map(|address| address.host().to_owned());
        let addresses: Vec<_> =
            addresses_of(node).into_iter().filter(|own| !shared.contains(own)).chain(given).collect();
        self.authority()?.grant_node(&name, &addresses, &offer.request)
    }

    pub(super) async fn install(
        &self,
        visits: &Visits,
        node: &Node,
        binary: &Binary,
        shared: &BTreeSet<String>,
    ) -> Result<()> {
        let mut refused = None;
        let talk = async |input: Input<'_>, output: Output<'_>| {
            input.write_all(&binary.bytes).await.context("sending the binary")?;
            let mut line = String::new();
            output.take(1 << 16).read_line(&mut line).await.context("reading the node's request")?;
            let offer = serde_json::from_str(&line).context("reading the node's request")?;
            let grant = self.answer(node, &offer, shared);
            // A refusal is answered too, so that the script ends by itself and clears up.
            let line = format!("{}\n", serde_json::json!(grant.as_ref().ok()));
            refused = grant.err();
            input.write_all(line.as_bytes()).await.context("sending the certificate")
        };
        let arguments = [&*binary.bytes.len().to_string(), &binary.sha256];
        let outcome = visits.run(&node.name_any(), (INSTALL, &arguments), talk).await;
        refused.map_or(outcome, |problem| Err(problem.state("it is as it was")))
    }
}
