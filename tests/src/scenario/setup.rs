//! The steps by which a scenario breaks a working lab.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Connect;
use crate::{
    Lab,
    client::Connection,
    cluster::objects::{Pod, Service},
    dns::Dns,
    firewall::Firewall,
    host::{Process, vm},
    network::{
        plan::{DASHBOARD, Node},
        tcx,
    },
    server::Server,
};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/rules");

/// A map is keyed by the name of the host to act on.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Freeze(Node),
    Sh(BTreeMap<String, String>),
    /// Adds the rules of a file in `tests/rules`, named without `.save`.
    Rules(BTreeMap<String, String>),
    Firewall(BTreeMap<String, Firewall>),
    Pod(Pod),
    Service(Service),
    Dns(Dns),
    Serve(BTreeMap<String, Server>),
    /// Makes the host `container` behind this node's `docker0`.
    Container(Node),
    DeadEnd(Node),
    TcxDrop(tcx::Program),
    /// The limit is the whole machine's, so this is only for a virtual one.
    ConntrackMax(u32),
    /// The same for IPv4's neighbour table.
    NeighbourMax(u32),
    Connect(Connect),
}

/// A lab with its fault in place.
pub struct Stage {
    _held: Held,
    pub lab: Lab,
}

/// What a fault is made of, besides the lab.
#[derive(Default)]
struct Held {
    connections: Vec<Connection>,
    settings: Vec<vm::Setting>,
    processes: Vec<Process>,
}

impl Stage {
    pub(crate) fn build(mut lab: Lab, steps: &[Step]) -> Result<Self> {
        let mut held = Held::default();
        // kube-proxy needs to catch up only after the last of several changes to the cluster.
        for batch in steps.chunk_by(|first, second| first.changes_cluster() && second.changes_cluster()) {
            for step in batch {
                step.apply(&mut lab, &mut held)?;
            }
            if batch.iter().any(Step::changes_cluster) {
                lab.sync()?;
            }
        }
        Ok(Self { lab, _held: held })
    }
}

impl Step {
    /// Whether a Service or its endpoints change while that node's kube-proxy is still following it.
    pub(super) fn need_kube_proxy(steps: &[Self], node: Node) -> bool {
        let is_frozen = |step: &Self| matches!(step, Self::Freeze(frozen) if *frozen == node);
        steps.iter().take_while(|step| !is_frozen(step)).any(|step| match step {
            // No Service selects another app's pod until a step makes it do so.
            Self::Pod(pod) => pod.name == DASHBOARD || pod.app == DASHBOARD,
            step => step.changes_cluster(),
        })
    }

    fn changes_cluster(&self) -> bool {
        matches!(self, Self::Pod(_) | Self::Service(_) | Self::Dns(_))
    }

    fn apply(&self, lab: &mut Lab, held: &mut Held) -> Result<()> {
        match self {
            Self::Freeze(node) => lab.freeze(*node),
            Self::Sh(scripts) => {
                scripts.iter().try_for_each(|(host, script)| lab.network.host(host)?.sh(script).map(drop))
            }
            Self::Rules(files) => files.iter().try_for_each(|(host, name)| {
                let host = lab.network.host(host)?;
                let path = format!("{RULES}/{name}.save");
                fs::copy(&path, host.file("rules.save")).with_context(|| format!("cannot copy {path}"))?;
                host.sh("iptables-restore --noflush ~/rules.save").map(drop)
            }),
            Self::Firewall(firewalls) => firewalls.iter().try_for_each(|(host, firewall)| {
                firewall.start(lab.network.host(host)?).map(|processes| held.processes.extend(processes))
            }),
            Self::Pod(pod) => lab.apply_pod(pod.clone()),
            Self::Service(service) => lab.apply_service(service.clone()),
            Self::Dns(dns) => dns.apply(lab),
            Self::Serve(servers) => servers.iter().try_for_each(|(host, server)| {
                let host = lab.network.host(host)?.clone();
                lab.serve(&host, server)
            }),
            Self::Container(node) => lab.network.add_container("container", *node).map(drop),
            Self::DeadEnd(node) => lab.network.add_dead_end(*node),
            Self::TcxDrop(program) => program.attach(lab.node(program.node)),
            Self::ConntrackMax(limit) => {
                vm::Setting::change("net/netfilter/nf_conntrack_max", *limit).map(|old| held.settings.push(old))
            }
            Self::NeighbourMax(limit) => {
                vm::Setting::change("net/ipv4/neigh/default/gc_thresh3", *limit).map(|old| held.settings.push(old))
            }
            Self::Connect(connect) => connect.run(lab).map(|connection| held.connections.push(connection)),
        }
    }
}
