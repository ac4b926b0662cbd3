//! Follows a rule's expressions through the registers, to find its matches and statements.
//!
//! The attributes' numbers are those of `nf_tables.h`, in which each expression counts its own from 1.

use std::collections::BTreeMap;

use model::{facts::rules::TableFamily, net::Family};
use rules::{
    nft::{quote, word},
    rule::{Choice, Data, Nat, SetId, Side, Type},
};

use super::{
    expressions,
    load::{self, Headers, Load},
    named_expression,
};
use crate::{netlink::Attributes, rulebook::xtables::Extension};

#[derive(Debug, PartialEq)]
pub enum Item<'a> {
    /// With an operator such as `!=`.
    Compare(Load, &'static str, Vec<u8>),
    Range {
        load: Load,
        is_negated: bool,
        first: Vec<u8>,
        last: Vec<u8>,
    },
    Match(Extension<'a>),
    Target(Extension<'a>),
    /// With its chain.
    Verdict(&'static str, Option<String>),
    Counter,
    Limit {
        rate: u64,
        unit: &'static str,
        burst: u32,
    },
    /// Any other, in nft's words.
    Statement(String),
}

/// Gives `{ … }` for an anonymous set, and `None` for one that has a name.
pub type Inline<'s> = dyn FnMut(&SetId) -> Option<String> + 's;

pub fn decode<'a>(rule: Attributes<'a>, table: TableFamily, inline: &mut Inline) -> Vec<Item<'a>> {
    let headers = Headers { family: table.ip_family(), protocol: None };
    let mut decoder = Decoder { registers: BTreeMap::new(), headers, items: Vec::new(), inline };
    for (name, data) in expressions(rule) {
        if decoder.expression(name, data).is_none() {
            decoder.items.push(Item::Statement(format!("unknown {}", quote(&String::from_utf8_lossy(name)))));
        }
    }
    decoder.items
}

#[derive(Clone)]
enum Content {
    Load(Load),
    /// Some bytes of the packet, which may be a part of a field or several fields.
    Payload {
        base: u32,
        offset: usize,
        length: usize,
        mask: Option<Vec<u8>>,
    },
    Constant(Vec<u8>),
    /// What a map has for a key. How to read that shows only where it is used.
    Mapped {
        key: Vec<Load>,
        map: String,
    },
}

struct Decoder<'a, 'i, 's> {
    /// By the index of their first four bytes, each with whether it has been used.
    registers: BTreeMap<u32, (Content, bool)>,
    headers: Headers,
    items: Vec<Item<'a>>,
    inline: &'i mut Inline<'s>,
}

/// The four old registers of 16 bytes lie over the sixteen of four bytes.
fn register(data: Attributes, attribute: u16) -> Option<u32> {
    match data.be32(attribute)? {
        number @ 1..=4 => Some((number - 1) * 4),
        number => number.checked_sub(8),
    }
}

fn constant(data: Attributes, attribute: u16) -> Option<Vec<u8>> {
    data.nested(attribute).bytes(1).map(Into::into)
}

/// From an immediate's or a map element's data.
pub fn verdict(data: Attributes) -> Option<(&'static str, Option<String>)> {
    let verdict = data.nested(2);
    let name = match verdict.be32(1)? as i32 {
        libc::NF_ACCEPT => "accept",
        libc::NF_DROP => "drop",
        libc::NFT_RETURN => "return",
        libc::NFT_CONTINUE => "continue",
        libc::NFT_JUMP => "jump",
        libc::NFT_GOTO => "goto",
        _ => "queue",
    };
    Some((name, verdict.text(2).map(Into::into)))
}

impl<'a> Decoder<'a, '_, '_> {
    fn store(&mut self, register: Option<u32>, content: Content) -> Option<()> {
        self.registers.insert(register?, (content, false));
        Some(())
    }

    fn take(&mut self, register: Option<u32>) -> Option<Content> {
        let (content, is_used) = self.registers.get_mut(&register?)?;
        *is_used = true;
        Some(content.clone())
    }

    fn take_load(&mut self, register: Option<u32>) -> Option<Load> {
        match self.take(register)? {
            Content::Load(load) => Some(load),
            Content::Payload { base, offset, length, mask } => {
                let field = self.headers.field(base, offset).filter(|field| field.length == length);
                let bitwise = mask.map(|mask| (mask, vec![0; length]));
                Some(Load { bitwise, ..field.unwrap_or_else(|| load::raw(base, offset, length)) })
            }
            Content::Constant(_) | Content::Mapped { .. } => None,
        }
    }

    /// The parts of a concatenation stand in one register after another.
    fn take_key(&mut self, register: Option<u32>) -> Option<Vec<Load>> {
        let (mut at, mut key) = (register?, Vec::new());
        while key.is_empty()
            || self
                .registers
                .get(&at)
                .is_some_and(|(content, is_used)| !is_used && !matches!(content, Content::Constant(_)))
        {
            let part = self.take_load(Some(at))?;
            at += part.length.div_ceil(4).max(1) as u32;
            key.push(part);
        }
        Some(key)
    }

    fn say(&mut self, statement: impl Into<String>) -> Option<()> {
        self.items.push(Item::Statement(statement.into()));
        Some(())
    }

    fn add(&mut self, item: Item<'a>) -> Option<()> {
        self.items.push(item);
        Some(())
    }

    /// The key, then `joint`, then the set.
    fn lookup_text(&mut self, key: &[Load], joint: &str, name: &str, data: Option<Data>) -> String {
        let id = SetId { name: name.into(), key: key.iter().map(|part| part.kind).collect(), data };
        let set = (self.inline)(&id).unwrap_or_else(|| word(&format!("@{name}")).into());
        format!("{} {joint}{set}", key.iter().map(Load::text).collect::<Vec<_>>().join(" . "))
    }

    /// `None` if it is not understood.
    fn expression(&mut self, name: &[u8], data: Attributes<'a>) -> Option<()> {
        let number = |attribute| data.be32(attribute);
        let unknown = |name: &'static str| Content::Load(Load::new(name, Type::Other));
        let over = |flags| if number(flags).is_some_and(|flags| flags & 1 == 1) { " over" } else { "" };
        match name {
            b"payload" => {
                let (base, offset, length) = (number(2)?, number(3)? as usize, number(4)? as usize);
                match register(data, 5) {
                    Some(from) => self.assign(self.headers.field(base, offset)?, from),
                    None => self.store(register(data, 1), Content::Payload { base, offset, length, mask: None }),
                }
            }
            b"meta" => self.load_or_assign(load::meta(number(2)?), data, 3),
            b"ct" => {
                let direction = data.bytes(3).and_then(|bytes| bytes.first().copied());
                self.load_or_assign(load::conntrack(number(2)?, direction, self.headers.family), data, 4)
            }
            b"fib" => self.store(register(data, 1), Content::Load(load::fib(number(2)?, number(3)?))),
            b"numgen" => {
                let offset =
                    number(4).filter(|offset| *offset != 0).map(|it| format!(" offset {it}")).unwrap_or_default();
                let name =
                    format!("numgen {} mod {}{offset}", if number(3)? == 0 { "inc" } else { "random" }, number(2)?);
                self.store(register(data, 1), Content::Load(Load::new(name, Type::Integer)))
            }
            b"hash" => {
                let key = self.take_key(register(data, 1)).into_iter().flatten().map(|part| part.text() + " ");
                let name = format!("jhash {}mod {}", key.collect::<Vec<_>>().join(". "), number(4)?);
                self.store(register(data, 2), Content::Load(Load::new(name, Type::Integer)))
            }
            b"exthdr" if number(6) == Some(1) && number(1).is_none() => self.say("tcp option maxseg size set rt mtu"),
            b"exthdr" => self.store(register(data, 1), unknown("exthdr option")),
            b"rt" | b"osf" | b"xfrm" => self.store(register(data, 1), unknown("rt value")),
            b"socket" | b"tunnel" => self.store(register(data, 2), unknown("socket value")),
            b"immediate" => match verdict(data.nested(2)) {
                Some((verdict, chain)) => self.add(Item::Verdict(verdict, chain)),
                None => self.store(register(data, 1), Content::Constant(constant(data, 2)?)),
            },
            b"bitwise" => self.bitwise(data),
            b"byteorder" => {
                let load = self.take_load(register(data, 1))?;
                self.store(register(data, 2), Content::Load(Load { is_swapped: !load.is_swapped, ..load }))
            }
            b"cmp" => self.compare(data),
            b"range" => {
                let (load, is_negated) = (self.take_load(register(data, 1))?, number(2)? == 1);
                self.add(Item::Range { load, is_negated, first: constant(data, 3)?, last: constant(data, 4)? })
            }
            b"lookup" => {
                let (key, set) = (self.take_key(register(data, 2))?, data.text(1)?);
                let text = match number(3) {
                    None => self.lookup_text(&key, if over(5).is_empty() { "" } else { "!= " }, &set, None),
                    Some(0) => self.lookup_text(&key, "vmap ", &set, Some(Data::Verdict)),
                    Some(_) => return self.store(register(data, 3), Content::Mapped { key, map: set.into() }),
                };
                self.say(text)
            }
            b"dynset" => {
                let key = self.take_key(register(data, 4))?.iter().map(Load::text).collect::<Vec<_>>().join(" . ");
                let inner = data.nested(10).items().chain([data.nested(7)]).map(|inner| named_expression(inner).0);
                let has_limit = inner.filter(|name| !name.is_empty()).any(|name| name != b"counter" && name != b"last");
                let (verb, limit) =
                    (["add", "update", "delete"].get(number(3)? as usize)?, if has_limit { " limit" } else { "" });
                self.say(format!("{verb} {} {{ {key}{limit} }}", word(&format!("@{}", data.text(1)?))))
            }
            b"match" | b"target" => {
                let extension = Extension { name: data.text(1)?, revision: number(2)? as u8, info: data.bytes(3)? };
                self.add(if name == b"match" { Item::Match(extension) } else { Item::Target(extension) })
            }
            b"counter" => self.add(Item::Counter),
            b"limit" => {
                let units = [(1, "second"), (60, "minute"), (3600, "hour"), (86_400, "day"), (604_800, "week")];
                let (rate, unit) = (data.be64(1)?, units.iter().find(|(seconds, _)| Some(*seconds) == data.be64(2))?.1);
                match (over(5), number(4) == Some(1)) {
                    ("", false) => self.add(Item::Limit { rate, unit, burst: number(3)? }),
                    (over, is_in_bytes) => {
                        self.say(format!("limit rate{over} {rate}{}/{unit}", if is_in_bytes { " bytes" } else { "" }))
                    }
                }
            }
            b"connlimit" => self.say(format!("ct count{} {}", over(2), number(1)?)),
            b"quota" => self.say(format!("quota{} {} bytes", over(2), data.be64(1)?)),
            b"objref" => {
                let kinds = [
                    (1, "counter name"),
                    (2, "quota name"),
                    (3, "ct helper set"),
                    (4, "limit name"),
                    (7, "ct timeout set"),
                ];
                let (_, statement) = kinds.iter().find(|(kind, _)| Some(*kind) == number(1))?;
                self.say(format!("{statement} {}", quote(&data.text(2)?)))
            }
            b"log" => self.say(data.text(2).map_or("log".into(), |prefix| format!("log prefix {}", quote(&prefix)))),
            b"reject" => {
                self.say(reject(number(1)?, data.bytes(2).and_then(|code| code.first().copied()), self.headers.family))
            }
            b"nat" => self.nat(data),
            b"masq" => self.local_nat("masquerade", data, 2, 1),
            b"redir" => self.local_nat("redirect", data, 1, 3),
            b"flow_offload" => self.say(format!("flow add {}", word(&format!("@{}", data.text(1)?)))),
            b"notrack" | b"last" | b"queue" | b"tproxy" | b"synproxy" | b"fwd" => {
                self.say(String::from_utf8_lossy(name))
            }
            _ => None,
        }
    }

    fn load_or_assign(&mut self, load: Load, data: Attributes, source: u16) -> Option<()> {
        match register(data, source) {
            Some(from) => self.assign(load, from),
            None => self.store(register(data, 1), Content::Load(load)),
        }
    }

    fn assign(&mut self, target: Load, from: u32) -> Option<()> {
        let value = match self.take(Some(from))? {
            Content::Constant(bytes) => target.value(&bytes),
            Content::Mapped { key, map } => self.lookup_text(
                &key,
                "map ",
                &map,
                Some(if target.name == "ct mark" { Data::CtMark } else { Data::Mark }),
            ),
            // A field of the packet keeps its byte order, so it is not the same number as a mark.
            Content::Load(load)
                if load.kind == target.kind || target.kind == Type::Other || load.kind == Type::Integer =>
            {
                load.text()
            }
            _ => "meta unknown".into(),
        };
        self.say(format!("{} set {value}", target.name))
    }

    fn bitwise(&mut self, data: Attributes) -> Option<()> {
        let operands = constant(data, 4).zip(constant(data, 5)).filter(|_| data.be32(6).unwrap_or(0) == 0);
        let content = match (self.take(register(data, 1))?, operands) {
            (Content::Payload { base, offset, length, mask: None }, Some((mask, xor))) if load::is_zero(&xor) => {
                Content::Payload { base, offset, length, mask: Some(mask) }
            }
            (Content::Load(load @ Load { bitwise: None, .. }), bitwise @ Some(_)) => {
                Content::Load(Load { bitwise, ..load })
            }
            (Content::Load(load), bitwise @ Some(_)) => {
                Content::Load(Load { name: format!("({})", load.text()).into(), bitwise, ..load })
            }
            _ => Content::Load(Load::new("meta unknown", Type::Other)),
        };
        self.store(register(data, 2), content)
    }

    fn compare(&mut self, data: Attributes) -> Option<()> {
        let (from, value) = (register(data, 1), constant(data, 3)?);
        let operator = *["==", "!=", "<", "<=", ">", ">="].get(data.be32(2)? as usize)?;
        let parts = match self.take(from)? {
            Content::Payload { base, offset, mask, .. } => self.split(base, offset, mask.as_deref(), &value),
            Content::Load(load @ Load { kind: Type::Ipv4 | Type::Ipv6, bitwise: None, .. })
                if value.len() < load.length =>
            {
                let padded = |bytes: &[u8]| [bytes, &[0; 16]].concat()[..load.length].to_vec();
                let (bitwise, value) = (Some((padded(&vec![0xff; value.len()]), padded(&[]))), padded(&value));
                Some(vec![(Load { bitwise, ..load }, value)])
            }
            _ => None,
        };
        let parts = parts
            .filter(|parts| operator == "==" || parts.len() == 1 && (operator == "!=" || parts[0].0.bitwise.is_none()));
        for (load, value) in parts.or_else(|| Some(vec![(self.take_load(from)?, value)]))? {
            match (load.kind, load.number(&value), operator, &load.bitwise) {
                (Type::Protocol, number, "==", None) => self.headers.protocol = Some(number as u8),
                (Type::Family, 2, "==", None) | (Type::EtherType, 0x800, "==", None) => {
                    self.headers.family = Some(Family::Ipv4)
                }
                (Type::Family, 10, "==", None) | (Type::EtherType, 0x86dd, "==", None) => {
                    self.headers.family = Some(Family::Ipv6)
                }
                _ => {}
            }
            match self
                .items
                .pop_if(|last| operator == "<=" && matches!(last, Item::Compare(same, ">=", _) if *same == load))
            {
                Some(Item::Compare(_, _, first)) => {
                    self.add(Item::Range { load, is_negated: false, first, last: value })
                }
                _ => self.add(Item::Compare(load, operator, value)),
            };
        }
        Some(())
    }

    /// nft compares neighbouring fields at once, and loads no more of an address than a prefix needs.
    fn split(&self, base: u32, offset: usize, mask: Option<&[u8]>, value: &[u8]) -> Option<Vec<(Load, Vec<u8>)>> {
        let (mut parts, mut at) = (Vec::new(), 0);
        while at < value.len() {
            let field = self.headers.field(base, offset + at)?;
            let range = at..value.len().min(at + field.length);
            let padded =
                |bytes: &[u8]| bytes.iter().copied().chain(std::iter::repeat(0)).take(field.length).collect::<Vec<_>>();
            let mask =
                padded(&mask.map_or(Some(vec![0xff; range.len()]), |mask| mask.get(range.clone()).map(Into::into))?);
            let (bitwise, bytes) =
                (mask.iter().any(|byte| *byte != 0xff).then(|| (mask, padded(&[]))), padded(&value[range.clone()]));
            at = range.end;
            parts.push((Load { bitwise, ..field }, bytes));
        }
        Some(parts)
    }

    /// A value or a range, from the registers that two attributes name. Empty if they name none.
    fn nat_range(&mut self, kind: Type, data: Attributes, attribute: u16) -> Option<String> {
        let mut end = |attribute| match self.take(register(data, attribute)) {
            Some(Content::Constant(bytes)) => Some(Some(load::value(kind, bytes.get(..load::length(kind)?)?, false))),
            _ => data.be32(attribute).is_none().then_some(None),
        };
        Some(match (end(attribute)?, end(attribute + 1)?) {
            (Some(first), Some(last)) if first != last => format!("{first}-{last}"),
            (first, _) => first.unwrap_or_default(),
        })
    }

    fn nat(&mut self, data: Attributes) -> Option<()> {
        const NF_NAT_RANGE_NETMAP: u32 = 64;
        let (side, verb) = if data.be32(1)? == 0 { (Side::Source, "snat") } else { (Side::Destination, "dnat") };
        let family = Family::from_number(data.be32(2)? as u8);
        let (kind, header) = if family == Some(Family::Ipv6) { (Type::Ipv6, " ip6") } else { (Type::Ipv4, " ip") };
        let header = if family.is_some() && family != self.headers.family { header } else { "" };
        let port = self.nat_range(Type::Port, data, 5);
        let with_port = |to: String| {
            port.as_ref().filter(|port| !port.is_empty()).map_or(to.clone(), |port| format!("{to}:{port}"))
        };
        let to = match (self.take(register(data, 3)), self.nat_range(kind, data, 3)) {
            (Some(Content::Mapped { key, map }), _) => {
                let nat = Nat { side, ip: Choice::Unknown, port: Choice::Kept };
                with_port(self.lookup_text(&key, "map ", &map, Some(Data::Nat(nat))))
            }
            (_, Some(ip)) if kind == Type::Ipv6 && !ip.is_empty() && port != Some(String::new()) => {
                port.as_ref().map(|_| with_port(format!("[{ip}]")))?
            }
            (_, ip) => port.as_ref().and(ip).map(with_port)?,
        };
        let prefix = if data.be32(7).is_some_and(|flags| flags & NF_NAT_RANGE_NETMAP != 0) { " prefix" } else { "" };
        self.say(format!("{verb}{header}{prefix} to {to}{}", nat_flags(data.be32(7))))
    }

    fn local_nat(&mut self, verb: &str, data: Attributes, ports: u16, flags: u16) -> Option<()> {
        let ports = Some(self.nat_range(Type::Port, data, ports)?).filter(|ports| !ports.is_empty());
        self.say(format!(
            "{verb}{}{}",
            ports.map(|ports| format!(" to :{ports}")).unwrap_or_default(),
            nat_flags(data.be32(flags))
        ))
    }
}

fn nat_flags(flags: Option<u32>) -> String {
    let names = [(4, "random"), (16, "fully-random"), (8, "persistent")].into_iter();
    let names: Vec<_> = names.filter(|(bit, _)| flags.unwrap_or(0) & bit != 0).map(|(_, name)| name).collect();
    if names.is_empty() { String::new() } else { format!(" {}", names.join(",")) }
}

fn reject(kind: u32, code: Option<u8>, family: Option<Family>) -> String {
    let (header, names): (_, &[(u8, &str)]) = match (kind, family) {
        (1, _) => return "reject with tcp reset".into(),
        (2, _) => ("icmpx", &[(0, "no-route"), (1, ""), (2, "host-unreachable"), (3, "admin-prohibited")]),
        (_, Some(Family::Ipv6)) => {
            ("icmpv6", &[(0, "no-route"), (1, "admin-prohibited"), (3, "addr-unreachable"), (4, "")])
        }
        _ => (
            "icmp",
            &[
                (0, "net-unreachable"),
                (1, "host-unreachable"),
                (3, ""),
                (10, "host-prohibited"),
                (13, "admin-prohibited"),
            ],
        ),
    };
    // The one without a name is the default: that the port is unreachable.
    match names.iter().find(|(number, _)| Some(*number) == code) {
        Some((_, "")) => "reject".into(),
        Some((_, name)) => format!("reject with {header} {name}"),
        None => format!("reject with {header} {}", code.unwrap_or(0)),
    }
}
