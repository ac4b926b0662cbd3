//! What `why` asks of a source's node before it traces: where a name and a port lead from there.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The agent's command that takes a [`Question`], and prints an [`Answer`].
pub const COMMAND: &str = "locate";

#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    /// The address of the pod that asks, unless that uses the node's network.
    pub pod_address: Option<IpAddr>,
    /// The pod's id as its cgroup has it. `None` if the node itself asks.
    pub pod_uid: Option<String>,
    /// Names or addresses.
    pub hosts: Vec<String>,
    pub port: u16,
    /// Whether the hosts are the source's own DNS servers, and the port is UDP.
    #[serde(default)]
    pub is_for_dns: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    /// Those of the hosts.
    pub addresses: Vec<IpAddr>,
    /// Why there are none, in sentences.
    pub failure: Option<String>,
    /// Whether a DNS server could not be reached, or did not answer.
    pub is_unanswered: bool,
    /// The sources that the node may give a SYN.
    pub node_addresses: Vec<IpAddr>,
    /// Where the node's rules send those addresses, as far as they could be read.
    pub targets: Vec<SocketAddr>,
}
