//! Routes that a CNI leaves on other people's links. Those on its own links go with them.

use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use nodeagent_proto::{Context, Result};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};

use super::{links::Netlink, owners::OWNERS};
use crate::{Paths, files, services::parse_environment};

const BIRD: u8 = 12;

pub struct Route {
    pub destination: IpNet,
    message: RouteMessage,
}

/// flannel's host-gw routes carry no mark, but its own file names the cluster's range.
fn flannel_ranges(paths: &Paths) -> Result<Vec<IpNet>> {
    let settings = parse_environment(&files::read_text(&paths.join("run/flannel/subnet.env"))?.unwrap_or_default());
    let lists = ["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"].into_iter().filter_map(|name| settings.get(name));
    Ok(lists.flat_map(|list| list.split(',')).filter_map(|range| range.parse().ok()).collect())
}

fn destination(message: &RouteMessage) -> Option<IpNet> {
    let address = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::from(*ip)),
        RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::from(*ip)),
        _ => None,
    });
    IpNet::new(address?, message.header.destination_prefix_length).ok()
}

pub async fn ours(paths: &Paths) -> Result<Vec<Route>> {
    let (netlink, flannel) = (Netlink::open()?, flannel_ranges(paths)?);
    let all: Vec<_> =
        netlink.0.route().get(RouteMessage::default()).execute().try_collect().await.context("listing routes")?;
    let (has_calico, tunnel) = (paths.join("var/lib/calico").exists(), nix::net::if_::if_nametoindex("tunl0").ok());
    let is_ours = |Route { destination, message }: &Route| {
        let (protocol, attributes) = (u8::from(message.header.protocol), &message.attributes);
        let has_gateway = attributes.iter().any(|attribute| matches!(attribute, RouteAttribute::Gateway(_)));
        // A host may run a BIRD of its own, so only the two kinds that Calico's makes are taken.
        let is_calicos = message.header.kind == RouteType::BlackHole
            || tunnel.is_some_and(|link| attributes.contains(&RouteAttribute::Oif(link)));
        OWNERS.iter().any(|owner| owner.route_protocols.contains(&protocol))
            || (protocol == BIRD && has_calico && is_calicos)
            || (has_gateway && flannel.iter().any(|range| range.contains(destination) && range != destination))
    };
    Ok(all
        .into_iter()
        .filter_map(|message| Some(Route { destination: destination(&message)?, message }))
        .filter(is_ours)
        .collect())
}

pub async fn delete(route: Route) -> Result<()> {
    let netlink = Netlink::open()?;
    let mut message = route.message;
    // The kernel reports states, such as "link down", that it refuses in a request.
    message.header.flags = Default::default();
    netlink.0.route().del(message).execute().await.context(format!("deleting the route to {}", route.destination))
}
