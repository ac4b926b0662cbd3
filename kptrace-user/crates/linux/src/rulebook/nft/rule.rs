//! Reads what a rule is for out of its expressions.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use model::{
    facts::rules::{Action, Rule, TableFamily},
    net::{Address, Family},
    text,
};

use crate::netlink::Attributes;

/// What the expression before a comparison has loaded.
#[derive(Clone, Copy, Default)]
enum Loaded {
    Protocol,
    /// With the bits that are compared.
    Destination(Family, u32),
    Port,
    /// After `>=`, the port that a range starts at.
    PortFrom(u16),
    #[default]
    Other,
}

pub fn decode(attributes: Attributes, family: TableFamily) -> Rule {
    let mut rule =
        Rule { handle: attributes.be64(3), comment: attributes.bytes(7).and_then(comment), ..Rule::default() };
    let (mut loaded, mut constants) = (Loaded::Other, Vec::new());
    for expression in attributes.nested(4).items() {
        let data = expression.nested(2);
        loaded = match (expression.text(1).as_deref().unwrap_or_default(), std::mem::take(&mut loaded)) {
            ("meta", _) if data.be32(2) == Some(libc::NFT_META_L4PROTO as u32) => Loaded::Protocol,
            ("payload", _) => payload(data, family),
            ("bitwise", Loaded::Destination(family, _)) => Loaded::Destination(
                family,
                data.nested(4).bytes(1).unwrap_or_default().iter().map(|byte| byte.count_ones()).sum(),
            ),
            ("cmp", loaded) => compare(&mut rule, loaded, data).unwrap_or_default(),
            ("range", Loaded::Port) if data.be32(2) == Some(0) => {
                rule.ports.extend(
                    port(data.nested(3).bytes(1)).zip(port(data.nested(4).bytes(1))).map(|(from, to)| from..=to),
                );
                Loaded::Other
            }
            // Register 0 holds the verdict.
            ("lookup", _) if data.be32(3) == Some(0) => {
                rule.verdict_map = data.text(1).map(Into::into);
                Loaded::Other
            }
            ("match", _) => {
                extension_match(&mut rule, data);
                Loaded::Other
            }
            (name, _) => {
                constants.extend(data.nested(2).bytes(1).filter(|_| name == "immediate"));
                rule.action = action(name, data, family, &constants).unwrap_or(rule.action);
                Loaded::Other
            }
        };
    }
    rule
}

/// User data is a list of type, length and value, in which type 0 is the comment.
pub fn comment(mut data: &[u8]) -> Option<String> {
    while let [kind, length, rest @ ..] = data {
        let value;
        (value, data) = rest.split_at_checked(usize::from(*length))?;
        if *kind == 0 {
            return Some(text::from_c(value).into());
        }
    }
    None
}

/// The verdict in an immediate's or a map element's data.
pub fn verdict(data: Attributes) -> Option<Action> {
    let verdict = data.nested(2);
    match verdict.be32(1)? as i32 {
        libc::NF_ACCEPT => Some(Action::Accept),
        libc::NF_DROP => Some(Action::Drop),
        libc::NFT_RETURN => Some(Action::Return),
        libc::NFT_JUMP | libc::NFT_GOTO => Some(Action::Jump(verdict.text(2)?.into())),
        _ => None,
    }
}

fn port(bytes: Option<&[u8]>) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes?.first_chunk()?))
}

fn payload(data: Attributes, table: TableFamily) -> Loaded {
    const NETWORK: u32 = 1;
    const TRANSPORT: u32 = 2;
    match (data.be32(2), data.be32(3), data.be32(4).unwrap_or(0), table) {
        (Some(NETWORK), Some(9), 1, TableFamily::Ip) | (Some(NETWORK), Some(6), 1, TableFamily::Ip6) => {
            Loaded::Protocol
        }
        (Some(NETWORK), Some(16), length @ 1..=4, TableFamily::Ip) => Loaded::Destination(Family::Ipv4, length * 8),
        (Some(NETWORK), Some(24), length @ 1..=16, TableFamily::Ip6) => Loaded::Destination(Family::Ipv6, length * 8),
        (Some(TRANSPORT), Some(2), 2, _) => Loaded::Port,
        _ => Loaded::Other,
    }
}

fn compare(rule: &mut Rule, loaded: Loaded, data: Attributes) -> Option<Loaded> {
    let value = data.nested(3).bytes(1)?;
    match (loaded, data.be32(2)? as i32) {
        (Loaded::Protocol, libc::NFT_CMP_EQ) => rule.protocol = value.first().copied(),
        (Loaded::Destination(family, bits), libc::NFT_CMP_EQ) => {
            rule.destination = IpNet::new(family.ip(&[value, &[0; 16]].concat())?, bits.try_into().ok()?).ok();
        }
        (Loaded::Port, libc::NFT_CMP_EQ) => rule.ports.push(port(Some(value))?..=port(Some(value))?),
        (Loaded::Port, libc::NFT_CMP_GTE) => return port(Some(value)).map(Loaded::PortFrom),
        (Loaded::PortFrom(from), libc::NFT_CMP_LTE) => rule.ports.push(from..=port(Some(value))?),
        _ => {}
    }
    None
}

/// iptables-nft keeps most matches as the structures that legacy iptables uses.
fn extension_match(rule: &mut Rule, data: Attributes) -> Option<()> {
    let info = data.bytes(3)?;
    let number = |at: usize| Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    match &*data.text(1)? {
        "comment" => rule.comment = Some(text::from_c(info).into()),
        // The last byte inverts, and its second bit is the destination port's.
        "tcp" if info.get(11)? & 2 == 0 => {
            rule.ports.extend(Some(number(4)?..=number(6)?).filter(|range| *range != (0..=u16::MAX)))
        }
        "udp" if info.get(8)? & 2 == 0 => {
            rule.ports.extend(Some(number(4)?..=number(6)?).filter(|range| *range != (0..=u16::MAX)))
        }
        "multiport" if info.first()? != &0 && info.get(47)? == &0 => rule.ports.extend(multiport(info, number)?),
        _ => {}
    }
    Some(())
}

fn multiport(info: &[u8], number: impl Fn(usize) -> Option<u16>) -> Option<Vec<RangeInclusive<u16>>> {
    let (mut index, mut ranges) = (0, Vec::new());
    while index < usize::from(*info.get(1)?).min(15) {
        let last = index + usize::from(*info.get(32 + index)? != 0);
        ranges.push(number(2 + 2 * index)?..=number(2 + 2 * last)?);
        index = last + 1;
    }
    Some(ranges)
}

/// `constants` are the values that the rule has put into registers so far.
fn action(name: &str, data: Attributes, table: TableFamily, constants: &[&[u8]]) -> Option<Action> {
    let address =
        |ip: Option<&[u8]>, at: Option<&[u8]>| Some(Address { ip: table.ip_family()?.ip(ip?)?, port: port(at)? });
    match name {
        "immediate" => verdict(data.nested(2)),
        "reject" => Some(Action::Reject),
        "notrack" => Some(Action::NoTrack),
        "queue" | "synproxy" | "tproxy" | "fwd" => Some(Action::Divert),
        "masq" => Some(Action::Snat),
        "redir" => Some(Action::Dnat(None)),
        "nat" if data.be32(1)? == libc::NFT_NAT_SNAT as u32 => Some(Action::Snat),
        "nat" => Some(Action::Dnat(address(constants.first().copied(), constants.get(1).copied()))),
        "target" => {
            let info = data.bytes(3).unwrap_or_default();
            match &*data.text(1)? {
                "REJECT" => Some(Action::Reject),
                "MASQUERADE" | "SNAT" => Some(Action::Snat),
                "REDIRECT" => Some(Action::Dnat(None)),
                "DNAT" if data.be32(2)? == 0 => Some(Action::Dnat(address(info.get(8..), info.get(16..)))),
                "DNAT" => Some(Action::Dnat(address(info.get(4..), info.get(36..)))),
                "NOTRACK" => Some(Action::NoTrack),
                "CT" if u16::from_ne_bytes(*info.first_chunk()?) & 3 != 0 => Some(Action::NoTrack),
                _ => None,
            }
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::Writer;

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn an_extension_of_any_bytes_keeps_the_handle_and_comment(
            kind in prop::sample::select(&["match", "target"][..]),
            name in prop::sample::select(&["tcp", "udp", "multiport", "DNAT", "CT"][..]),
            info in prop::collection::vec(any::<u8>(), 0..64),
        ) {
            let mut bytes = Vec::new();
            Writer(&mut bytes).bytes(3, &7u64.to_be_bytes()).bytes(7, b"\x01\x01x\x00\x03hi\0").nested(4, |list| {
                list.nested(1, |item| item.text(1, kind).nested(2, |data| data.text(1, name).be32(2, 1).bytes(3, &info)))
            });
            let rule = decode(Attributes(&bytes), TableFamily::Ip);
            prop_assert_eq!((rule.handle, rule.comment.as_deref()), (Some(7), Some("hi")));
        }
    }
}
