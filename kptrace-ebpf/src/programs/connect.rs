//! Reports a selected `connect()` that fails before it makes a packet.

use aya_ebpf::{
    helpers::{
        bpf_get_current_pid_tgid,
        generated::{bpf_get_current_comm, bpf_get_current_task},
    },
    macros::map,
    maps::HashMap,
};
use bytemuck::Zeroable;
use kptrace_ebpf::{
    Address,
    event::{FailedConnect, Flow, lack, selected},
    layout::{ABSENT, FamilyLayout},
    selection::MAX_NAMESPACES,
};

use crate::{
    follow,
    kernel::{self, LAYOUT, frozen, offset, read},
    parse::TCP,
    record,
};

/// The network namespaces whose routes do not reach a selected address.
#[map]
static WITHOUT_ROUTE: HashMap<u32, u8> = HashMap::with_max_entries(MAX_NAMESPACES, 0);

/// A socket that was to send a SYN has closed. It has no source port only if none was free.
#[inline(always)]
pub fn closed(sock: u64) {
    const AF_INET6: u16 = 10;
    let port = u16::from_be(read(sock, offset!(connect.sock_destination_port)));
    if !follow::may_select(port)
        || read::<u16>(sock, offset!(connect.sock_source_port)) != 0
        || read::<u16>(sock, offset!(connect.sock_protocol)) != u16::from(TCP)
    {
        return;
    }
    let is_mapped = || read::<[u32; 3]>(sock, offset!(connect.ipv6.sock_destination)) == [0, 0, 0xffff_u32.to_be()];
    let mut failed = FailedConnect { lack: lack::SOURCE_PORT, ..Zeroable::zeroed() };
    let mut fill = |version, fields: &'static FamilyLayout| {
        failed.flow = Flow {
            source: address(version, sock, frozen(&fields.sock_source)),
            destination: address(version, sock, frozen(&fields.sock_destination)),
            source_port: 0,
            destination_port: port,
            version,
        }
    };
    match read::<u16>(sock, offset!(connect.sock_family)) == AF_INET6 && !is_mapped() {
        true => fill(6, &LAYOUT.connect.ipv6),
        false => fill(4, &LAYOUT.connect.ipv4),
    }
    failed.namespace = read(read(sock, offset!(sock_namespace)), offset!(namespace_inode));
    report(&mut failed);
}

/// IPv4's tracepoint does not say whose routes it is about, and `connect()` runs in its caller's task.
#[inline(always)]
pub fn net_of_current_task() -> u64 {
    // SAFETY: The helper has no preconditions.
    let task = unsafe { bpf_get_current_task() };
    read(read(task, offset!(connect.task_nsproxy)), offset!(connect.nsproxy_net))
}

/// A routing table had nothing for `flow`. A later table may have, so user space checks the routes.
#[inline(always)]
pub fn not_in_table(version: u32, table: u32, flow: u64, net: impl FnOnce() -> u64) {
    const LOCAL_TABLE: u32 = 255;
    const MAIN_TABLE: u32 = 254;
    let fields = if version == 4 { &LAYOUT.connect.ipv4 } else { &LAYOUT.connect.ipv6 };
    let port = || u16::from_be(read(flow, frozen(&fields.flow_destination_port)));
    if read::<u8>(flow, offset!(connect.flow_protocol)) != TCP || !follow::may_select(port()) {
        return;
    }
    // Only `connect()` asks before it has a source. A socket that is bound to a device needs no route.
    let source: [u64; 2] = bytemuck::cast(address(version, flow, frozen(&fields.flow_source)));
    if source[0] | source[1] != 0 || read::<u32>(flow, offset!(connect.flow_output)) != 0 {
        return;
    }
    let (net, rules) = (net(), frozen(&fields.net_has_custom_rules));
    let namespace: u32 = read(net, offset!(namespace_inode));
    // Each lookup comes to this table once. With routing rules, it may never come to the main one.
    let counted = if rules != ABSENT && read::<u8>(net, rules) != 0 { LOCAL_TABLE } else { MAIN_TABLE };
    if table != counted || WITHOUT_ROUTE.get_ptr(namespace).is_none() {
        return;
    }
    report(&mut FailedConnect {
        flow: Flow {
            source: [0; 16],
            destination: address(version, flow, frozen(&fields.flow_destination)),
            source_port: u16::from_be(read(flow, frozen(&fields.flow_source_port))),
            destination_port: port(),
            version,
        },
        namespace,
        mark: read(flow, offset!(connect.flow_mark)),
        lack: lack::ROUTE,
        ..Zeroable::zeroed()
    });
}

#[inline(always)]
fn address(version: u32, base: u64, offset: u32) -> Address {
    let mut address = [0; 16];
    match version {
        4 => kernel::copy(&mut address[..4], base + u64::from(offset)),
        _ => kernel::copy(&mut address, base + u64::from(offset)),
    }
    address
}

#[inline(always)]
fn report(failed: &mut FailedConnect) {
    if !follow::has_tcp() || follow::selection_of(&failed.flow) & !selected::DNS != selected::YES {
        return;
    }
    failed.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    failed.time = kernel::now();
    // SAFETY: The helper writes exactly the name's bytes.
    unsafe {
        bpf_get_current_comm(failed.process.as_mut_ptr().cast(), size_of_val(&failed.process) as u32);
    }
    record::failed_connect(failed);
}
