//! Reads facts about the node from netlink and `/proc`. Nothing here changes anything.

pub mod classifiers;
pub mod container;
pub mod ipvs;
pub mod kube_proxy;
pub mod links;
pub mod modules;
pub mod namespaces;
pub mod nfqueue;
pub mod path_mtu;
pub mod pod;
pub mod processes;
pub mod reachability;
pub mod resolver;
pub mod routes;
pub mod socket_tables;
pub mod sockets;
pub mod symbols;
pub mod xfrm;

use std::{fs, io};

/// A number under `/proc/sys`.
pub fn sysctl(path: &str) -> io::Result<i64> {
    fs::read_to_string(format!("/proc/sys/{path}"))?.trim().parse().map_err(io::Error::other)
}
