//! Programs that do nothing, in the places where kptrace has its own. No tracer that looks there can cost less.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use kptrace_lab::{
    bpf::{self, Instruction},
    host::Host,
};

const BPF_RAW_TRACEPOINT_OPEN: i32 = 17;
const BPF_LINK_CREATE: i32 = 28;
const BPF_PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const BPF_PROG_TYPE_NETFILTER: u32 = 32;
const BPF_NETFILTER: i32 = 45;
const NFPROTO_IPV4: i32 = 2;
/// Returns `NF_ACCEPT`.
const PROGRAM: [Instruction; 2] = [Instruction(0xb7, 0, 0, 1), Instruction(0x95, 0, 0, 0)];

/// They last as long as the descriptors.
pub fn attach(node: &Host, has_hooks: bool) -> Result<Vec<OwnedFd>> {
    let mut links = Vec::new();
    for name in [c"netif_receive_skb", c"net_dev_queue", c"kfree_skb", c"inet_sock_set_state"] {
        let program = bpf::load("floor", BPF_PROG_TYPE_RAW_TRACEPOINT, 0, &PROGRAM)?;
        links.push(bpf::open(BPF_RAW_TRACEPOINT_OPEN, &[name.as_ptr() as u64, program.as_raw_fd() as u64])?);
    }
    for priority in [i32::MIN + 1, i32::MAX - 1].into_iter().filter(|_| has_hooks) {
        let program = bpf::load("floor", BPF_PROG_TYPE_NETFILTER, BPF_NETFILTER as u32, &PROGRAM)?;
        for hook in 0..5 {
            let link = [program.as_raw_fd(), 0, BPF_NETFILTER, 0, NFPROTO_IPV4, hook, priority, 0];
            links.push(node.in_network(|| Ok(bpf::open(BPF_LINK_CREATE, &link)?))?);
        }
    }
    Ok(links)
}
