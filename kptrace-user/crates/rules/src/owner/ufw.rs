//! ufw. It sets the policies of iptables' filter table, and keeps its rules in chains of its own.

use model::net::Hook;

use super::{Connection, Meaning, Opening, Owner, Stop, Traffic, Tunnel};

pub static OWNER: Owner = Owner { claims, is_default, meaning, allow, ..Owner::new("ufw", &["ufw-", "ufw6-"]) };

/// Once disabled, ufw leaves its jumps behind, to chains that are empty.
fn claims(stop: &Stop) -> bool {
    let is_in_force = |name: &str| {
        let is_main = part(name).is_some_and(|part| part.starts_with("before-") && !part.contains("logging"));
        is_main && stop.node.chain(stop.chain.table.chain(name)).is_some_and(|chain| !chain.rules.is_empty())
    };
    stop.is_policy && stop.chain.table.name == "filter" && stop.base_jumps().any(is_in_force)
}

fn part(chain: &str) -> Option<&str> {
    chain.strip_prefix("ufw-").or(chain.strip_prefix("ufw6-"))
}

fn is_default(stop: &Stop) -> bool {
    part(&stop.chain.name).is_some_and(|part| part.starts_with("reject-") || part.starts_with("skip-to-policy-"))
}

fn meaning(stop: &Stop) -> Option<Meaning> {
    match part(&stop.chain.name)? {
        "not-local" => Some(Meaning::Guard {
            reason: "ufw drops what reaches INPUT for an address that is not the node's own.",
            advice: "No ufw command changes that. Give the node this address, or edit /etc/ufw/before.rules and run ufw reload.",
        }),
        part if part.starts_with("before-") => Some(Meaning::Guard {
            reason: "That rule comes from /etc/ufw/before.rules, and runs ahead of every rule that the ufw command makes.",
            advice: "Change it in /etc/ufw/before.rules (before6.rules for IPv6), and run ufw reload.",
        }),
        _ => None,
    }
}

fn allow(stop: &Stop, traffic: &Traffic) -> Option<Opening> {
    let is_routed = stop.hook == Some(Hook::Forward);
    let out = if stop.hook == Some(Hook::Output) { "out " } else { "" };
    let rules: Vec<String> = match traffic {
        Traffic::Cluster { pods: Some(pods), .. } => vec![format!("from {pods}"), format!("to {pods}")],
        Traffic::Tunnel(Tunnel { port: Some(port), peers, is_outgoing, .. }) => {
            let rule = |peer| match is_outgoing {
                true => format!("{out}to {peer} port {port} proto udp"),
                false => format!("from {peer} to any port {port} proto udp"),
            };
            peers.iter().map(rule).collect()
        }
        Traffic::Connection(Connection { protocol, server, pods, is_reply: false, .. }) if server.port != 0 => {
            // A pod's address does not last.
            let exact = Some(server.ip).filter(|ip| !ip.is_unspecified()).map_or("any".into(), |ip| ip.to_string());
            vec![format!(
                "{out}to {} port {} proto {protocol}",
                pods.map_or(exact, |pods| pods.to_string()),
                server.port
            )]
        }
        Traffic::Cluster { pods: None, .. } => {
            return Some(Opening::advice(
                "Allow the pods' network, whose range kube-proxy's rules do not show: ufw route allow from POD_CIDR, and \
                 ufw route allow to POD_CIDR. A plain ufw allow has no effect on routed traffic.",
            ));
        }
        _ => {
            return Some(Opening::advice(format!(
                "The ufw command has no words for {traffic}. Accept it in /etc/ufw/before.rules, and run ufw reload."
            )));
        }
    };
    let (ufw, first) = (if is_routed { "ufw route" } else { "ufw" }, if stop.is_default() { "" } else { "prepend " });
    let why = match traffic {
        Traffic::Tunnel(_) => {
            " `ufw allow` for the Service's port does nothing here: between nodes, ufw sees only the tunnel's."
        }
        _ if is_routed => {
            " `ufw allow` for the Service's port does nothing here: that is for traffic to the node itself, and this is routed on to a pod."
        }
        _ => "",
    };
    Some(Opening {
        advice: format!("Allow {traffic} in ufw.{why}"),
        commands: rules
            .iter()
            .map(|rule| (format!("{ufw} {first}allow {rule}"), format!("{ufw} delete allow {rule}")))
            .collect(),
        persistence: "ufw keeps it across a reload and a reboot.",
    })
}
