//! The probes that see a `connect()` fail before it makes a packet. A kernel that lacks one is traced without it.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use kptrace_ebpf::{
    layout::{ABSENT, ConnectLayout, FamilyLayout},
    selection::MAX_NAMESPACES,
};
use model::net::Family;

use super::{btf::Btf, maps::Maps, syscall};
use crate::node::reachability::Unreachable;

pub const TRACEPOINTS: [(&str, &str); 3] =
    [("kpt_state", "inet_sock_set_state"), ("kpt_route", "fib_table_lookup"), ("kpt_route6", "fib6_table_lookup")];

pub struct ConnectProbes {
    _state: Probe,
    /// These tracepoints fire for every packet that is routed, so they are attached only while a route is missing.
    lookups: [(Family, Probe); 2],
    without_route: HashMap<MapData, u32, u8>,
    namespaces: HashSet<u32>,
}

struct Probe {
    program: Option<OwnedFd>,
    link: Option<OwnedFd>,
}

impl ConnectProbes {
    /// `programs` are in the order of [`TRACEPOINTS`].
    pub(super) fn attach(maps: &mut Maps, programs: Vec<io::Result<OwnedFd>>) -> Result<Self> {
        let mut programs = programs.into_iter().map(|program| program.inspect_err(tell).ok());
        let [mut state, ipv4, ipv6] = TRACEPOINTS.map(|_| Probe { program: programs.next().flatten(), link: None });
        state.switch(true);
        Ok(Self {
            _state: state,
            lookups: [(Family::Ipv4, ipv4), (Family::Ipv6, ipv6)],
            without_route: maps.take("WITHOUT_ROUTE")?.try_into()?,
            namespaces: HashSet::new(),
        })
    }

    pub fn expect_failures(&mut self, unreachable: &Unreachable) -> Result<()> {
        let wanted: HashSet<_> = unreachable.iter().map(|(it, _)| it.0).take(MAX_NAMESPACES as usize).collect();
        self.namespaces.difference(&wanted).try_for_each(|gone| self.without_route.remove(gone))?;
        wanted.difference(&self.namespaces).try_for_each(|new| self.without_route.insert(new, 1, 0))?;
        self.namespaces = wanted;
        for (family, probe) in &mut self.lookups {
            probe.switch(unreachable.iter().any(|(_, lacking)| lacking == family));
        }
        Ok(())
    }
}

impl Probe {
    fn switch(&mut self, is_on: bool) {
        let attach = || syscall::link_tracepoint_program(self.program.as_ref()?.as_fd()).inspect_err(tell).ok();
        self.link = if is_on { self.link.take().or_else(attach) } else { None };
    }
}

fn tell(error: &io::Error) {
    log::info!("going on without a probe for connect(): {error}");
}

/// `None` if the kernel lacks a field. One without IPv6 never runs the code that reads IPv6's.
pub(super) fn layout(btf: &Btf) -> Option<ConnectLayout> {
    let optional = |path: &str| btf.offset(path).unwrap_or(ABSENT);
    let family = |flow: &str, source: &str, destination: &str, rules: &str| FamilyLayout {
        sock_source: optional(source),
        sock_destination: optional(destination),
        flow_source: optional(&format!("{flow}.saddr")),
        flow_destination: optional(&format!("{flow}.daddr")),
        flow_source_port: optional(&format!("{flow}.uli.ports.sport")),
        flow_destination_port: optional(&format!("{flow}.uli.ports.dport")),
        net_has_custom_rules: optional(rules),
    };
    Some(ConnectLayout {
        task_nsproxy: btf.offset("task_struct.nsproxy")?,
        nsproxy_net: btf.offset("nsproxy.net_ns")?,
        sock_family: btf.offset("sock_common.skc_family")?,
        sock_protocol: btf.offset("sock.sk_protocol")?,
        sock_source_port: btf.offset("inet_sock.inet_sport")?,
        sock_destination_port: btf.offset("sock_common.skc_dport")?,
        flow_output: btf.offset("flowi_common.flowic_oif")?,
        flow_mark: btf.offset("flowi_common.flowic_mark")?,
        flow_protocol: btf.offset("flowi_common.flowic_proto")?,
        fib6_table_id: optional("fib6_table.tb6_id"),
        fib6_result_type: optional("fib6_result.fib6_type"),
        ipv4: family("flowi4", "sock_common.skc_rcv_saddr", "sock_common.skc_daddr", "net.ipv4.fib_has_custom_rules"),
        ipv6: family(
            "flowi6",
            "sock_common.skc_v6_rcv_saddr",
            "sock_common.skc_v6_daddr",
            "net.ipv6.fib6_has_custom_rules",
        ),
    })
}
