//! The rules of the trace table.
//!
//! They use plain payload, compare, limit and meta expressions. Sets and user data can crash an
//! older `nft` that lists them, and a `ct` match would turn conntrack on.

use std::ops::RangeInclusive;

use crate::{netlink::Writer, probes::TunnelPorts};

/// Traced packets a second, for each of the chains that end in a trace, after a burst.
const RATE: u32 = 200;
const BURST: u32 = 50;

/// More selected ports than this are traced as the one range that covers them.
const MAX_RANGES: usize = 16;

const CLASSIFY: &str = "handshakes";
const SYNS: &str = "syns";
const REPLIES: &str = "replies";
const TUNNELLED: &str = "tunnelled";
const ETHERNET: &str = "in-ethernet";
const IP_IN_IP: &str = "in-ip";
pub const CHAINS: [&str; 6] = [CLASSIFY, SYNS, REPLIES, TUNNELLED, ETHERNET, IP_IN_IP];

const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const TCP: u8 = 6;
const UDP: u8 = 17;

pub type Rule = (&'static str, Vec<Expression>);

#[derive(Clone)]
pub enum Expression {
    LoadProtocol,
    /// Bytes at an offset from the transport header.
    Load {
        offset: u32,
        length: u32,
    },
    And(u8),
    Compare(Comparison, Vec<u8>),
    Limit,
    SetTrace,
    Goto(&'static str),
    Accept,
}

#[derive(Clone, Copy)]
pub enum Comparison {
    Equal = 0,
    NotEqual = 1,
    AtMost = 3,
    AtLeast = 5,
}

use Comparison::*;
use Expression::*;

/// The rules of each chain on a hook. Nearly every packet ends at the first, and so saves the jump.
pub fn entry() -> [Vec<Expression>; 2] {
    [[protocol(TCP), bits(13, SYN | RST, Equal, 0), vec![Accept]].concat(), vec![Goto(CLASSIFY)]]
}

fn protocol(number: u8) -> Vec<Expression> {
    vec![LoadProtocol, Compare(Equal, vec![number])]
}

fn bits(offset: u32, mask: u8, comparison: Comparison, value: u8) -> Vec<Expression> {
    vec![Load { offset, length: 1 }, And(mask), Compare(comparison, vec![value])]
}

pub fn rules(ports: &[RangeInclusive<u16>], tunnels: &TunnelPorts, is_limited: bool) -> Vec<Rule> {
    let byte = |offset: u32, value: u8| vec![Load { offset, length: 1 }, Compare(Equal, vec![value])];
    let port = |range: RangeInclusive<u16>| {
        let bound = |comparison, port: &u16| Compare(comparison, port.to_be_bytes().into());
        vec![Load { offset: 2, length: 2 }, bound(AtLeast, range.start()), bound(AtMost, range.end())]
    };
    let mut rules = Vec::new();
    let mut add =
        |chain, matches: &[Vec<Expression>], action| rules.push((chain, [matches.concat(), vec![action]].concat()));

    // A reply carries the pod's port, so it cannot be selected by port.
    add(CLASSIFY, &[protocol(TCP), bits(13, ACK, NotEqual, 0)], Goto(REPLIES));
    for range in merged(ports) {
        add(CLASSIFY, &[protocol(TCP), bits(13, SYN, NotEqual, 0), port(range)], Goto(SYNS));
    }
    // The trace bit is cleared at each tunnel, so the outer packet needs a match of its own.
    for &number in tunnels.vxlan.iter().chain(&tunnels.geneve) {
        add(CLASSIFY, &[protocol(UDP), port(number..=number)], Goto(ETHERNET));
    }
    for number in [4, 41] {
        add(CLASSIFY, &[protocol(number)], Goto(IP_IN_IP));
    }
    // The inner IP header follows UDP, the tunnel's header and Ethernet; OVN adds an 8-byte option.
    for (chain, start) in [(ETHERNET, 30), (ETHERNET, 38), (IP_IN_IP, 0)] {
        let handshake = |tcp: u32| bits(start + tcp + 13, SYN | RST, NotEqual, 0);
        add(chain, &[byte(start, 0x45), byte(start + 9, TCP), handshake(20)], Goto(TUNNELLED));
        add(chain, &[bits(start, 0xf0, Equal, 0x60), byte(start + 6, TCP), handshake(40)], Goto(TUNNELLED));
    }
    for chain in [SYNS, REPLIES, TUNNELLED] {
        add(chain, &[Vec::from_iter(is_limited.then_some(Limit))], SetTrace);
    }
    rules
}

fn merged(ports: &[RangeInclusive<u16>]) -> Vec<RangeInclusive<u16>> {
    let mut ranges = ports.to_vec();
    ranges.sort_by_key(|range| (*range.start(), *range.end()));
    ranges.dedup();
    match (ranges.first(), ranges.iter().map(|range| *range.end()).max()) {
        (Some(first), Some(end)) if ranges.len() > MAX_RANGES => vec![*first.start()..=end],
        _ => ranges,
    }
}

impl Expression {
    /// Writes the items of `NFTA_RULE_EXPRESSIONS`. The numbers are those of `nf_tables.h`.
    pub fn write(&self, list: &mut Writer) {
        const REGISTER: u32 = 1;
        const VERDICT_REGISTER: u32 = 0;
        const META_L4PROTO: u32 = 16;
        const META_NFTRACE: u32 = 12;
        const TRANSPORT_HEADER: u32 = 2;
        let mut add = |name: &str, fill: &dyn Fn(&mut Writer)| {
            list.nested(1, |item| {
                item.text(1, name).nested(2, |data| {
                    fill(data);
                    data
                })
            });
        };
        match self {
            LoadProtocol => add("meta", &|data| _ = data.be32(1, REGISTER).be32(2, META_L4PROTO)),
            Load { offset, length } => add("payload", &|data| {
                data.be32(1, REGISTER).be32(2, TRANSPORT_HEADER).be32(3, *offset).be32(4, *length);
            }),
            And(mask) => add("bitwise", &|data| {
                data.be32(1, REGISTER).be32(2, REGISTER).be32(3, 1);
                data.nested(4, |value| value.bytes(1, &[*mask])).nested(5, |value| value.bytes(1, &[0]));
            }),
            Compare(comparison, bytes) => add("cmp", &|data| {
                data.be32(1, REGISTER).be32(2, *comparison as u32).nested(3, |value| value.bytes(1, bytes));
            }),
            Limit => add("limit", &|data| {
                data.bytes(1, &u64::from(RATE).to_be_bytes()).bytes(2, &1u64.to_be_bytes()).be32(3, BURST);
            }),
            SetTrace => {
                add("immediate", &|data| _ = data.be32(1, REGISTER).nested(2, |value| value.bytes(1, &[1])));
                add("meta", &|data| _ = data.be32(2, META_NFTRACE).be32(3, REGISTER));
            }
            Goto(chain) => add("immediate", &|data| {
                data.be32(1, VERDICT_REGISTER);
                data.nested(2, |value| {
                    value.nested(2, |verdict| verdict.be32(1, libc::NFT_GOTO as u32).text(2, chain))
                });
            }),
            Accept => add("immediate", &|data| {
                data.be32(1, VERDICT_REGISTER);
                data.nested(2, |value| value.nested(2, |verdict| verdict.be32(1, libc::NF_ACCEPT as u32)));
            }),
        }
    }
}
