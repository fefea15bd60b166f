//! How to reach each node's agent.

use std::collections::BTreeMap;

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
}

impl Agents {
    /// `address` is the one that the node's own Node gives, if it has one.
    pub fn client(&self, node: &str, address: Option<&str>) -> Result<Client> {
        self.reach(Expected { node: node.to_owned(), token: None }, address)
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
