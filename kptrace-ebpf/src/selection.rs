//! The maps through which user space tells the probes which SYNs and datagrams to follow.

use bytemuck::{Pod, Zeroable};

use crate::Address;

/// How many SYNs the kernel side remembers, so that it can recognise their replies.
pub const FOLLOWED_SYNS: u32 = 32_768;

/// A port bitmap has one `u64` for each 64 ports.
pub const PORT_WORDS: u32 = 1024;

pub const MAX_TARGETS: u32 = 65_536;
pub const MAX_NETWORKS: u32 = 1024;
/// Of [`list::EITHER_END`].
pub const MAX_ENDS: u32 = 65_536;
pub const MAX_NAMESPACES: u32 = 1024;

/// Fixed when the programs are loaded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scope {
    /// The inode of the node's network namespace.
    pub namespace: u32,
    /// The [`list`]s that are in use. The others do not restrict anything.
    pub lists: u32,
    /// 1 for each protocol that is followed.
    pub has_tcp: u16,
    pub has_udp: u16,
    /// 1 if TCP is followed after its handshake too.
    pub has_connections: u32,
    /// UDP ports that carry VXLAN; unused places are 0.
    pub vxlan_ports: [u16; 4],
    /// UDP ports that carry Geneve; unused places are 0.
    pub geneve_ports: [u16; 2],
}

/// One selected address and port, such as a ClusterIP's or an endpoint's.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Target {
    pub address: Address,
    pub port: u16,
    pub version: u16,
}

/// A key of the prefix trie that holds all the lists.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Network {
    pub list: u16,
    pub version: u16,
    pub address: Address,
}

impl Network {
    /// The bits before the address, which every prefix includes.
    pub const TAG_BITS: u32 = 32;
}

pub mod list {
    pub const FROM: u16 = 1;
    pub const NOT_FROM: u16 = 2;
    pub const TO: u16 = 4;
    /// A SYN must come from one of these, or go to one.
    pub const EITHER_END: u16 = 8;
}
