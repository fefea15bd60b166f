//! Network interfaces, through the kernel: iproute2 may not be installed.

use std::{collections::BTreeSet, net::IpAddr};

use nodeagent_proto::{Context, Result};

pub struct Netlink(pub rtnetlink::Handle, tokio::task::JoinHandle<()>);

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("opening netlink")?;
        Ok(Self(handle, tokio::spawn(connection)))
    }
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.1.abort();
    }
}

pub fn names() -> Result<BTreeSet<String>> {
    Ok(nix::ifaddrs::getifaddrs().context("listing links")?.map(|found| found.interface_name).collect())
}

/// A link's addresses, without link-local ones.
pub fn addresses(link: &str) -> Result<Vec<IpAddr>> {
    let on_link = nix::ifaddrs::getifaddrs().context("listing addresses")?.filter(|found| found.interface_name == link);
    let addresses = on_link.filter_map(|found| {
        let address = found.address?;
        let v6 =
            || address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from);
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(v6)
    });
    Ok(addresses.collect())
}

pub async fn delete(link: &str) -> Result<()> {
    // Already gone if it was the other end of a pair.
    let Ok(index) = nix::net::if_::if_nametoindex(link) else { return Ok(()) };
    Netlink::open()?.0.link().del(index).execute().await.context(format!("deleting link {link}"))
}
