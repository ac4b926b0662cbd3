//! Decides one match of a rule. Whatever is not known here is undecided.

use std::net::IpAddr;

use model::net::Family;

use super::{AddressType, End, Kind, Packet, Tracking, Truth, mark::Masked, sets};
use crate::save::{
    options::{RuleOption, network, port_range, protocol, unquote},
    sets::Sets,
};

/// An nfacct match fails while its counter is under a quota, and these two of kube-proxy's have none.
const PLAIN_COUNTERS: [&str; 2] = ["ct_state_invalid_dropped_pkts", "localhost_nps_accepted_pkts"];

/// An option that needs no `-m`, and so may stand anywhere in a rule. `None` if it is not one of those.
pub fn basic(option: &RuleOption, packet: &Packet) -> Option<Truth> {
    let value = option.value;
    let truth = match option.name {
        "-s" | "--source" => address(packet.source, value),
        "-d" | "--destination" => address(packet.destination, value),
        "-p" | "--protocol" => protocol(value).map(|number| number == 0 || number == packet.kind.protocol()).into(),
        "-i" | "--in-interface" => packet.input.matches(value),
        "-o" | "--out-interface" => packet.output.matches(value),
        "--sport" | "--source-port" => ports(packet.source, value),
        "--dport" | "--destination-port" => ports(packet.destination, value),
        "--syn" => (packet.kind == Kind::Syn).into(),
        "--tcp-flags" => tcp_flags(packet.kind, value, option.second_value).into(),
        "-f" | "--fragment" => Truth::No,
        // `iptables -S -v` prints counters so.
        "-c" => Truth::Yes,
        _ => return None,
    };
    Some(truth.negated_if(option.is_negated))
}

/// `-m NAME` with its options. `-p tcp` loads its module without a name.
pub fn module(name: &str, options: &[RuleOption], packet: &Packet, sets: Option<&Sets>) -> Truth {
    let has = |wanted: &str| options.iter().any(|option| option.name == wanted);
    match name {
        "" | "tcp" | "udp" | "multiport" | "comment" | "iprange" | "mark" | "physdev" => {
            each(options, |option| plain(option, packet))
        }
        "conntrack" | "state" => packet.tracking.matches(options),
        "connmark" => match packet.tracking {
            Tracking::Tracked(connection) => each(options, |option| {
                Masked::parse(option.value)
                    .filter(|_| option.name == "--mark")
                    .map(|it| connection.mark.matches(it))
                    .into()
            }),
            Tracking::Untracked | Tracking::Invalid => Truth::No,
            Tracking::Unknown => Truth::Undecided,
        },
        "addrtype" => {
            let is_limited = has("--limit-iface-in") || has("--limit-iface-out");
            each(options, |option| match option.name {
                "--src-type" => address_type(packet.source, option.value, packet.family, is_limited),
                "--dst-type" => address_type(packet.destination, option.value, packet.family, is_limited),
                name => name.starts_with("--limit-iface-").then_some(true).into(),
            })
        }
        "set" if has("--return-nomatch") => Truth::Undecided,
        "set" => each(options, |option| match option.name {
            "--match-set" => sets.map(|sets| sets::contains(sets, option.value, option.second_value, packet)).into(),
            _ => Truth::Undecided,
        }),
        "nfacct" => each(options, |option| PLAIN_COUNTERS.contains(&&*unquote(option.value)).then_some(true).into()),
        // `--set` only takes a note; the other commands ask what earlier packets did.
        "recent" => options.iter().find(|option| option.name == "--set").map(|set| !set.is_negated).into(),
        "rpfilter" if has("--loose") && packet.has_reverse_path == Truth::No => Truth::Undecided,
        "rpfilter" => packet.has_reverse_path.negated_if(has("--invert")),
        "ipvs" => match options {
            [only] if only.name == "--ipvs" => packet.is_from_ipvs.negated_if(only.is_negated),
            _ => packet.is_from_ipvs.min(Truth::Undecided),
        },
        "pkttype" => each(options, |option| ["unicast", "host"].contains(&option.value).into()),
        // Each of these needs an IPv6 extension header, even when it is negated.
        "rt" | "frag" | "hbh" | "dst" => Truth::No,
        _ => Truth::Undecided,
    }
}

/// Whether every option holds, given what `test` says of each without its `!`.
pub fn each<'a>(options: impl IntoIterator<Item = &'a RuleOption<'a>>, test: impl Fn(&RuleOption) -> Truth) -> Truth {
    Truth::all(options.into_iter().map(|option| test(option).negated_if(option.is_negated)))
}

fn plain(option: &RuleOption, packet: &Packet) -> Truth {
    let value = option.value;
    match option.name {
        "--comment" => Truth::Yes,
        "--sports" | "--source-ports" => ports(packet.source, value),
        "--dports" | "--destination-ports" => ports(packet.destination, value),
        "--ports" => ports(packet.source, value).max(ports(packet.destination, value)),
        "--src-range" => address_range(packet.source, value).into(),
        "--dst-range" => address_range(packet.destination, value).into(),
        "--mark" => Masked::parse(value).map(|pattern| packet.mark.matches(pattern)).into(),
        "--physdev-in" => packet.bridge_input.is_present().min(packet.bridge_input.matches(value)),
        "--physdev-out" => packet.bridge_output.is_present().min(packet.bridge_output.matches(value)),
        "--physdev-is-in" => packet.bridge_input.is_present(),
        "--physdev-is-out" | "--physdev-is-bridged" => packet.bridge_output.is_present(),
        _ => Truth::Undecided,
    }
}

pub fn address(end: End, text: &str) -> Truth {
    network(text).map(|network| end.ip.is_in(network)).into()
}

pub fn ports(end: End, list: &str) -> Truth {
    Truth::any(list.split(',').map(|range| port_range(range).map(|range| end.has_port_in(&range)).into()))
}

fn address_range(end: End, text: &str) -> Option<bool> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some((first.parse::<IpAddr>().ok()?..=last.parse().ok()?).contains(&end.ip.exact()?))
}

fn tcp_flags(kind: Kind, examined: &str, expected: &str) -> Option<bool> {
    const NAMES: [&str; 6] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"];
    let bits = |list: &str| {
        list.split(',').try_fold(0u8, |bits, name| match name {
            "ALL" => Some(0x3f),
            "NONE" => Some(bits),
            _ => Some(bits | 1 << NAMES.iter().position(|known| *known == name)?),
        })
    };
    let actual = bits(if kind == Kind::Syn { "SYN" } else { "SYN,ACK" })?;
    Some(actual & bits(examined)? == bits(expected)?)
}

/// `is_limited` asks about one device's addresses, not the node's.
fn address_type(end: End, types: &str, family: Family, is_limited: bool) -> Truth {
    // In IPv6 the kernel requires some of the listed types together, and takes a local address for unicast too.
    if family == Family::Ipv6 && types.contains(',') {
        return Truth::Undecided;
    }
    Truth::any(types.split(',').map(|name| match (name, end.address_type) {
        ("BROADCAST" | "MULTICAST", Some(_)) | ("LOCAL", Some(AddressType::Remote)) => Truth::No,
        ("LOCAL", Some(AddressType::Local)) if !is_limited => Truth::Yes,
        ("UNICAST", Some(_)) if family == Family::Ipv6 => Truth::Yes,
        ("UNICAST", Some(actual)) if !is_limited => (actual == AddressType::Remote).into(),
        _ => Truth::Undecided,
    }))
}
