//! How to reach each node's agent.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use nodeagent_client::{Address, Client, Proxy};
use nodeagent_pki::{Expected, Identity};
use nodeagent_proto::{Code, Problem, Result};

use crate::cluster::nodes::{Node, Summary};

#[derive(Clone)]
pub struct Agents {
    pub identity: Identity,
    /// Addresses to use in place of what the cluster says.
    pub addresses: BTreeMap<String, Address>,
    pub proxy: Option<Proxy>,
    kept: Option<Arc<Kept>>,
}

/// One node's client, with the address that it was made for.
struct Kept {
    node: String,
    client: OnceLock<(Option<String>, Client)>,
}

impl Agents {
    pub fn new(identity: Identity) -> Self {
        Self { identity, addresses: BTreeMap::new(), proxy: None, kept: None }
    }

    pub fn at(self, addresses: BTreeMap<String, Address>, proxy: Option<Proxy>) -> Self {
        Self { addresses, proxy, ..self }
    }

    /// For one node's job, whose calls then share a connection: a handshake costs more than any of them.
    pub(crate) fn keeping(&self, node: &str) -> Self {
        let fresh = || Arc::new(Kept { node: node.into(), client: OnceLock::new() });
        Self { kept: Some(self.kept.clone().filter(|kept| kept.node == node).unwrap_or_else(fresh)), ..self.clone() }
    }

    /// `address` is the one that the node's own Node gives, if it has one.
    pub fn client(&self, node: &str, address: Option<&str>) -> Result<Client> {
        let kept = self.kept.as_ref().filter(|kept| kept.node == node).map(|kept| &kept.client);
        if let Some((_, client)) = kept.and_then(OnceLock::get).filter(|(at, _)| at.as_deref() == address) {
            return Ok(client.clone());
        }
        let client = self.reach(Expected { node: node.to_owned(), token: None }, address)?;
        if let Some(kept) = kept {
            kept.get_or_init(|| (address.map(Into::into), client.clone()));
        }
        Ok(client)
    }

    pub(crate) fn client_of(&self, node: &Node) -> Result<Client> {
        let node = Summary::of(node);
        self.client(&node.name, node.address.as_deref())
    }

    pub(crate) fn reach(&self, expected: Expected, address: Option<&str>) -> Result<Client> {
        let node = &expected.node;
        let address = match (self.addresses.get(node), address) {
            (Some(given), _) => given.clone(),
            (None, Some(reported)) => reported.parse()?,
            (None, None) => {
                let remedy = format!("give one with --agent {node}=ADDRESS");
                return Err(Problem::new(Code::Unreachable, format!("the Node {node} has no address")).remedy(remedy));
            }
        };
        Client::reach(&self.identity, expected, &address, self.proxy.as_ref())
    }
}
