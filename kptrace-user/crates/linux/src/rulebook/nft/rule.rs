//! Reads what a rule is for out of its expressions.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use model::{
    facts::rules::{Action, Rule, TableFamily},
    net::{Address, Family},
    text,
};
use netlink_bindings::nftables::{
    ExprOps, IterableCompatMatchAttrs, IterableDataAttrs, IterableExprCmpAttrs, IterableExprPayloadAttrs,
    IterableRuleAttrs,
};

use crate::netlink::{self, Attributes};

/// The bindings give the registers of a lookup other numbers than the kernel does.
const NFTA_LOOKUP_DREG: u16 = 3;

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

pub fn decode(attributes: IterableRuleAttrs, family: TableFamily) -> Rule {
    let (handle, comment) = (attributes.get_handle().ok(), attributes.get_userdata().ok().and_then(comment));
    let mut rule = Rule { handle, comment, ..Rule::default() };
    let (mut loaded, mut constants) = (Loaded::Other, Vec::new());
    for expression in attributes.get_expressions().into_iter().flat_map(|list| list.get_elem()) {
        loaded = match (expression.get_data().ok(), std::mem::take(&mut loaded)) {
            (Some(ExprOps::Meta(meta)), _) if is(meta.get_key(), libc::NFT_META_L4PROTO) => Loaded::Protocol,
            (Some(ExprOps::Payload(data)), _) => payload(data, family),
            (Some(ExprOps::Bitwise(bitwise)), Loaded::Destination(family, _)) => Loaded::Destination(
                family,
                value(bitwise.get_mask()).unwrap_or_default().iter().map(|byte| byte.count_ones()).sum(),
            ),
            (Some(ExprOps::Cmp(data)), loaded) => compare(&mut rule, loaded, data).unwrap_or_default(),
            (Some(ExprOps::Range(range)), Loaded::Port) if is(range.get_op(), libc::NFT_RANGE_EQ) => {
                let (from, to) = (port(value(range.get_from_data())), port(value(range.get_to_data())));
                rule.ports.extend(from.zip(to).map(|(from, to)| from..=to));
                Loaded::Other
            }
            (Some(ExprOps::Lookup(lookup)), _)
                if Attributes(lookup.get_buf()).be32(NFTA_LOOKUP_DREG) == Some(libc::NFT_REG_VERDICT as u32) =>
            {
                rule.verdict_map = lookup.get_set().ok().map(netlink::name);
                Loaded::Other
            }
            (Some(ExprOps::Match(data)), _) => {
                extension_match(&mut rule, data);
                Loaded::Other
            }
            (data, _) => {
                if let Some(ExprOps::Immediate(immediate)) = &data {
                    constants.extend(value(immediate.get_data()));
                }
                let name = expression.get_name().unwrap_or_default().to_bytes();
                rule.action = action(name, data, family, &constants).unwrap_or(rule.action);
                Loaded::Other
            }
        };
    }
    rule
}

fn is<E>(attribute: Result<u32, E>, constant: libc::c_int) -> bool {
    attribute.is_ok_and(|number| number == constant as u32)
}

fn value<E>(data: Result<IterableDataAttrs<'_>, E>) -> Option<&[u8]> {
    data.ok()?.get_value().ok()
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
pub fn verdict(data: IterableDataAttrs) -> Option<Action> {
    let verdict = data.get_verdict().ok()?;
    match verdict.get_code().ok()? as i32 {
        libc::NF_ACCEPT => Some(Action::Accept),
        libc::NF_DROP => Some(Action::Drop),
        libc::NFT_RETURN => Some(Action::Return),
        libc::NFT_JUMP | libc::NFT_GOTO => Some(Action::Jump(netlink::name(verdict.get_chain().ok()?))),
        _ => None,
    }
}

fn port(bytes: Option<&[u8]>) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes?.first_chunk()?))
}

fn payload(data: IterableExprPayloadAttrs, table: TableFamily) -> Loaded {
    const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
    const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
    match (data.get_base().ok(), data.get_offset().ok(), data.get_len().unwrap_or(0), table) {
        (Some(NETWORK), Some(9), 1, TableFamily::Ip) | (Some(NETWORK), Some(6), 1, TableFamily::Ip6) => {
            Loaded::Protocol
        }
        (Some(NETWORK), Some(16), length @ 1..=4, TableFamily::Ip) => Loaded::Destination(Family::Ipv4, length * 8),
        (Some(NETWORK), Some(24), length @ 1..=16, TableFamily::Ip6) => Loaded::Destination(Family::Ipv6, length * 8),
        (Some(TRANSPORT), Some(2), 2, _) => Loaded::Port,
        _ => Loaded::Other,
    }
}

fn compare(rule: &mut Rule, loaded: Loaded, data: IterableExprCmpAttrs) -> Option<Loaded> {
    let value = value(data.get_data())?;
    match (loaded, data.get_op().ok()? as i32) {
        (Loaded::Protocol, libc::NFT_CMP_EQ) => rule.protocol = value.first().copied(),
        (Loaded::Destination(family, bits), operator @ (libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ)) => {
            let field =
                if operator == libc::NFT_CMP_EQ { &mut rule.destination } else { &mut rule.excluded_destination };
            *field = IpNet::new(family.ip(&[value, &[0; 16]].concat())?, bits.try_into().ok()?).ok();
        }
        (Loaded::Port, libc::NFT_CMP_EQ) => rule.ports.push(port(Some(value))?..=port(Some(value))?),
        (Loaded::Port, libc::NFT_CMP_GTE) => return port(Some(value)).map(Loaded::PortFrom),
        (Loaded::PortFrom(from), libc::NFT_CMP_LTE) => rule.ports.push(from..=port(Some(value))?),
        _ => {}
    }
    None
}

/// iptables-nft keeps most matches as the structures that legacy iptables uses.
fn extension_match(rule: &mut Rule, data: IterableCompatMatchAttrs) -> Option<()> {
    let info = data.get_info().ok()?;
    let number = |at: usize| Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    match data.get_name().ok()?.to_str().ok()? {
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
fn action(name: &[u8], data: Option<ExprOps>, table: TableFamily, constants: &[&[u8]]) -> Option<Action> {
    let address =
        |ip: Option<&[u8]>, at: Option<&[u8]>| Some(Address { ip: table.ip_family()?.ip(ip?)?, port: port(at)? });
    match (name, data) {
        (_, Some(ExprOps::Immediate(immediate))) => verdict(immediate.get_data().ok()?),
        (_, Some(ExprOps::Meta(meta))) if is(meta.get_key(), libc::NFT_META_MARK) && meta.get_sreg().is_ok() => {
            Some(Action::SetMark)
        }
        (b"reject", _) => Some(Action::Reject),
        (b"notrack", _) => Some(Action::NoTrack),
        (b"queue" | b"synproxy" | b"tproxy" | b"fwd", _) => Some(Action::Divert),
        (b"masq", _) => Some(Action::Snat),
        (b"redir", _) => Some(Action::Dnat(None)),
        (_, Some(ExprOps::Nat(nat))) if is(nat.get_type(), libc::NFT_NAT_SNAT) => Some(Action::Snat),
        (b"nat", _) => Some(Action::Dnat(address(constants.first().copied(), constants.get(1).copied()))),
        (_, Some(ExprOps::Target(target))) => {
            let info = target.get_info().unwrap_or_default();
            match target.get_name().ok()?.to_str().ok()? {
                "REJECT" => Some(Action::Reject),
                "MASQUERADE" | "SNAT" => Some(Action::Snat),
                "REDIRECT" => Some(Action::Dnat(None)),
                "DNAT" if target.get_rev().ok()? == 0 => Some(Action::Dnat(address(info.get(8..), info.get(16..)))),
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
    use netlink_bindings::nftables::{PushRuleAttrs, RuleAttrs};

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn an_extension_of_any_bytes_keeps_the_handle_and_comment(
            kind in prop::sample::select(&["match", "target"][..]),
            name in prop::sample::select(&["tcp", "udp", "multiport", "DNAT", "CT"][..]),
            info in prop::collection::vec(any::<u8>(), 0..64),
        ) {
            let mut bytes = Vec::new();
            let rule = PushRuleAttrs::new(&mut bytes).push_handle(7).push_userdata(b"\x01\x01x\x00\x03hi\0");
            let expression = rule.nested_expressions().nested_elem();
            match kind {
                "match" => drop(expression.nested_data_match().push_name_bytes(name.as_bytes()).push_rev(1).push_info(&info)),
                _ => drop(expression.nested_data_target().push_name_bytes(name.as_bytes()).push_rev(1).push_info(&info)),
            }
            let rule = decode(RuleAttrs::new(&bytes), TableFamily::Ip);
            prop_assert_eq!((rule.handle, rule.comment.as_deref()), (Some(7), Some("hi")));
        }
    }
}
