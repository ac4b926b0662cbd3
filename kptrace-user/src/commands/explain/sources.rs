//! Gives a prediction its rules and facts. All of it blocks, so it runs beside the async runtime.

use std::{
    collections::HashSet,
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use engine::predict::{Doubt, Node, NodeRules, Outside};
use kubernetes::{Knowledge, Snapshot};
use linux::{
    facts::Reader,
    netlink::Socket,
    node::{self, links, namespaces, sockets},
    rulebook::{Rulebook, tools},
};
use model::{
    facts::{Answer, Query, Topic, rules::Backend},
    net::{Family, Hook},
};
use rules::Ruleset;
use tokio::runtime::Handle;

/// For all the pods that are asked about. They only add detail to a cause.
const POD_PATIENCE: Duration = Duration::from_secs(2);

/// What Kubernetes intends, for a thread that may block.
pub struct Cluster {
    knowledge: Knowledge,
    client: Option<kubernetes::Client>,
    runtime: Handle,
    patience: Duration,
}

impl Cluster {
    /// To be called inside the runtime.
    pub fn new(snapshot: &Snapshot) -> Self {
        Self {
            knowledge: snapshot.knowledge(),
            client: snapshot.client.clone(),
            runtime: Handle::current(),
            patience: POD_PATIENCE,
        }
    }

    fn answer(&mut self, topic: &Topic) -> Option<Answer> {
        self.knowledge.answer(topic).or_else(|| {
            let (client, started) = (self.client.clone().filter(|_| !self.patience.is_zero())?, Instant::now());
            let answer = self.runtime.block_on(self.knowledge.ask_server(client, topic.clone()));
            self.patience = self.patience.saturating_sub(started.elapsed());
            answer
        })
    }
}

pub fn saved(dump: Ruleset, mut cluster: Cluster) -> Outside {
    Outside::saved(dump, host::clock(), Box::new(move |topic| cluster.answer(topic)))
}

/// Reads this node's rules and addresses, once, for SYNs to any NodePort. It needs `CAP_NET_ADMIN`.
pub fn live(cluster: Cluster) -> Result<Outside> {
    live_for_port(cluster, None)
}

pub fn live_for_port(mut cluster: Cluster, port: Option<u16>) -> Result<Outside> {
    let mut book = Rulebook::default();
    book.check_access().context("cannot read this node's rules, which needs root (CAP_NET_ADMIN)")?;
    let rules = Family::BOTH
        .map(|family| ruleset(&mut book, family, port).map_err(|error| Doubt::Unreadable(error.to_string())));
    let node = read_node().context("cannot read this node's addresses")?;
    let (mut reader, namespace) = (Reader::default(), namespaces::at(namespaces::OWN)?);
    let look_up = move |topic: &Topic| match topic.is_about_cluster() {
        true => cluster.answer(topic),
        false => reader.read(host::now(), Query { namespace, topic: topic.clone() }).answer,
    };
    Ok(Outside::live(rules, node, host::clock(), Box::new(look_up)))
}

fn read_node() -> io::Result<Node> {
    let socket = &mut Socket::new();
    let (links, listeners) = (links::read(socket)?, sockets::listeners(socket)?);
    Ok(Node { name: host::name(), links, listeners, virtual_services: node::ipvs::read()? })
}

fn ruleset(book: &mut Rulebook, family: Family, port: Option<u16>) -> io::Result<NodeRules> {
    let rules = book.preloaded(family, port)?;
    let backends: HashSet<_> =
        rules.tables_for(family).map(|table| table.id(family, Hook::Input.name()).backend).collect();
    let programs = backends
        .into_iter()
        .filter(|backend| *backend != Backend::Nftables)
        .map(|it| (it, tools::iptables(it, family)));
    Ok(NodeRules::new(rules, family, programs.collect()))
}
