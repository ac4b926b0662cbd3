//! Gives a prediction this node's rules and facts. All of it blocks, so it runs beside the async runtime.

use std::{collections::HashSet, io};

use anyhow::{Context, Result};
use client::explain::Cluster;
use engine::predict::{Doubt, Node, NodeRules, Outside};
use linux::{
    facts::Reader,
    netlink::Socket,
    node::{self, links, namespaces, sockets},
    rulebook::{Rulebook, tools},
};
use model::{
    facts::{Query, rules::Backend},
    net::{Family, Hook, Protocol},
};

/// Reads this node's rules and addresses, once, for packets to any NodePort. It needs `CAP_NET_ADMIN`.
pub fn live(cluster: Cluster, protocol: Protocol) -> Result<Outside> {
    live_for_port(cluster, protocol, None)
}

pub fn live_for_port(mut cluster: Cluster, protocol: Protocol, port: Option<u16>) -> Result<Outside> {
    let mut book = Rulebook::default();
    book.check_access().context("cannot read this node's rules, which needs root (CAP_NET_ADMIN)")?;
    let rules = Family::BOTH
        .map(|family| ruleset(&mut book, protocol, family, port).map_err(|error| Doubt::Unreadable(error.to_string())));
    let node = read_node(protocol).context("cannot read this node's addresses")?;
    let (mut reader, namespace) = (Reader::default(), namespaces::at(namespaces::OWN)?);
    let look_up = move |query: &Query| match query.topic.is_about_cluster() {
        true => cluster.answer(query),
        false => reader.read(host::now(), Query { namespace, ..query.clone() }).answer,
    };
    Ok(Outside::live(protocol, rules, node, host::clock(), Box::new(look_up)))
}

fn read_node(protocol: Protocol) -> io::Result<Node> {
    let socket = &mut Socket::new();
    let (links, listeners) = (links::read(socket)?, sockets::listeners_of(protocol, socket)?);
    Ok(Node { name: host::name(), links, listeners, virtual_services: node::ipvs::read()? })
}

fn ruleset(book: &mut Rulebook, protocol: Protocol, family: Family, port: Option<u16>) -> io::Result<NodeRules> {
    let rules = book.preloaded(family, port)?;
    let backends: HashSet<_> =
        rules.tables_for(family).map(|table| table.id(family, Hook::Input.name()).backend).collect();
    let programs = backends
        .into_iter()
        .filter(|backend| *backend != Backend::Nftables)
        .map(|it| (it, tools::iptables(it, family)));
    Ok(NodeRules::new(rules, protocol, family, programs.collect()))
}
