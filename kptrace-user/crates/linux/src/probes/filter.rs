//! Writes the selection into the kernel's maps.

use std::{collections::HashSet, net::IpAddr, ops::RangeInclusive};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use kptrace_ebpf::{
    event::selected,
    selection::{Network, PORT_WORDS, Target, list},
};
use model::net::Address;

use super::maps::Maps;

/// Limits on a SYN's addresses, whatever its port. An empty list limits nothing.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    pub from: Vec<IpNet>,
    pub not_from: Vec<IpNet>,
    pub to: Vec<IpNet>,
    /// Whether [`Destinations::ends`] limits it too.
    pub has_ends: bool,
}

impl Networks {
    fn entries(&self) -> impl Iterator<Item = (u16, &IpNet)> {
        [(list::FROM, &self.from), (list::NOT_FROM, &self.not_from), (list::TO, &self.to)]
            .into_iter()
            .flat_map(|(list, networks)| networks.iter().map(move |network| (list, network)))
    }

    pub(super) fn lists_in_use(&self) -> u32 {
        self.entries()
            .fold(if self.has_ends { list::EITHER_END.into() } else { 0 }, |lists, (list, _)| lists | u32::from(list))
    }
}

/// The destinations to follow. These change as Services do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destinations {
    /// On any address.
    pub ports: Vec<RangeInclusive<u16>>,
    pub addresses: HashSet<Address>,
    /// Those of `addresses` that serve DNS over UDP.
    pub dns: HashSet<Address>,
    /// Those whose attempts are wanted only if they fail.
    pub if_failing: HashSet<Address>,
    /// A SYN must come from one of these, or go to one.
    pub ends: HashSet<IpAddr>,
}

/// aya wants its own marker trait on keys, which arrays of bytes have.
type Bytes<const N: usize> = [u8; N];

pub struct Filter {
    ports: Array<MapData, u64>,
    targets: HashMap<MapData, Bytes<{ size_of::<Target>() }>, u8>,
    networks: LpmTrie<MapData, Bytes<{ size_of::<Network>() }>, u8>,
    ends: HashSet<IpAddr>,
    words: Vec<u64>,
    addresses: HashSet<(Address, u8)>,
}

impl Filter {
    pub(super) fn new(maps: &mut Maps, networks: &Networks) -> Result<Self> {
        let mut trie: LpmTrie<_, _, u8> = maps.take("NETWORKS")?.try_into()?;
        networks.entries().try_for_each(|(list, network)| trie.insert(&network_key(list, network), 1, 0))?;
        Ok(Self {
            networks: trie,
            ends: HashSet::new(),
            ports: maps.take("PORTS")?.try_into()?,
            targets: maps.take("TARGETS")?.try_into()?,
            words: vec![0; 2 * PORT_WORDS as usize],
            addresses: HashSet::new(),
        })
    }

    /// Changes only what differs, so that what stays selected is never missed.
    pub fn select(&mut self, destinations: &Destinations) -> Result<()> {
        let end = |ip: &IpAddr| network_key(list::EITHER_END, &(*ip).into());
        for gone in self.ends.difference(&destinations.ends) {
            self.networks.remove(&end(gone))?;
        }
        for new in destinations.ends.difference(&self.ends) {
            self.networks.insert(&end(new), 1, 0).context("too many pods are selected")?;
        }
        self.ends.clone_from(&destinations.ends);

        let everywhere = || destinations.ports.iter().cloned().flatten();
        let dns = |address| if destinations.dns.contains(address) { selected::DNS } else { 0 };
        let if_failing =
            destinations.if_failing.difference(&destinations.addresses).map(|it| (*it, selected::IF_FAILING));
        let addresses: HashSet<_> =
            destinations.addresses.iter().map(|it| (*it, selected::YES | dns(it))).chain(if_failing).collect();
        let somewhere = everywhere().chain(addresses.iter().map(|(address, _)| address.port));
        let words = [bitmap(everywhere()), bitmap(somewhere)].concat();
        for (index, (new, old)) in (0..).zip(words.iter().zip(&self.words)) {
            if new != old {
                self.ports.set(index, new, 0)?;
            }
        }
        self.words = words;

        let key = |address: &Address| {
            let (version, ip) = encode(address.ip);
            bytemuck::cast(Target { address: ip, port: address.port, version })
        };
        for (gone, _) in self.addresses.difference(&addresses) {
            self.targets.remove(&key(gone))?;
        }
        for (new, selection) in addresses.difference(&self.addresses) {
            self.targets.insert(key(new), selection, 0).context("too many addresses are selected")?;
        }
        self.addresses = addresses;
        Ok(())
    }
}

fn network_key(list: u16, network: &IpNet) -> Key<Bytes<{ size_of::<Network>() }>> {
    let (version, address) = encode(network.network());
    Key::new(Network::TAG_BITS + u32::from(network.prefix_len()), bytemuck::cast(Network { list, version, address }))
}

fn bitmap(ports: impl Iterator<Item = u16>) -> Vec<u64> {
    let mut words = vec![0; PORT_WORDS as usize];
    ports.for_each(|port| words[usize::from(port / 64)] |= 1 << (port % 64));
    words
}

fn encode(ip: IpAddr) -> (u16, kptrace_ebpf::Address) {
    match ip {
        IpAddr::V4(ip) => (4, (u128::from(ip.to_bits()) << 96).to_be_bytes()),
        IpAddr::V6(ip) => (6, ip.octets()),
    }
}
