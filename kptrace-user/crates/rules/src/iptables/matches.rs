//! Turns the matches of iptables and ebtables into tests. Whatever is not known here is undecided.

use std::net::IpAddr;

use smol_str::{ToSmolStr, format_smolstr};

use super::options::{RuleOption, network, port_range, protocol, unquote};
use crate::{
    Truth,
    owner::kube_proxy,
    rule::{
        Expression, Field, Match, Operator, Pattern,
        Side::{self, Destination, Source},
        Test, Type, ct, integer, to_number,
    },
};

/// An option that needs no `-m`, and so may stand anywhere in a rule. `None` if it is not one of those.
pub fn basic(option: &RuleOption) -> Option<Match> {
    let RuleOption { is_negated, value, .. } = *option;
    let test = match option.name {
        "-s" | "--source" => address(Field::Address(Source), option),
        "-d" | "--destination" => address(Field::Address(Destination), option),
        "-p" | "--protocol" => ip_protocol(option),
        "-i" | "--in-interface" => device(Field::Input, option),
        "-o" | "--out-interface" => device(Field::Output, option),
        "--sport" | "--source-port" => ports(Field::Port(Source), option),
        "--dport" | "--destination-port" => ports(Field::Port(Destination), option),
        "--syn" => tcp_flags("FIN,SYN,RST,ACK", "SYN", is_negated),
        "--tcp-flags" => tcp_flags(value, option.second_value, is_negated),
        "-f" | "--fragment" => Test::Is(is_negated.into()),
        // `iptables -S -v` prints counters so.
        "-c" => Test::Is(Truth::Yes),
        _ => return None,
    };
    Some(Match { test, text: option.to_smolstr() })
}

/// ebtables has no `-m`. `None` for a target or a watcher, and their options.
pub fn of_ebtables(option: &RuleOption) -> Option<Match> {
    let RuleOption { is_negated, value, .. } = *option;
    let test = match option.name.replace("--ip6-", "--ip-").as_str() {
        "-p" => {
            let name = [("IPv4", "ip"), ("IPv6", "ip6"), ("802_1Q", "8021q")].iter().find(|(own, _)| *own == value);
            let number = Type::EtherType.number(name.map_or(value, |(_, name)| name));
            number.map_or(Test::UNKNOWN, |number| Test::compare(Field::EtherType, number, is_negated))
        }
        "-i" => device(Field::Input, option),
        "-o" => device(Field::Output, option),
        "--logical-in" => device(Field::BridgeInput, option),
        "--logical-out" => device(Field::BridgeOutput, option),
        "--ip-src" | "--ip-source" => address(Field::Address(Source), option),
        "--ip-dst" | "--ip-destination" => address(Field::Address(Destination), option),
        "--ip-proto" | "--ip-protocol" => ip_protocol(option),
        "--ip-sport" | "--ip-source-port" => ports(Field::Port(Source), option),
        "--ip-dport" | "--ip-destination-port" => ports(Field::Port(Destination), option),
        "--mark" => mark(Field::Mark, option),
        "-d" if ["Broadcast", "Multicast", "BGA"].contains(&value) => Test::Is(is_negated.into()),
        "--limit" | "--limit-burst" => Test::Limit,
        name if ["-j", "-c"].contains(&name)
            || ["--log", "--nflog", "--mark-", "--to-"].iter().any(|it| name.starts_with(it)) =>
        {
            return None;
        }
        name if name.ends_with("-target") => return None,
        _ => Test::UNKNOWN,
    };
    Some(Match { test, text: option.to_smolstr() })
}

/// `-m NAME` with its options. `None` if it asks nothing.
pub fn module(name: &str, options: &[RuleOption]) -> Option<Match> {
    let find = |wanted: &str| options.iter().find(|option| option.name == wanted);
    let has = |wanted: &str| find(wanted).is_some();
    let each = |test: &dyn Fn(&RuleOption) -> Test| all(options.iter().map(test).collect());
    let test = match name {
        "" | "tcp" | "udp" | "sctp" | "comment" if options.is_empty() => return None,
        "" | "multiport" | "iprange" | "mark" | "physdev" => each(&plain),
        "conntrack" | "state" => conntrack(options),
        "connmark" => each(&|option| if option.name == "--mark" { mark(Field::CtMark, option) } else { Test::UNKNOWN }),
        "addrtype" => {
            let is_limited = has("--limit-iface-in") || has("--limit-iface-out");
            each(&|option| match option.name {
                "--src-type" => address_type(Source, is_limited, option),
                "--dst-type" => address_type(Destination, is_limited, option),
                name => Test::Is(name.starts_with("--limit-iface-").then_some(true).into()),
            })
        }
        "set" => each(&|option| match option.name {
            "--match-set" if !has("--return-nomatch") => {
                let sides = option.second_value.split(',').map(|side| if side == "src" { Source } else { Destination });
                Test::Ipset { name: option.value.into(), sides: sides.collect() }.negated_if(option.is_negated)
            }
            _ => Test::UNKNOWN,
        }),
        // It fails while its counter is under a quota.
        "nfacct" => {
            each(&|option| Test::Is(kube_proxy::is_plain_counter(&unquote(option.value)).then_some(true).into()))
        }
        "statistic" => chance(options).map_or(Test::UNKNOWN, Test::Chance),
        "limit" | "hashlimit" | "connlimit" | "quota" => Test::Limit,
        // `--set` only takes a note; the other commands ask what earlier packets did.
        "recent" => match find("--set") {
            Some(set) => Test::Is((!set.is_negated).into()),
            None if has("--hitcount") => Test::Limit,
            None => Test::Recent,
        },
        "rpfilter" => Test::compare(Field::ReversePath { is_loose: has("--loose") }, 1, has("--invert")),
        "ipvs" => match options {
            [only] if only.name == "--ipvs" => Test::compare(Field::Ipvs, 1, only.is_negated),
            _ => Test::All(vec![Test::compare(Field::Ipvs, 1, false), Test::UNKNOWN]),
        },
        "pkttype" => {
            each(&|it| Test::compare(Field::PacketType, pattern(Type::PacketType.number(it.value)), it.is_negated))
        }
        // Each of these needs an IPv6 extension header, even when it is negated.
        "rt" | "frag" | "hbh" | "dst" => Test::Is(Truth::No),
        _ => Test::UNKNOWN,
    };
    let text = match test {
        Test::Limit => options.iter().fold(format!("-m {name}"), |text, option| format!("{text} {option}")).into(),
        _ => format_smolstr!("-m {}", if name.is_empty() { "tcp" } else { name }),
    };
    Some(Match { test, text })
}

fn all(mut tests: Vec<Test>) -> Test {
    if tests.len() == 1 { tests.remove(0) } else { Test::All(tests) }
}

fn pattern(value: Option<impl Into<Pattern>>) -> Pattern {
    value.map_or(Pattern::Unknown, Into::into)
}

fn plain(option: &RuleOption) -> Test {
    let positive = RuleOption { is_negated: false, ..*option };
    let is_bridged = |field| Test::compare(field, Pattern::Name("".into()), true);
    let port = |field| Test::All(vec![is_bridged(field), device(field, &positive)]);
    let test = match option.name {
        "--sports" | "--source-ports" => ports(Field::Port(Source), &positive),
        "--dports" | "--destination-ports" => ports(Field::Port(Destination), &positive),
        "--ports" => Test::Any([Source, Destination].map(|side| ports(Field::Port(side), &positive)).into()),
        "--src-range" => address_range(Source, option.value),
        "--dst-range" => address_range(Destination, option.value),
        "--mark" => return mark(Field::Mark, option),
        "--physdev-in" => port(Field::BridgeInput),
        "--physdev-out" => port(Field::BridgeOutput),
        "--physdev-is-in" => is_bridged(Field::BridgeInput),
        "--physdev-is-out" | "--physdev-is-bridged" => is_bridged(Field::BridgeOutput),
        _ => Test::UNKNOWN,
    };
    test.negated_if(option.is_negated)
}

fn address(field: Field, option: &RuleOption) -> Test {
    let with_holes = || {
        let (ip, mask) = option.value.split_once('/')?;
        let [ip, mask] = [ip.parse().ok()?, mask.parse::<IpAddr>().ok()?].map(to_number);
        Some(Test::compare(Expression::from(field).with(Operator::And, mask), ip & mask, option.is_negated))
    };
    let test = network(option.value).map(|network| Test::compare(field, network, option.is_negated));
    test.or_else(with_holes).unwrap_or(Test::UNKNOWN)
}

fn address_range(side: Side, text: &str) -> Test {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ends = Type::Ipv4.number(first).zip(Type::Ipv4.number(last));
    Test::compare(Field::Address(side), pattern(ends.map(|(first, last)| Pattern::Range(first, last))), false)
}

fn ip_protocol(option: &RuleOption) -> Test {
    match protocol(option.value) {
        Some(0) => Test::Is((!option.is_negated).into()),
        number => Test::compare(Field::Protocol, pattern(number.map(u128::from)), option.is_negated),
    }
}

/// A `+` at the end stands for any text.
fn device(field: Field, option: &RuleOption) -> Test {
    let start = option.value.strip_suffix('+').map(|start| Pattern::NameStart(start.into()));
    Test::compare(field, start.unwrap_or_else(|| Pattern::Name(option.value.into())), option.is_negated)
}

fn ports(field: Field, option: &RuleOption) -> Test {
    let one = |text| {
        let range = port_range(text).map(|range| Pattern::Range((*range.start()).into(), (*range.end()).into()));
        Test::compare(field, pattern(range), option.is_negated)
    };
    match (option.value.contains(','), option.is_negated) {
        (false, _) => one(option.value),
        (true, false) => Test::Any(option.value.split(',').map(one).collect()),
        (true, true) => Test::All(option.value.split(',').map(one).collect()),
    }
}

/// `VALUE[/MASK]`.
pub fn value_and_mask(text: &str) -> Option<(u128, u128)> {
    match text.split_once('/') {
        Some((value, mask)) => integer(value).zip(integer(mask)),
        None => Some((integer(text)?, u32::MAX.into())),
    }
}

fn mark(field: Field, option: &RuleOption) -> Test {
    value_and_mask(option.value).map_or(Test::UNKNOWN, |(value, mask)| {
        Test::compare(Expression::from(field).with(Operator::And, mask), value, option.is_negated)
    })
}

fn tcp_flags(examined: &str, expected: &str, is_negated: bool) -> Test {
    let bits = |list: &str| {
        list.split(',').try_fold(0, |bits, name| match name {
            "ALL" => Some(0x3f),
            "NONE" => Some(bits),
            _ => Some(bits | Type::TcpFlags.number(name)?),
        })
    };
    bits(examined).zip(bits(expected)).map_or(Test::UNKNOWN, |(examined, expected)| {
        Test::compare(Expression::from(Field::TcpFlags).with(Operator::And, examined), expected, is_negated)
    })
}

fn conntrack(options: &[RuleOption]) -> Test {
    let (states, others): (Vec<_>, Vec<_>) = options.iter().partition(|it| ["--ctstate", "--state"].contains(&it.name));
    let other = |option: &RuleOption| match option.name {
        "--ctorigsrc" => address(Field::OriginalAddress(Source), option),
        "--ctorigdst" => address(Field::OriginalAddress(Destination), option),
        "--ctorigsrcport" => ports(Field::OriginalPort(Source), option),
        "--ctorigdstport" => ports(Field::OriginalPort(Destination), option),
        "--ctproto" => ip_protocol(option),
        "--ctdir" => Test::compare(Field::CtDirection, pattern(Type::CtDirection.number(option.value)), false),
        _ => Test::UNKNOWN,
    };
    // With no entry, the kernel lets the state alone decide, and fails a match that names none.
    let has_no_entry = Test::has_any(Field::CtState, ct::INVALID | ct::UNTRACKED);
    let others = (!others.is_empty()).then(|| all(others.into_iter().map(other).collect())).map(|others| match states
        .is_empty()
    {
        true => Test::All(vec![has_no_entry.negated_if(true), others]),
        false => Test::Any(vec![has_no_entry, others]),
    });
    all(states.iter().map(|option| state(option.value).negated_if(option.is_negated)).chain(others).collect())
}

fn state(list: &str) -> Test {
    let (mut states, mut status) = (0, 0);
    for name in list.split(',') {
        match (Type::CtState.number(name), Type::CtStatus.number(name)) {
            (Some(bit), _) => states |= bit,
            (_, Some(bit)) => status |= bit,
            _ => return Test::UNKNOWN,
        }
    }
    let has_state = Test::has_any(Field::CtState, states);
    if status == 0 { has_state } else { Test::Any(vec![has_state, Test::has_any(Field::CtStatus, status)]) }
}

fn address_type(side: Side, is_limited: bool, option: &RuleOption) -> Test {
    let is_ipv6 = |is_negated| Test::compare(Field::Family, pattern(Type::Family.number("ipv6")), is_negated);
    let has =
        |name| Test::compare(Field::AddressType { side, is_limited }, pattern(Type::AddressType.number(name)), false);
    // In IPv6 the kernel requires some of the listed types together, and takes a local address for unicast too.
    let test = match option.value {
        "UNICAST" => Test::Any(vec![is_ipv6(false), has("unicast")]),
        name @ ("LOCAL" | "BROADCAST" | "MULTICAST") => has(name),
        list if list.contains(',') => {
            let in_ipv4 = Test::All(vec![is_ipv6(true), Test::Any(list.split(',').map(has).collect())]);
            Test::Any(vec![in_ipv4, Test::All(vec![is_ipv6(false), Test::UNKNOWN])])
        }
        _ => Test::UNKNOWN,
    };
    test.negated_if(option.is_negated)
}

fn chance(options: &[RuleOption]) -> Option<f64> {
    let option = options.iter().find(|option| ["--probability", "--every"].contains(&option.name))?;
    let value: f64 = option.value.parse().ok()?;
    let chance = if option.name == "--every" { value.recip() } else { value };
    (0.0..=1.0).contains(&chance).then_some(if option.is_negated { 1.0 - chance } else { chance })
}
