//! The rules of the trace table.
//!
//! They use plain payload, compare, limit and meta expressions. Sets and user data can crash an
//! older `nft` that lists them, and a `ct` match would turn conntrack on.

use std::ops::RangeInclusive;

use Comparison::*;
use Expression::*;
use Header::*;
use netlink_bindings::{
    nftables::{PushExprAttrs, PushExprListAttrs},
    traits::Pusher,
};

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
const IPV4_IN_IP: u8 = 4;
const IPV6_IN_IP: u8 = 41;

/// Where TCP has its flags.
const FLAGS: u32 = 13;
/// Where the inner IP header follows UDP, a tunnel's header and Ethernet.
const AFTER_ETHERNET: u32 = 30;

pub type Rule = (&'static str, Vec<Expression>);

#[derive(Clone)]
pub enum Expression {
    LoadProtocol,
    Load { header: Header, offset: u32, length: u32 },
    And([u8; 4]),
    Compare(Comparison, Vec<u8>),
    Limit,
    SetTrace,
    Goto(&'static str),
    Accept,
}

#[derive(Clone, Copy)]
pub enum Header {
    Network = 1,
    Transport = 2,
}

#[derive(Clone, Copy)]
pub enum Comparison {
    Equal = 0,
    NotEqual = 1,
    AtMost = 3,
    AtLeast = 5,
}

/// The rules of each chain on a hook. Nearly every packet ends at one that accepts it.
///
/// nftables runs an aligned load of 1, 2 or 4 bytes, a mask of 4 and a test for equality in line, and calls a
/// function for anything else, `meta l4proto` included. The calls would be most of these rules' cost.
pub fn entry() -> Vec<Vec<Expression>> {
    let over_ipv4 = |protocol| [byte(Network, 0, 0x45), byte(Network, 9, protocol)].concat();
    let over_ipv6 = |protocol| [bits(Network, 0, 0xf0, Equal, 0x60), byte(Network, 6, protocol)].concat();
    let established = || bits(Transport, FLAGS, SYN | RST, Equal, 0);
    let [ipv4_inside, ipv6_inside] = tunnelled_tcp(AFTER_ETHERNET, Equal);
    let [ipv4_in_ip, _] = tunnelled_tcp(0, Equal);
    let accepted = [
        [over_ipv4(TCP), established()],
        [over_ipv6(TCP), established()],
        [over_ipv4(UDP), ipv4_inside],
        [over_ipv4(UDP), ipv6_inside],
        [over_ipv4(IPV4_IN_IP), ipv4_in_ip],
    ];
    let accepts = accepted.into_iter().map(|matches| [matches.concat(), vec![Accept]].concat());
    accepts.chain([vec![Goto(CLASSIFY)]]).collect()
}

fn protocol(number: u8) -> Vec<Expression> {
    vec![LoadProtocol, Compare(Equal, vec![number])]
}

fn byte(header: Header, offset: u32, value: u8) -> Vec<Expression> {
    vec![Load { header, offset, length: 1 }, Compare(Equal, vec![value])]
}

/// Tests some bits of one byte, as part of the aligned four that hold it.
fn bits(header: Header, offset: u32, mask: u8, comparison: Comparison, value: u8) -> Vec<Expression> {
    let start = offset / 4 * 4;
    let word = |byte: u8| (u32::from(byte) << ((offset - start) * 8)).to_le_bytes();
    vec![Load { header, offset: start, length: 4 }, And(word(mask)), Compare(comparison, word(value).into())]
}

/// TCP over IPv4 and over IPv6 at `start`, whose SYN and RST bits compare so with 0.
fn tunnelled_tcp(start: u32, comparison: Comparison) -> [Vec<Expression>; 2] {
    let flags = |tcp: u32| bits(Transport, start + tcp + FLAGS, SYN | RST, comparison, 0);
    [
        [byte(Transport, start, 0x45), byte(Transport, start + 9, TCP), flags(20)].concat(),
        [bits(Transport, start, 0xf0, Equal, 0x60), byte(Transport, start + 6, TCP), flags(40)].concat(),
    ]
}

fn port(range: RangeInclusive<u16>) -> Vec<Expression> {
    let load = Load { header: Transport, offset: 2, length: 2 };
    let bound = |comparison, port: &u16| Compare(comparison, port.to_be_bytes().into());
    match range.start() == range.end() {
        true => vec![load, bound(Equal, range.start())],
        false => vec![load, bound(AtLeast, range.start()), bound(AtMost, range.end())],
    }
}

pub fn rules(ports: &[RangeInclusive<u16>], tunnels: &TunnelPorts, is_limited: bool) -> Vec<Rule> {
    let mut rules = Vec::new();
    let mut add =
        |chain, matches: &[Vec<Expression>], action| rules.push((chain, [matches.concat(), vec![action]].concat()));

    // A reply carries the pod's port, so it cannot be selected by port.
    add(
        CLASSIFY,
        &[protocol(TCP), bits(Transport, FLAGS, ACK, NotEqual, 0), bits(Transport, FLAGS, SYN | RST, NotEqual, 0)],
        Goto(REPLIES),
    );
    for range in ports.iter().cloned() {
        add(CLASSIFY, &[port(range), protocol(TCP), bits(Transport, FLAGS, SYN, NotEqual, 0)], Goto(SYNS));
    }
    // The trace bit is cleared at each tunnel, so the outer packet needs a match of its own.
    for &number in tunnels.vxlan.iter().chain(&tunnels.geneve) {
        add(CLASSIFY, &[port(number..=number), protocol(UDP)], Goto(ETHERNET));
    }
    for number in [IPV4_IN_IP, IPV6_IN_IP] {
        add(CLASSIFY, &[protocol(number)], Goto(IP_IN_IP));
    }
    // OVN adds an 8-byte option.
    for (chain, start) in [(ETHERNET, AFTER_ETHERNET), (ETHERNET, AFTER_ETHERNET + 8), (IP_IN_IP, 0)] {
        for handshake in tunnelled_tcp(start, NotEqual) {
            add(chain, &[handshake], Goto(TUNNELLED));
        }
    }
    for chain in [SYNS, REPLIES, TUNNELLED] {
        add(chain, &[Vec::from_iter(is_limited.then_some(Limit))], SetTrace);
    }
    rules
}

/// In order, and few enough for [`rules`].
pub fn merged(ports: &[RangeInclusive<u16>]) -> Vec<RangeInclusive<u16>> {
    let mut ranges = ports.to_vec();
    ranges.sort_by_key(|range| (*range.start(), *range.end()));
    ranges.dedup();
    match (ranges.first(), ranges.iter().map(|range| *range.end()).max()) {
        (Some(first), Some(end)) if ranges.len() > MAX_RANGES => vec![*first.start()..=end],
        _ => ranges,
    }
}

impl Expression {
    /// Appends it to a rule's list of expressions.
    pub fn write(&self, list: &mut Vec<u8>) {
        const REGISTER: u32 = libc::NFT_REG_1 as u32;
        const VERDICT: u32 = libc::NFT_REG_VERDICT as u32;
        if matches!(self, SetTrace) {
            next(list).nested_data_immediate().push_dreg(REGISTER).nested_data().push_value(&[1]);
        }
        let expression = next(list);
        match self {
            LoadProtocol => {
                _ = expression.nested_data_meta().push_dreg(REGISTER).push_key(libc::NFT_META_L4PROTO as u32)
            }
            Load { header, offset, length } => {
                expression
                    .nested_data_payload()
                    .push_dreg(REGISTER)
                    .push_base(*header as u32)
                    .push_offset(*offset)
                    .push_len(*length);
            }
            And(mask) => {
                let bitwise = expression.nested_data_bitwise().push_sreg(REGISTER).push_dreg(REGISTER).push_len(4);
                bitwise.nested_mask().push_value(mask).end_nested().nested_xor().push_value(&[0; 4]);
            }
            Compare(comparison, bytes) => {
                expression
                    .nested_data_cmp()
                    .push_sreg(REGISTER)
                    .push_op(*comparison as u32)
                    .nested_data()
                    .push_value(bytes);
            }
            Limit => write_limit(expression.push_name(c"limit").as_vec_mut()),
            SetTrace => _ = expression.nested_data_meta().push_key(libc::NFT_META_NFTRACE as u32).push_sreg(REGISTER),
            Goto(chain) => {
                let verdict = expression.nested_data_immediate().push_dreg(VERDICT).nested_data().nested_verdict();
                verdict.push_code(libc::NFT_GOTO as u32).push_chain_bytes(chain.as_bytes());
            }
            Accept => {
                expression
                    .nested_data_immediate()
                    .push_dreg(VERDICT)
                    .nested_data()
                    .nested_verdict()
                    .push_code(libc::NF_ACCEPT as u32);
            }
        }
    }
}

fn next(list: &mut Vec<u8>) -> PushExprAttrs<PushExprListAttrs<&mut Vec<u8>>> {
    PushExprListAttrs::new(list).nested_elem()
}

/// The bindings lack this expression.
fn write_limit(expression: &mut Vec<u8>) {
    const NFTA_EXPR_DATA: u16 = 2;
    const NFTA_LIMIT_RATE: u16 = 1;
    const NFTA_LIMIT_UNIT: u16 = 2;
    const NFTA_LIMIT_BURST: u16 = 3;
    Writer(expression).nested(NFTA_EXPR_DATA, |data| {
        data.bytes(NFTA_LIMIT_RATE, &u64::from(RATE).to_be_bytes()).bytes(NFTA_LIMIT_UNIT, &1u64.to_be_bytes());
        data.be32(NFTA_LIMIT_BURST, BURST)
    });
}
