//! Prints a rule of iptables-nft or ebtables as their save programs do. Which matches are native expressions,
//! and which are the extensions of legacy iptables, differs from one version to the next.

use std::fmt::Write;

use model::{facts::rules::TableFamily, text};
use rules::rule::Type;

use super::{
    expression::Item,
    load::{self, Load},
};
use crate::rulebook::xtables::{self, not};

/// The options that need no `-m`, in the order in which they are printed.
const BASIC: [&str; 6] = ["-s", "-d", "-i", "-o", "-p", "-f"];

/// `None` if iptables has no words for it.
pub fn print(chain: &str, items: &[Item], comment: Option<&str>, table: TableFamily) -> Option<String> {
    let (mut basic, mut rest, mut module) = (Vec::new(), String::new(), "");
    let is_bridge = table == TableFamily::Bridge;
    for item in items {
        let last_module = std::mem::take(&mut module);
        let (load, is_negated, value) = match item {
            Item::Compare(load, operator @ ("==" | "!="), value) => (load, *operator == "!=", value_of(load, value)?),
            Item::Range { load, is_negated, first, last } if load.kind == Type::Port && load.bitwise.is_none() => {
                (load, *is_negated, format!("{}:{}", load.value(first), load.value(last)))
            }
            Item::Counter => {
                rest.extend(comment.map(xtables::comment));
                continue;
            }
            item => {
                rest += &statement(item, table)?;
                continue;
            }
        };
        let (name, option) = if is_bridge { ("", ebtables_option(&load.name)?) } else { iptables_option(&load.name)? };
        if let Some(order) = BASIC.iter().position(|known| *known == option).filter(|_| !is_bridge) {
            // The native form of `-f` asks whether the offset is not zero.
            basic.push((
                order,
                format!("{} {option} {value}", not(is_negated != (option == "-f"))).trim_end().to_owned(),
            ));
            continue;
        }
        module = name;
        rest.extend((name != last_module).then(|| format!(" -m {name}")));
        _ = write!(rest, "{} {option} {value}", not(is_negated));
    }
    basic.sort();
    let is_one_word = !chain.contains(char::is_whitespace);
    is_one_word.then(|| format!("-A {chain}{}{rest}", basic.into_iter().map(|(_, option)| option).collect::<String>()))
}

/// Its module, and the option.
fn iptables_option(field: &str) -> Option<(&'static str, &'static str)> {
    Some(match field {
        "ip saddr" | "ip6 saddr" => ("", "-s"),
        "ip daddr" | "ip6 daddr" => ("", "-d"),
        "iifname" => ("", "-i"),
        "oifname" => ("", "-o"),
        "meta l4proto" | "ip protocol" | "ip6 nexthdr" => ("", "-p"),
        "ip frag-off" => ("", "-f"),
        "tcp sport" => ("tcp", "--sport"),
        "tcp dport" => ("tcp", "--dport"),
        "tcp flags" => ("tcp", "--tcp-flags"),
        "udp sport" => ("udp", "--sport"),
        "udp dport" => ("udp", "--dport"),
        "meta mark" => ("mark", "--mark"),
        "meta pkttype" => ("pkttype", "--pkt-type"),
        _ => return None,
    })
}

fn ebtables_option(field: &str) -> Option<&'static str> {
    Some(match field {
        "ether type" => "-p",
        "iifname" => "-i",
        "oifname" => "-o",
        "meta ibrname" => "--logical-in",
        "meta obrname" => "--logical-out",
        "meta mark" => "--mark",
        _ => return None,
    })
}

fn value_of(load: &Load, value: &[u8]) -> Option<String> {
    if load.bitwise.is_some() && load.mask().is_none() {
        return None;
    }
    let (number, mask) = (load.number(value), load.mask().map(|mask| load.number(mask)));
    match (load.kind, load.mask()) {
        (Type::Ipv4 | Type::Ipv6, mask) => {
            Some(xtables::network(value, mask.unwrap_or(&[0xff; 16][..value.len().min(16)]))?)
        }
        (Type::Mark, _) => Some(xtables::masked(number as u32, mask.map_or(u32::MAX, |mask| mask as u32))),
        (Type::TcpFlags, _) => Some(xtables::tcp_flags(mask.map_or(0xff, |mask| mask as u8), number as u8)),
        (Type::Other, Some(_)) if mask == Some(0x1fff) && load::is_zero(value) => Some(String::new()),
        (_, Some(_)) => None,
        (Type::DeviceName, _) => {
            let name = text::from_c(value) + if value.contains(&0) { "" } else { "+" };
            (!name.is_empty() && !name.contains(char::is_whitespace)).then(|| name.into())
        }
        (Type::EtherType, _) => Some(match number {
            0x800 => "IPv4".into(),
            0x86dd => "IPv6".into(),
            other => format!("{other:#x}"),
        }),
        (Type::Port | Type::Protocol | Type::PacketType, _) => Some(load.value(value)),
        _ => None,
    }
}

fn statement(item: &Item, table: TableFamily) -> Option<String> {
    Some(match item {
        Item::Match(extension) => extension.match_text(table),
        Item::Target(extension) => extension.target_text(table),
        Item::Verdict(_, Some(chain)) if chain.contains(char::is_whitespace) => return None,
        Item::Verdict("goto", Some(chain)) => format!(" -g {chain}"),
        Item::Verdict(_, Some(chain)) => format!(" -j {chain}"),
        Item::Verdict(verdict, None) => format!(" -j {}", verdict.to_uppercase()),
        Item::Limit { rate, unit, burst } => {
            let unit = if unit.len() > 4 { &unit[..3] } else { unit };
            let burst = if *burst == 5 { String::new() } else { format!(" --limit-burst {burst}") };
            format!("{} --limit {rate}/{unit}{burst}", if table == TableFamily::Bridge { "" } else { " -m limit" })
        }
        Item::Statement(words) if words.starts_with("meta nftrace set") => " -j TRACE".into(),
        Item::Statement(words) if words.starts_with("log") && !words.contains("\\") => " -j NFLOG --…".into(),
        _ => return None,
    })
}
