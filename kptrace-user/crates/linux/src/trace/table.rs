//! Creates the trace table. It is owned by a netlink socket, so the kernel deletes it when this
//! process ends, even by `kill -9`, and `nft flush ruleset` leaves it alone.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    ffi::CString,
    hash::{BuildHasher, RandomState},
    io,
    ops::RangeInclusive,
    os::fd::OwnedFd,
};

use model::facts::rules::TableFamily;
use netlink_bindings::{
    nftables::{Chained, Nfgenmsg, Request},
    traits::{NetlinkChained, Pusher},
};
use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags},
};

use super::{
    TABLE_PREFIX,
    program::{self, Expression},
};
use crate::{
    netlink::{self, Socket},
    node::modules::NFT_LIMIT,
    probes::TunnelPorts,
    rulebook::nft::header,
};

/// Ahead of any chain that a firewall would use, and just after the netfilter programs.
const PRIORITY: i32 = i32::MIN + 1024;
/// `NFT_TABLE_F_OWNER`.
pub const OWNER: u32 = 2;
const INET_INGRESS: u32 = 5;
/// With more devices than this, ingress chains go untraced.
const MAX_INGRESS_DEVICES: usize = 32;

pub struct Table {
    /// The library's socket does not give its descriptor, which must be able to outlive this process.
    owner: OwnedFd,
    name: CString,
    /// What its rules select now.
    ports: Vec<RangeInclusive<u16>>,
    tunnels: TunnelPorts,
    /// Whether the kernel limits the rate of traces. Having it do so must not load a module.
    pub is_limited: bool,
}

impl Table {
    /// Registers the hooks, once. No packet is traced until ports are selected.
    pub fn create(tunnels: TunnelPorts) -> io::Result<Self> {
        // A process id alone could repeat, in another PID namespace.
        let name = format!("{TABLE_PREFIX}{}-{:04x}", std::process::id(), RandomState::new().hash_one(()) as u16);
        let (owner, name) = (netlink::open_netfilter()?, CString::new(name)?);
        let mut table = Self { owner, name, ports: Vec::new(), tunnels, is_limited: NFT_LIMIT.is_in_kernel() };
        let devices = devices_filtered_on_ingress(&mut Socket::new())?;
        table.commit(|batch, name| {
            batch.request().set_create().set_excl().op_newtable_do(&inet()).encode().push_name(name).push_flags(OWNER);
            for chain in program::CHAINS {
                add_chain(batch, name, chain, None);
            }
            add_chain(batch, name, "prerouting", Some((libc::NF_INET_PRE_ROUTING as u32, None)));
            add_chain(batch, name, "output", Some((libc::NF_INET_LOCAL_OUT as u32, None)));
        })?;
        for (number, device) in devices.iter().take(MAX_INGRESS_DEVICES).enumerate() {
            let chain = format!("ingress-{number}");
            if let Err(error) =
                table.commit(|batch, name| add_chain(batch, name, &chain, Some((INET_INGRESS, Some(device)))))
            {
                log::info!("ingress chains on {device} will not be traced: {error}");
            }
        }
        Ok(table)
    }

    pub fn name(&self) -> Cow<'_, str> {
        self.name.to_string_lossy()
    }

    pub fn into_owner(self) -> OwnedFd {
        self.owner
    }

    /// Replaces the rules at once. With no ports nothing is traced, but the hooks stay.
    pub fn select(&mut self, ports: &[RangeInclusive<u16>]) -> io::Result<()> {
        let ports = program::merged(ports);
        // Each transaction makes those that others have begun, such as kube-proxy's, start again.
        if ports == self.ports {
            return Ok(());
        }
        let rules = if ports.is_empty() { Vec::new() } else { program::rules(&ports, &self.tunnels, self.is_limited) };
        self.commit(|batch, name| {
            for chain in program::CHAINS {
                let mut flush = batch.request().op_delrule_do(&inet());
                flush.encode().push_table(name).push_chain_bytes(chain.as_bytes());
            }
            for (chain, expressions) in &rules {
                add_rule(batch, name, chain, expressions);
            }
        })?;
        self.ports = ports;
        Ok(())
    }

    fn commit(&mut self, fill: impl FnOnce(&mut Chained<'static>, &CString)) -> io::Result<()> {
        let mut subsystem = Nfgenmsg::new();
        subsystem.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
        let mut batch = Chained::new(0);
        batch.request().op_batch_begin_do(&subsystem);
        fill(&mut batch, &self.name);
        batch.request().op_batch_end_do(&subsystem);
        net::send(&self.owner, batch.finalize().payload(), SendFlags::empty())?;
        // The kernel has answered by now: each message with 0, or with its error after the netlink header.
        let (mut answer, mut result) = ([0; size_of::<libc::nlmsghdr>() + 4], Ok(()));
        loop {
            match net::recv(&self.owner, &mut answer[..], RecvFlags::empty()) {
                Err(Errno::AGAIN) => return result,
                received => received?,
            };
            let [.., a, b, c, d] = answer;
            let error = i32::from_ne_bytes([a, b, c, d]);
            if error != 0 {
                result = result.and(Err(io::Error::from_raw_os_error(-error)));
            }
        }
    }
}

fn inet() -> Nfgenmsg {
    header(TableFamily::Inet)
}

fn add_chain(batch: &mut Chained<'static>, table: &CString, name: &str, hook: Option<(u32, Option<&str>)>) {
    {
        let mut request = batch.request().set_create().op_newchain_do(&inet());
        let chain = request.encode().push_table(table).push_name_bytes(name.as_bytes());
        if let Some((number, device)) = hook {
            let hook = chain.push_type(c"filter").nested_hook().push_num(number).push_priority(PRIORITY);
            if let Some(device) = device {
                hook.push_dev_bytes(device.as_bytes());
            }
        }
    }
    if hook.is_some() {
        program::entry().iter().for_each(|rule| add_rule(batch, table, name, rule));
    }
}

fn add_rule(batch: &mut Chained<'static>, table: &CString, chain: &str, expressions: &[Expression]) {
    let mut request = batch.request().set_create().set_append().op_newrule_do(&inet());
    let mut list = request.encode().push_table(table).push_chain_bytes(chain.as_bytes()).nested_expressions();
    expressions.iter().for_each(|expression| expression.write(list.as_vec_mut()));
}

/// The devices on which someone's chain can drop a packet before PREROUTING.
fn devices_filtered_on_ingress(socket: &mut Socket) -> io::Result<BTreeSet<String>> {
    let mut devices = BTreeSet::new();
    for (family, ingress) in [(TableFamily::Netdev, 0), (TableFamily::Inet, INET_INGRESS)] {
        netlink::dump(socket, &Request::new().op_getchain_dump(&header(family)), |(_, chain)| {
            let hook = chain.get_hook().ok()?;
            if hook.get_num().ok()? == ingress && !netlink::name(chain.get_table().ok()?).starts_with(TABLE_PREFIX) {
                let several = hook.get_devs().into_iter().flat_map(|list| list.get_name());
                devices.extend(hook.get_dev().into_iter().chain(several).map(|name| netlink::name(name).into()));
            }
            None::<()>
        })?;
    }
    Ok(devices)
}
