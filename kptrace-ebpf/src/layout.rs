//! Where the running kernel keeps the fields that the probes read.

use bytemuck::{Pod, Zeroable};

/// Marks a field that this kernel lacks, or that its BTF does not describe.
pub const ABSENT: u32 = u32::MAX;

/// Where a netfilter program's context has the hook's state and the packet. Most verifiers allow
/// a context to be read only at offsets that are part of the instruction.
pub const CONTEXT_STATE: u32 = 0;
pub const CONTEXT_SKB: u32 = 8;

/// No helper has this number. The loader turns a call to it into one of `bpf_rdonly_cast` (Linux 6.2),
/// which Rust cannot name.
pub const CAST_HELPER: i32 = 0x6b70_7400;

/// Byte offsets, read from the kernel's BTF and frozen into the programs before they are verified.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    pub skb_head: u32,
    pub skb_data: u32,
    pub skb_tail: u32,
    pub skb_mac_header: u32,
    pub skb_network_header: u32,
    pub skb_protocol: u32,
    pub skb_device: u32,
    pub skb_socket: u32,
    pub skb_mark: u32,
    pub skb_input_index: u32,
    pub skb_conntrack: u32,
    pub skb_extensions: u32,
    pub device_name: u32,
    pub device_index: u32,
    pub device_mtu: u32,
    pub device_namespace: u32,
    pub namespace_inode: u32,
    pub sock_namespace: u32,
    pub sock_state: u32,
    pub sock_listener: u32,
    pub sock_socket: u32,
    pub socket_file: u32,
    pub file_inode: u32,
    pub inode_number: u32,
    pub conntrack_status: u32,
    pub conntrack_source: u32,
    pub conntrack_source_port: u32,
    pub conntrack_destination: u32,
    pub conntrack_destination_port: u32,
    /// From a field of the original direction's tuple to the same one of the reply's.
    pub conntrack_reply: u32,
    pub state_hook: u32,
    pub state_input: u32,
    pub state_output: u32,
    pub connect: ConnectLayout,
    /// Not an offset: the bit in `skb_extensions` of a packet that IPsec has decrypted, or 0.
    pub ipsec_extension: u32,
    /// Not an offset: 1 if `kfree_skb` has a third argument, the drop's reason (Linux 5.17).
    pub has_drop_reason: u32,
    /// Not an offset: the BTF id of a structure that starts with 14 or more 32-bit integers, for
    /// [`CAST_HELPER`] to cast to. [`ABSENT`] if the kernel has no such cast.
    pub words_type: u32,
}

/// The fields that only the probes for a failed `connect()` read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ConnectLayout {
    pub task_nsproxy: u32,
    pub nsproxy_net: u32,
    pub sock_family: u32,
    pub sock_protocol: u32,
    pub sock_source_port: u32,
    pub sock_destination_port: u32,
    pub flow_output: u32,
    pub flow_mark: u32,
    pub flow_protocol: u32,
    pub fib6_table_id: u32,
    pub fib6_result_type: u32,
    pub ipv4: FamilyLayout,
    pub ipv6: FamilyLayout,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FamilyLayout {
    pub sock_source: u32,
    pub sock_destination: u32,
    pub flow_source: u32,
    pub flow_destination: u32,
    pub flow_source_port: u32,
    pub flow_destination_port: u32,
    pub net_has_custom_rules: u32,
}
