//! The options of the matches that the evaluator knows, and of those that limit a rate or a count.

use model::net::Family;
use rules::rule::Type;

use super::{Extension, UNPRINTED, comment, device, masked, named_bits, network, not, string, tcp_flags};
use crate::rulebook::ipset;

fn option(is_negated: bool, name: &str, value: impl std::fmt::Display) -> String {
    format!("{} --{name} {value}", not(is_negated)).trim_end().into()
}

fn range(first: u16, last: u16) -> String {
    if first == last { first.to_string() } else { format!("{first}:{last}") }
}

/// `None` for a match or a revision that is not known.
pub fn print(it: &Extension, family: Family) -> Option<String> {
    let options = match (&*it.name, it.revision) {
        ("comment", _) => return Some(comment(&it.text(0, 256)?)),
        ("conntrack", 1..=3) => return conntrack(it, family),
        ("udp", 0) => ports(it, it.u8(8)?)?,
        ("tcp", 0) => {
            let (inverted, kind, examined) = (it.u8(11)?, it.u8(8)?, it.u8(9)?);
            let kind = (kind != 0).then(|| option(inverted & 8 != 0, "tcp-option", kind));
            let flags = option(inverted & 4 != 0, "tcp-flags", tcp_flags(examined, it.u8(10)?));
            ports(it, inverted)?
                + &kind.unwrap_or_default()
                + if examined != 0 || inverted & 4 != 0 { &flags } else { "" }
        }
        ("multiport", 1) => multiport(it)?,
        ("mark" | "connmark", 1) => option(it.u8(8)? != 0, "mark", masked(it.u32(0)?, it.u32(4)?)),
        ("state", 0) => option(false, "state", states(it.u32(0)? & 15 | (it.u32(0)? & 64) << 2)),
        ("addrtype", 1) => {
            let (types, flags) = (|at| it.u16(at).map(address_types), it.u32(4)?);
            let sides = [(types(0)?, "src-type", 1), (types(2)?, "dst-type", 2)]
                .into_iter()
                .filter(|(list, ..)| !list.is_empty());
            let limits = named_bits(flags, &[(4, " --limit-iface-in"), (8, " --limit-iface-out")]).concat();
            sides.map(|(list, name, bit)| option(flags & bit != 0, name, list)).collect::<String>() + &limits
        }
        ("iprange", 1) => {
            let flags = it.u8(64)?;
            let sides = [(0, "src-range", 1), (32, "dst-range", 2)].into_iter().filter(|(.., bit)| flags & bit != 0);
            let ends = |at| Some(format!("{}-{}", it.ip(at, family)?, it.ip(at + 16, family)?));
            sides.map(|(at, name, bit)| Some(option(flags & bit << 4 != 0, name, ends(at)?))).collect::<Option<_>>()?
        }
        ("set", 1..=4) => {
            let flags = it.u8(3)?;
            let sides: Vec<_> =
                (1..=it.u8(2)?.min(6)).map(|bit| if flags >> bit & 1 == 1 { "src" } else { "dst" }).collect();
            let set = format!("{} {}", ipset::name(it.u16(0)?)?.replace(char::is_whitespace, "_"), sides.join(","));
            let has_more = flags & 128 != 0 || it.info[4..].iter().any(|byte| *byte != 0);
            option(flags & 1 != 0, "match-set", set) + if has_more { UNPRINTED } else { "" }
        }
        ("physdev", 0) => {
            let (inverted, asked) = (it.u8(64)?, it.u8(65)?);
            let name = |at| {
                Some(device(it.bytes(at, 16)?, it.bytes(at + 16, 16)?))
                    .filter(|name| !name.starts_with(['"', '-', '!']))
            };
            let options = [
                (8, "is-in", None),
                (1, "in", Some(0)),
                (16, "is-out", None),
                (2, "out", Some(32)),
                (4, "is-bridged", None),
            ];
            let options = options.into_iter().filter(|(bit, ..)| asked & bit != 0).map(|(bit, word, at)| {
                Some(option(inverted & bit != 0, &format!("physdev-{word}"), at.map_or(Some(String::new()), name)?))
            });
            options.collect::<Option<_>>()?
        }
        ("pkttype", 0) => {
            let name = Type::PacketType.name(it.u32(0)?.into())?;
            option(it.u32(4)? != 0, "pkt-type", if name == "host" { "unicast" } else { name })
        }
        ("statistic", 0) => match (it.u16(0)?, it.u16(2)? & 1 == 1, it.u32(4)?) {
            (0, is_negated, share) => {
                format!(
                    " --mode random{}",
                    option(is_negated, "probability", format!("{:.11}", f64::from(share) / 2f64.powi(31)))
                )
            }
            (_, is_negated, every) => {
                format!(" --mode nth{} --packet {}", option(is_negated, "every", u64::from(every) + 1), it.u32(8)?)
            }
        },
        ("limit", 0) => {
            let burst = it.u32(4).filter(|burst| *burst != 5).map(|burst| option(false, "limit-burst", burst));
            option(false, "limit", rate(it.u32(0)?.into(), 10_000)?) + &burst.unwrap_or_default()
        }
        ("hashlimit", 2 | 3) => {
            let (period, mode) = (u64::from_ne_bytes(*it.bytes(256, 8)?.first_chunk()?), it.u32(272)?);
            let rate = rate(period, 1_000_000).filter(|_| mode & 32 == 0)?;
            option(false, if mode & 16 == 0 { "hashlimit-upto" } else { "hashlimit-above" }, rate) + UNPRINTED
        }
        ("connlimit", 1) => {
            option(false, if it.u32(20)? & 1 == 0 { "connlimit-above" } else { "connlimit-upto" }, it.u32(16)?)
                + UNPRINTED
        }
        ("recent", 0 | 1) => recent(it, family)?,
        ("rpfilter", 0) => named_bits(
            it.u8(0)?.into(),
            &[(1, " --loose"), (2, " --validmark"), (4, " --accept-local"), (8, " --invert")],
        )
        .concat(),
        ("nfacct", _) => option(false, "nfacct-name", string(&it.text(0, 32)?)),
        ("ipvs", 0) if it.u8(39)? == 1 => option(it.u8(38)? & 1 == 1, "ipvs", ""),
        _ => return None,
    };
    Some(format!(" -m {}{options}", it.name))
}

fn ports(it: &Extension, inverted: u8) -> Option<String> {
    let one = |(at, name, bit): (usize, &str, u8)| {
        let (first, last, is_negated) = (it.u16(at)?, it.u16(at + 2)?, inverted & bit != 0);
        Some(if (first, last, is_negated) == (0, u16::MAX, false) {
            String::new()
        } else {
            option(is_negated, name, range(first, last))
        })
    };
    [(0, "sport", 1), (4, "dport", 2)].into_iter().map(one).collect()
}

fn multiport(it: &Extension) -> Option<String> {
    let (mut index, mut ranges) = (0, Vec::new());
    while index < usize::from(it.u8(1)?).min(15) {
        let last = index + usize::from(it.u8(32 + index)? != 0);
        ranges.push(range(it.u16(2 + 2 * index)?, it.u16(2 + 2 * last)?));
        index = last + 1;
    }
    Some(option(it.u8(47)? != 0, ["sports", "dports", "ports"].get(usize::from(it.u8(0)?))?, ranges.join(",")))
}

fn states(bits: u32) -> String {
    let names = [
        (1, "INVALID"),
        (8, "NEW"),
        (4, "RELATED"),
        (2, "ESTABLISHED"),
        (256, "UNTRACKED"),
        (64, "SNAT"),
        (128, "DNAT"),
    ];
    named_bits(bits, &names).join(",")
}

fn address_types(bits: u16) -> String {
    let name = |bit: u8| Type::AddressType.name(bit.into()).unwrap_or("other").to_uppercase();
    (0..16).filter(|bit| bits >> bit & 1 == 1).map(name).collect::<Vec<_>>().join(",")
}

fn conntrack(it: &Extension, family: Family) -> Option<String> {
    const STATE_ALIAS: u16 = 1 << 13;
    const DIRECTION: u16 = 1 << 12;
    let (asked, inverted, length) = (it.u16(146)?, it.u16(148)?, if family == Family::Ipv4 { 4 } else { 16 });
    let address = |at| {
        network(it.bytes(at, length)?, it.bytes(at + 16, length)?).map(|it| it.replace(&format!("/{}", length * 8), ""))
    };
    // Revision 3 has ranges, in the machine's byte order.
    let port = |at| {
        if it.revision == 3 {
            Some(range(it.u16(at)?, it.u16(at + 16)?))
        } else {
            Some(u16::from_be(it.u16(at)?).to_string())
        }
    };
    let state = states(if it.revision == 1 { it.u8(150)?.into() } else { it.u16(150)?.into() });
    let (module, state_option) = if asked & STATE_ALIAS == 0 { ("conntrack", "ctstate") } else { ("state", "state") };
    let options = [
        (1, state_option, state),
        (2, "ctproto", it.u16(136)?.to_string()),
        (4, "ctorigsrc", address(0)?),
        (8, "ctorigdst", address(32)?),
        (256, "ctorigsrcport", port(138)?),
        (512, "ctorigdstport", port(140)?),
    ];
    let unprinted = options.iter().fold(asked & !(STATE_ALIAS | DIRECTION), |rest, (bit, ..)| rest & !bit);
    let options = options.into_iter().filter(|(bit, ..)| asked & bit != 0);
    let mut text: String = options.map(|(bit, name, value)| option(inverted & bit != 0, name, value)).collect();
    text.extend(
        (asked & DIRECTION != 0)
            .then(|| option(false, "ctdir", if inverted & DIRECTION == 0 { "ORIGINAL" } else { "REPLY" })),
    );
    Some(format!(" -m {module}{text}{}", if unprinted == 0 { "" } else { UNPRINTED }))
}

/// From the time between two packets, in parts of a second.
fn rate(period: u64, scale: u64) -> Option<String> {
    let units =
        [(1, "sec"), (60, "min"), (3600, "hour"), (86_400, "day")].map(|(seconds, name)| (seconds * scale, name));
    let is_near_whole = |(span, _): &&(u64, &str)| period > 0 && period <= *span && span / period >= span % period;
    units
        .iter()
        .find(is_near_whole)
        .or(units.last().filter(|_| period > 0))
        .map(|(span, name)| format!("{}/{name}", span / period))
}

fn recent(it: &Extension, family: Family) -> Option<String> {
    let flags = it.u8(8)?.into();
    let command = named_bits(flags, &[(2, "set"), (1, "rcheck"), (4, "update"), (8, "remove")]).first().copied()?;
    let number = |at, name| {
        it.u32(at).filter(|number| *number != 0).map(|number| option(false, name, number)).unwrap_or_default()
    };
    let mask =
        it.ip(212, family).filter(|_| it.revision == 1).map(|mask| option(false, "mask", mask)).unwrap_or_default();
    let parts = [
        option(it.u8(9)? != 0, command, ""),
        number(0, "seconds"),
        named_bits(flags, &[(32, " --reap")]).concat(),
        number(4, "hitcount"),
        option(false, "name", string(&it.text(10, 200)?)),
        mask,
        if it.u8(210)? == 0 { " --rsource" } else { " --rdest" }.into(),
    ];
    Some(parts.concat())
}

pub fn print_ebtables(it: &Extension) -> Option<String> {
    let length = match &*it.name {
        "mark_m" if it.u8(17)? == 1 => return Some(option(it.u8(16)? != 0, "mark", masked(it.u32(0)?, it.u32(8)?))),
        "limit" => return Some(option(false, "limit", rate(it.u32(0)?.into(), 10_000)?)),
        "ip" => 4,
        "ip6" => 16,
        _ => return None,
    };
    let (tail, address) = (4 * length, |index: usize| {
        network(it.bytes(index * length, length)?, it.bytes((index + 2) * length, length)?)
    });
    let (protocol, asked, inverted) = (it.u8(tail + 1)?, it.u8(tail + 2)?, it.u8(tail + 3)?);
    let port = |at: usize| Some(range(it.u16(tail + at)?, it.u16(tail + at + 2)?));
    let protocol = Type::Protocol.name(protocol.into()).map_or(protocol.to_string(), Into::into);
    let options = [
        (1, "src", address(0)?),
        (2, "dst", address(1)?),
        (8, "proto", protocol),
        (16, "sport", port(4)?),
        (32, "dport", port(8)?),
    ];
    let unprinted = options.iter().fold(asked, |rest, (bit, ..)| rest & !bit);
    let options = options.into_iter().filter(|(bit, ..)| asked & bit != 0);
    let text: String =
        options.map(|(bit, name, value)| option(inverted & bit != 0, &format!("{}-{name}", it.name), value)).collect();
    Some(text + if unprinted == 0 { "" } else { UNPRINTED })
}
