//! Reads the expressions by which a rule gets at a packet.

use super::{tokens::Cursor, value};
use crate::rule::{
    Expression, Field, Operator, Pattern,
    Side::{self, Destination, Source},
    Test, Type, integer,
};

/// A file may nest brackets without end.
const MAX_OPERANDS: usize = 16;
/// The keys that need no `meta` before them.
const BARE_KEYS: &str = "mark iif oif iifname oifname iiftype oiftype iifgroup oifgroup ibrname obrname ibriport \
                         obriport pkttype skuid skgid nftrace rtclassid cpu cgroup time day hour ipsec";

pub struct Operand {
    pub expression: Expression,
    pub kind: Type,
}

/// Reads expressions, and gathers what they require of a packet: `tcp dport` implies TCP.
pub struct Reader<'c, 'a> {
    pub cursor: &'c mut Cursor<'a>,
    pub implied: Vec<Test>,
    operands: usize,
}

impl<'c, 'a> Reader<'c, 'a> {
    pub fn new(cursor: &'c mut Cursor<'a>) -> Self {
        Self { cursor, implied: Vec::new(), operands: 0 }
    }

    /// The parts of a concatenation, of which there may be just one.
    pub fn key(&mut self) -> Option<Vec<Operand>> {
        let mut parts = vec![self.binary(None, 0)?];
        while self.cursor.eat(".") {
            parts.push(self.binary(None, 0)?);
        }
        Some(parts)
    }

    /// A constant is read as a value of `kind`.
    pub fn binary(&mut self, kind: Option<Type>, level: usize) -> Option<Operand> {
        const LEVELS: [(&[&str], Option<Operator>); 4] = [
            (&["|", "or"], Some(Operator::Or)),
            (&["^", "xor"], Some(Operator::Xor)),
            (&["&", "and"], Some(Operator::And)),
            (&["<<", ">>", "lshift", "rshift"], None),
        ];
        let Some((words, operator)) = LEVELS.get(level) else { return self.primary(kind) };
        let mut left = self.binary(kind, level + 1)?;
        while self.cursor.eat_any(words).is_some() {
            let right = self.binary(Some(left.kind), level + 1)?.expression;
            left.expression = match (left.expression, operator, right) {
                // This is how nft shows a match of iptables' `statistic`.
                (
                    Expression::Field(Field::Random { count: u32::MAX, .. }),
                    Some(Operator::And),
                    Expression::Constant(mask),
                ) if mask < u32::MAX.into() && (mask + 1).is_power_of_two() => {
                    Field::Random { count: mask as u32 + 1, first: 0 }.into()
                }
                (left, Some(operator), right) => left.with(*operator, right),
                (_, None, _) => Field::Unknown.into(),
            };
        }
        Some(left)
    }

    fn primary(&mut self, kind: Option<Type>) -> Option<Operand> {
        self.operands += 1;
        let constant =
            |number: Option<u128>, kind| Operand { expression: number.map_or(Field::Unknown.into(), Into::into), kind };
        if self.operands > MAX_OPERANDS {
            return None;
        }
        if let Some(kind) = kind.filter(|kind| kind.is_flags()) {
            return Some(constant(value::flags(self.cursor, kind, &[]), kind));
        }
        if self.cursor.eat("(") {
            return self.binary(kind, 0).filter(|_| self.cursor.eat(")"));
        }
        let start = self.cursor.position;
        let Some((field, kind)) = self.field() else {
            self.cursor.position = start;
            return kind.map(|kind| constant(kind.number(self.cursor.take()), kind));
        };
        Some(Operand { expression: field.into(), kind })
    }

    fn imply(&mut self, field: Field, kind: Type, name: &str) {
        self.implied.push(Test::compare(field, kind.number(name).map_or(Pattern::Unknown, Into::into), false));
    }

    fn field(&mut self) -> Option<(Field, Type)> {
        const UNKNOWN: (Field, Type) = (Field::Unknown, Type::Other);
        let word = self.cursor.take();
        Some(match word {
            "ip" | "ip6" => {
                self.imply(Field::Family, Type::Family, if word == "ip" { "ipv4" } else { "ipv6" });
                match self.cursor.take() {
                    "protocol" | "nexthdr" => (Field::Protocol, Type::Protocol),
                    "option" => {
                        (self.cursor.take(), self.cursor.eat_any(&["type", "length", "ptr", "addr"]), UNKNOWN).2
                    }
                    name => side(name, "addr").map_or(UNKNOWN, |side| (Field::Address(side), address_type(word))),
                }
            }
            "tcp" | "udp" | "udplite" | "sctp" | "dccp" | "th" | "icmp" | "icmpv6" | "igmp" | "esp" | "ah" | "comp"
            | "gre" => {
                if word != "th" {
                    self.imply(Field::Protocol, Type::Protocol, word);
                }
                match self.cursor.take() {
                    "flags" if word == "tcp" => (Field::TcpFlags, Type::TcpFlags),
                    "option" | "chunk" => {
                        (self.cursor.take(), self.cursor.eat_any(&["size", "length", "count"]), UNKNOWN).2
                    }
                    name => side(name, "port").map_or(UNKNOWN, |side| (Field::Port(side), Type::Port)),
                }
            }
            "ether" if self.cursor.eat("type") => (Field::EtherType, Type::EtherType),
            "arp" => (self.cursor.take(), self.cursor.eat_any(&["ip", "ether"]), (Field::Absent, Type::Other)).2,
            "frag" | "hbh" | "mh" | "srh" | "rt0" | "rt2" => (self.cursor.take(), (Field::Absent, Type::Other)).1,
            "rt" => (self.cursor.eat_any(&["ip", "ip6"]), self.cursor.take(), UNKNOWN).2,
            "ether" | "vlan" | "exthdr" | "socket" | "osf" | "tunnel" => (self.cursor.take(), UNKNOWN).1,
            "meta" => meta(self.cursor.take()),
            "ct" => self.ct(),
            "fib" => self.fib(),
            "numgen" => {
                self.cursor.eat_any(&["random", "inc"]).and(self.cursor.eat_any(&["mod"]))?;
                let count = self.cursor.take().parse().ok().filter(|count| *count > 0)?;
                let first = if self.cursor.eat("offset") { self.cursor.take().parse().ok()? } else { 0 };
                (Field::Random { count, first }, Type::Integer)
            }
            "jhash" | "symhash" => {
                while !["mod", ""].contains(&self.cursor.peek()) {
                    self.cursor.take();
                }
                self.cursor.skip_options(&["mod", "seed", "offset"]);
                (Field::Unknown, Type::Integer)
            }
            // A raw place, such as `@th,16,16`.
            "@ll" | "@nh" | "@th" | "@ih" => {
                let [offset, length] =
                    [(); 2].map(|()| self.cursor.eat(",").then(|| integer(self.cursor.take())).flatten());
                match (word, offset?, length?) {
                    ("@th", 0, 16) => (Field::Port(Source), Type::Port),
                    ("@th", 16, 16) => (Field::Port(Destination), Type::Port),
                    _ => UNKNOWN,
                }
            }
            key if BARE_KEYS.split_whitespace().any(|known| known == key) => meta(key),
            _ => return None,
        })
    }

    fn ct(&mut self) -> (Field, Type) {
        let direction = self.cursor.eat_any(&["original", "reply"]);
        let family = self.cursor.eat_any(&["ip", "ip6"]);
        if let Some(family) = family {
            self.imply(Field::Family, Type::Family, if family == "ip" { "ipv4" } else { "ipv6" });
        }
        let key = self.cursor.take();
        let is_original = direction == Some("original");
        match (key, side(key, "addr")) {
            ("state", _) => (Field::CtState, Type::CtState),
            ("status", _) => (Field::CtStatus, Type::CtStatus),
            ("direction", _) => (Field::CtDirection, Type::CtDirection),
            ("mark", _) => (Field::CtMark, Type::Mark),
            ("proto-src", _) if is_original => (Field::OriginalPort(Source), Type::Port),
            ("proto-dst", _) if is_original => (Field::OriginalPort(Destination), Type::Port),
            (_, Some(side)) if is_original => (Field::OriginalAddress(side), address_type(family.unwrap_or("ip"))),
            ("protocol", _) => (self.implied.push(has_entry()), (Field::Protocol, Type::Protocol)).1,
            _ => (Field::Unknown, Type::Other),
        }
    }

    fn fib(&mut self) -> (Field, Type) {
        let mut selectors = vec![self.cursor.take()];
        while self.cursor.eat(".") {
            selectors.push(self.cursor.take());
        }
        let (side, is_limited) = (side(selectors[0], "addr"), selectors.iter().any(|it| ["iif", "oif"].contains(it)));
        let is_about_presence = [0, 1].iter().any(|at| ["missing", "exists", "0"].contains(&self.cursor.ahead(at + 1)));
        match (self.cursor.take(), side) {
            ("type", Some(side)) => (Field::AddressType { side, is_limited }, Type::AddressType),
            ("oif" | "check", Some(Source)) if is_about_presence => {
                (Field::ReversePath { is_loose: !is_limited }, Type::Boolean)
            }
            _ => (Field::Unknown, Type::Other),
        }
    }
}

/// Reading anything of conntrack's but the state ends the rule, for a packet without an entry.
pub fn has_entry() -> Test {
    Test::compare(Field::CtDirection, Pattern::Range(0, 1), false)
}

fn side(name: &str, ending: &str) -> Option<Side> {
    match name.strip_suffix(ending)? {
        "s" => Some(Source),
        "d" => Some(Destination),
        _ => None,
    }
}

fn address_type(header: &str) -> Type {
    if header == "ip" { Type::Ipv4 } else { Type::Ipv6 }
}

fn meta(key: &str) -> (Field, Type) {
    match key {
        "l4proto" => (Field::Protocol, Type::Protocol),
        "nfproto" => (Field::Family, Type::Family),
        "protocol" => (Field::EtherType, Type::EtherType),
        "mark" => (Field::Mark, Type::Mark),
        "pkttype" => (Field::PacketType, Type::PacketType),
        "iif" => (Field::Input, Type::DeviceIndex),
        "oif" => (Field::Output, Type::DeviceIndex),
        "iifname" => (Field::Input, Type::DeviceName),
        "oifname" => (Field::Output, Type::DeviceName),
        "ibrname" | "ibriport" => (Field::BridgeInput, Type::DeviceName),
        "obrname" | "obriport" => (Field::BridgeOutput, Type::DeviceName),
        "random" => (Field::Random { count: u32::MAX, first: 0 }, Type::Integer),
        _ => (Field::Unknown, Type::Other),
    }
}
