//! The findings that come from two things meeting on one port, or that hold for the whole node.

use std::{collections::HashMap, net::IpAddr};

use kubernetes::Trouble;
use model::{facts::node::Listener, net::Address, text};

use super::{Kind, Note, NoteCode, Protocol, Role, Survey};

/// These hold a published port open by design: for what the rules leave out, or to reserve it.
const PUBLISHERS_OWN: [&str; 6] = ["docker-proxy", "dockerd", "conmon", "crio", "kubelet", "rootlessport"];

pub fn general(survey: &Survey) -> Vec<Note> {
    let mut notes = Vec::new();
    if let Some(Trouble::WrongCluster { url }) = &survey.cluster.trouble {
        let summary = format!(
            "The API server {url} has no Node with this node's addresses, so its Services are not used. Check --kubeconfig and --context."
        );
        notes.push(Note::new(NoteCode::WrongCluster, summary));
    }
    if let Some(backends) = survey.rules.as_ref().map(|rules| &rules.rival_backends).filter(|it| !it.is_empty()) {
        let summary = format!(
            "This node has rules in {}. A packet must pass them all, and each tool lists only its own.",
            text::list(backends)
        );
        notes.push(Note::new(NoteCode::TwoRuleSets, summary));
    }
    notes
}

pub fn add(survey: &Survey, roles: &mut [Role]) {
    let mut found = HashMap::<(Protocol, u16), Vec<Note>>::new();
    let host_ports: Vec<_> = roles.iter().filter(|role| role.kind == Kind::HostPort).collect();
    for role in roles.iter().filter(|role| matches!(role.kind, Kind::NodePort | Kind::HostPort)) {
        let bypassed =
            survey.listeners_on(role.protocol, role.port).filter_map(|listener| bypassed(survey, role, listener));
        let shared =
            host_ports.iter().filter(|_| role.kind == Kind::NodePort).filter_map(|host| shared(survey, role, host));
        let notes = found.entry((role.protocol, role.port)).or_default();
        for note in bypassed.chain(shared) {
            notes.extend((!notes.contains(&note)).then_some(note));
        }
    }
    let node_ports = roles.iter().filter(|role| role.kind == Kind::NodePort).map(|role| role.port);
    let overlap = survey.ephemeral.as_ref().and_then(|ephemeral| Some((ephemeral, ephemeral.note(node_ports)?)));
    for role in roles {
        role.notes.extend(found.get(&(role.protocol, role.port)).into_iter().flatten().cloned());
        let overlap = overlap.as_ref().filter(|(range, _)| role.kind == Kind::NodePort && range.may_choose(role.port));
        role.notes.extend(overlap.map(|(_, note)| note.clone()));
    }
}

fn bypassed(survey: &Survey, role: &Role, listener: &Listener) -> Option<Note> {
    let (port, who) = (role.port, survey.owner_name(listener.socket));
    let lost: Vec<IpAddr> = role.addresses.iter().copied().filter(|&ip| listener.takes(Address { ip, port })).collect();
    // A pod in the host's network may listen on the very port that is translated to it.
    let mut targets = role.endpoints.iter().flatten().chain(&role.target);
    let is_target = targets.any(|target| survey.addresses.contains(&target.ip) && listener.takes(*target));
    let owner = survey.owners.get(&listener.socket).map(|owner| owner.process.as_str());
    let is_publishers = role.kind == Kind::HostPort && owner.is_none_or(|name| PUBLISHERS_OWN.contains(&name));
    if lost.is_empty() || is_target || is_publishers {
        return None;
    }
    let summary = match role.kind {
        _ if survey.is_kube_proxys(listener.socket) => format!(
            "{who} listens on NodePorts, as it did up to 1.23, but only to reserve them: it never accepts, and is not in the path."
        ),
        Kind::NodePort => format!(
            "{who} listens on {port}, but the rules for {} come first, so it gets nothing that is sent to {}. Move one of the two to another port.",
            role.service_name(),
            text::list(lost)
        ),
        _ => {
            format!("{who} listens on {port}, but a DNAT rule comes first, so it gets nothing that this rule matches.")
        }
    };
    Some(Note::new(NoteCode::ListenerBypassed, summary))
}

fn shared(survey: &Survey, node_port: &Role, host_port: &Role) -> Option<Note> {
    let port = node_port.port;
    let is_shared = host_port.protocol == node_port.protocol
        && host_port.is_in(&(port..=port))
        && host_port.addresses.iter().any(|ip| node_port.addresses.contains(ip));
    let rules = survey.rules.as_ref().filter(|_| is_shared)?;
    let rule = rules.published.iter().find(|rule| {
        (rule.protocol, *rule.ports.start(), rule.target) == (host_port.protocol, host_port.port, host_port.target)
    })?;
    // The order of two tables is a matter of priorities, which are not read.
    let is_same_table =
        survey.proxies().any(|proxy| proxy.rules.backend == rule.chain.table.backend) && rule.chain.table.name == "nat";
    let winner = match (is_same_table, rule.is_after_proxy) {
        (true, true) => "kube-proxy's rules come first",
        (true, false) => "That rule comes first, so the Service gets nothing that it matches",
        (false, _) => "Only one of them gets a connection, and `kptrace watch` shows which",
    };
    let summary = format!(
        "Port {port} is the NodePort of {}, and rule {} of {} translates it too. {winner}.",
        node_port.service_name(),
        rule.position,
        rule.chain
    );
    Some(Note::new(NoteCode::PortShared, summary))
}
