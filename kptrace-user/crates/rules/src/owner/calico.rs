//! Calico. Felix rewrites its chains, so no fix adds a rule to them.

use super::{Meaning, Opening, Owner, Stop};

pub static OWNER: Owner = Owner {
    enforces_policies: true,
    meaning,
    allow: |_, _| {
        Some(Opening::advice(
            "Calico rewrites its chains, and an accept ahead of them would turn its policies off. The rule's comment and \
             the log of this node's calico-node pod say what it is for; change the setting behind it.",
        ))
    },
    ..Owner::new("Calico", &["cali-", "calico"])
};

/// Of policies, groups of policies and profiles, inbound and outbound.
const POLICY_CHAINS: [&str; 6] = ["pi-", "po-", "gi-", "go-", "pri-", "pro-"];
/// To and from a workload or a host endpoint.
const ENDPOINT_CHAINS: [&str; 6] = ["tw-", "fw-", "th-", "fh-", "thfw-", "fhfw-"];

/// By words of a rule's comment: what it is for, and what to do.
const GUARDS: [(&[&str], &str, &str); 6] = [
    (
        &["from non-Calico hosts", "from non-allowed hosts", "from non-whitelisted hosts"],
        "Calico takes tunnel packets only from the addresses that it knows as its nodes'.",
        "Make the sending node's address in Calico the one that it sends from (IP_AUTODETECTION_METHOD), or list it in \
         the FelixConfiguration's externalNodesList.",
    ),
    (
        &["Unknown interface"],
        "Calico stops all traffic of a pod's device that it has no endpoint for.",
        "If the pod has only just started, wait. Otherwise read the log of this node's calico-node pod, which may have \
         lost the API server or Typha, or have another node name than the CNI plugin.",
    ),
    (
        &["originating in workloads"],
        "Calico does not let a pod send VXLAN or IPIP packets of its own.",
        "If this pod must, set allowVXLANPacketsFromWorkloads or allowIPIPPacketsFromWorkloads in the FelixConfiguration.",
    ),
    (
        &["connection limit", "packet rate"],
        "That is a limit which the pod's qos.projectcalico.org annotations set, and no network policy.",
        "Raise the limit in the pod's annotations, or open fewer connections.",
    ),
    (
        &["admin disabled"],
        "Calico has this endpoint as disabled.",
        "Read the log of this node's calico-node pod for why, or make the pod again.",
    ),
    (
        &["WireGuard", "wireguard"],
        "Calico expects this traffic to be encrypted with WireGuard.",
        "Check that WireGuard is up on both nodes, in the logs of their calico-node pods.",
    ),
];

fn meaning(stop: &Stop) -> Option<Meaning> {
    // In nftables mode a chain's name starts with that of the iptables table that it would be in.
    let (_, name) = stop.chain.name.split_once("cali-")?;
    let (is_in, comment) = (|starts: [&str; 6]| starts.iter().any(|start| name.starts_with(start)), stop.comment());
    let is_last_word =
        ["no policies passed", "no profiles matched", "End of tier"].iter().any(|it| comment.contains(it))
            || comment.is_empty() && stop.is_unconditional();
    if is_in(POLICY_CHAINS) || is_in(ENDPOINT_CHAINS) && is_last_word {
        return Some(Meaning::NetworkPolicy);
    }
    let (_, reason, advice) = GUARDS.iter().find(|(words, ..)| words.iter().any(|it| comment.contains(it)))?;
    Some(Meaning::Guard { reason, advice })
}
