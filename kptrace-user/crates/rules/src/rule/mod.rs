//! The one typed form of a rule, whichever backend it came from.

mod summary;
mod value;

use std::net::IpAddr;

use smol_str::SmolStr;

pub use self::value::{Pattern, Type, ct, from_number, integer, to_number};
use crate::Truth;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub handle: Option<u64>,
    pub text: Box<str>,
    pub comment: Option<Box<str>>,
    /// In order, until a match fails. There is at least one, and an iptables rule has no more.
    pub clauses: Vec<Clause>,
}

impl Rule {
    pub fn matches(&self) -> impl Iterator<Item = &Match> {
        self.clauses.iter().flat_map(|clause| &clause.matches)
    }

    pub fn actions(&self) -> impl DoubleEndedIterator<Item = &Action> {
        self.clauses.iter().map(|clause| &clause.action)
    }

    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        self.actions().find_map(Action::target)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Clause {
    pub matches: Vec<Match>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub test: Test,
    /// Enough of the rule's text for a reader to find it there.
    pub text: SmolStr,
}

/// A comparison or a lookup fails, negated or not, if the packet lacks the field.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Compare {
        of: Expression,
        with: Pattern,
        is_negated: bool,
    },
    Lookup {
        key: Vec<Expression>,
        set: SetRef,
        is_negated: bool,
    },
    /// With the packet's end for each of the set's dimensions.
    Ipset {
        name: SmolStr,
        sides: Vec<Side>,
    },
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    /// The same for every packet that the evaluator knows.
    Is(Truth),
    /// With its probability.
    Chance(f64),
    /// Of a rate or a count.
    Limit,
    /// It asks what earlier packets did.
    Recent,
}

impl Test {
    pub const UNKNOWN: Self = Self::Is(Truth::Undecided);

    pub fn compare(of: impl Into<Expression>, with: impl Into<Pattern>, is_negated: bool) -> Self {
        Self::Compare { of: of.into(), with: with.into(), is_negated }
    }

    /// Whether a field has any of these bits.
    pub fn has_any(of: impl Into<Expression>, bits: u128) -> Self {
        Self::compare(of.into().with(Operator::And, bits), 0, true)
    }

    pub fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self::Not(self.into()) } else { self }
    }

    pub fn reads(&self, is_it: &impl Fn(Field) -> bool) -> bool {
        match self {
            Self::Compare { of, .. } => of.reads(is_it),
            Self::Lookup { key, .. } => key.iter().any(|part| part.reads(is_it)),
            Self::Ipset { sides, .. } => sides.iter().any(|side| is_it(Field::Address(*side))),
            Self::All(tests) | Self::Any(tests) => tests.iter().any(|test| test.reads(is_it)),
            Self::Not(test) => test.reads(is_it),
            Self::Is(_) | Self::Chance(_) | Self::Limit | Self::Recent => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Expression {
    Field(Field),
    Constant(u128),
    Binary(Operator, Box<[Expression; 2]>),
}

impl Expression {
    pub fn with(self, operator: Operator, other: impl Into<Self>) -> Self {
        Self::Binary(operator, [self, other.into()].into())
    }

    /// How likely a random number is to fit. `None` for anything else.
    pub fn chance_of(&self, pattern: &Pattern) -> Option<f64> {
        let (&Self::Field(Field::Random { count, first }), &Pattern::Range(from, to)) = (self, pattern) else {
            return None;
        };
        let (start, end) = (u128::from(first), u128::from(first) + u128::from(count));
        Some(to.saturating_add(1).min(end).saturating_sub(from.max(start)) as f64 / f64::from(count))
    }

    pub fn reads(&self, is_it: &impl Fn(Field) -> bool) -> bool {
        match self {
            Self::Field(field) => is_it(*field),
            Self::Constant(_) => false,
            Self::Binary(_, operands) => operands.iter().any(|operand| operand.reads(is_it)),
        }
    }
}

impl From<Field> for Expression {
    fn from(field: Field) -> Self {
        Self::Field(field)
    }
}

impl From<u128> for Expression {
    fn from(number: u128) -> Self {
        Self::Constant(number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Source,
    Destination,
}

/// What a rule can read of a packet. Numbers are the kernel's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Address(Side),
    Port(Side),
    Protocol,
    Family,
    EtherType,
    TcpFlags,
    PacketType,
    Mark,
    Input,
    Output,
    /// On an IP hook a bridge's port, and on a bridge's hook the bridge.
    BridgeInput,
    BridgeOutput,
    CtState,
    CtStatus,
    CtDirection,
    CtMark,
    /// Of the connection's first packet, before any NAT.
    OriginalAddress(Side),
    OriginalPort(Side),
    /// `is_limited` asks about one device's addresses, not the node's.
    AddressType {
        side: Side,
        is_limited: bool,
    },
    /// 1 if there is a route back to the source: by the input device, unless `is_loose`.
    ReversePath {
        is_loose: bool,
    },
    /// 1 if IPVS has translated the packet.
    Ipvs,
    /// Each of so many numbers is as likely as the others.
    Random {
        count: u32,
        first: u32,
    },
    /// A header that none of the evaluator's packets has.
    Absent,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Action {
    /// It logs or counts, or changes something that no decided match can see.
    #[default]
    None,
    Accept,
    Drop,
    /// With its answer, if the rule names one.
    Reject(Option<SmolStr>),
    Return,
    Jump(SmolStr),
    Goto(SmolStr),
    SetMark(Expression),
    SetCtMark(Expression),
    Nat(Nat),
    NoTrack,
    /// It chooses a zone or a helper, after which a notrack has no effect.
    CtTemplate,
    ChangeIpset,
    /// The action is that of the element with this key. With none, the rule does not match.
    Map {
        key: Vec<Expression>,
        map: SetRef,
    },
    /// It hands the packet to a program, a socket or another device.
    Divert,
    Unknown,
}

impl Action {
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Nat {
    pub side: Side,
    pub ip: Choice<IpAddr>,
    pub port: Choice<u16>,
}

/// What NAT makes of an address or a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Choice<T> {
    Kept,
    Fixed(T),
    /// Some address of the node.
    Local,
    /// The kernel picks it from a range.
    Unknown,
}

impl Nat {
    /// `to` is `IP`, `IP:PORT` or `:PORT`, where each may be a range.
    pub fn parse(side: Side, to: &str) -> Self {
        let (ip, port) = match to.rsplit_once(':') {
            Some((ip, port)) if ip.ends_with(']') || !ip.contains(':') => (ip, port),
            _ => (to, ""),
        };
        Self { side, ip: Choice::parse(ip.trim_matches(['[', ']'])), port: Choice::parse(port) }
    }
}

impl<T: std::str::FromStr> Choice<T> {
    pub fn parse(text: &str) -> Self {
        if text.is_empty() { Self::Kept } else { text.parse().map_or(Self::Unknown, Self::Fixed) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum SetRef {
    Anonymous(Set),
    Named(SetId),
}

/// A named set, and how a rule reads its elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SetId {
    pub name: SmolStr,
    pub key: Vec<Type>,
    /// `None` for a set that is no map.
    pub data: Option<Data>,
}

/// What a map's elements hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    Verdict,
    Mark,
    CtMark,
    /// An address, and perhaps a port in place of this one's.
    Nat(Nat),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Set {
    pub elements: Vec<Element>,
    /// Whether packets add elements, so that it may have had others at another moment.
    pub is_dynamic: bool,
    /// Whether its elements expire.
    pub has_timeouts: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Element {
    /// One for each part of a concatenation. Empty for `*`, which takes what no other element does.
    pub key: Box<[Pattern]>,
    pub key_text: SmolStr,
    pub action: Action,
    pub comment: Option<Box<str>>,
}
