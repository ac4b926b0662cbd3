//! Reads a packet's fields, any of which may be known only in part.

use std::net::IpAddr;

use model::net::Family;

use super::{AddressType, Connection, Device, End, Ip, Kind, MarkBits, Packet, Stage, Tracking, Truth};
use crate::rule::{Expression, Field, Operator, Pattern, Side, ct, from_number, to_number};

const RTN_UNICAST: u128 = 1;
const RTN_LOCAL: u128 = 2;

#[derive(Clone, Copy, Debug)]
pub enum Value<'p> {
    /// `value` is zero in every unknown bit.
    Bits {
        value: u128,
        unknown: u128,
    },
    Either(u128, u128),
    /// See [`Ip::Routable`].
    Routable(Family),
    Device(&'p Device),
    /// The packet has no such field.
    Missing,
    /// It may be missing too.
    Unknown,
}

impl From<u128> for Value<'_> {
    fn from(value: u128) -> Self {
        Self::Bits { value, unknown: 0 }
    }
}

impl From<MarkBits> for Value<'_> {
    fn from(mark: MarkBits) -> Self {
        Self::Bits { value: mark.value.into(), unknown: mark.unknown.into() }
    }
}

impl From<Truth> for Value<'_> {
    fn from(truth: Truth) -> Self {
        Self::Bits { value: (truth == Truth::Yes).into(), unknown: (truth == Truth::Undecided).into() }
    }
}

impl Packet {
    pub(super) fn end(&self, side: Side) -> End {
        if side == Side::Source { self.source } else { self.destination }
    }

    pub(super) fn value(&self, expression: &Expression) -> Value<'_> {
        match expression {
            Expression::Field(field) => self.field(*field),
            Expression::Constant(number) => (*number).into(),
            Expression::Binary(operator, operands) => {
                self.value(&operands[0]).with(*operator, self.value(&operands[1]))
            }
        }
    }

    fn field(&self, field: Field) -> Value<'_> {
        let is_ipv4 = self.family == Family::Ipv4;
        let of_entry = |read: &dyn Fn(&Connection) -> Value<'static>| match &self.tracking {
            Tracking::Tracked(connection) => read(connection),
            Tracking::Untracked | Tracking::Invalid => Value::Missing,
            Tracking::Unknown => Value::Unknown,
        };
        let first =
            |connection: &Connection, side| if side == Side::Source { connection.client } else { connection.server };
        match field {
            Field::Address(side) => Value::of_ip(self.end(side).ip, self.family),
            // A rule that reads a port of IPIP or ICMP gets some other bytes.
            Field::Port(side) => Value::of_port(self.end(side).port.filter(|_| self.kind.has_ports())),
            Field::Protocol => u128::from(self.kind.protocol(self.family)).into(),
            Field::Family => u128::from(self.family.number()).into(),
            Field::EtherType => if is_ipv4 { 0x800 } else { 0x86dd }.into(),
            // It may have PSH and FIN too.
            Field::TcpFlags if matches!(self.kind, Kind::Segment | Kind::ServerSegment) => {
                Value::Bits { value: 0x10, unknown: 0xc9 }
            }
            // Either end may ask for ECN, with the two highest bits.
            Field::TcpFlags => Value::Bits { value: if self.kind == Kind::Syn { 0x02 } else { 0x12 }, unknown: 0xc0 },
            Field::PacketType => 0.into(),
            Field::Mark => self.mark.into(),
            Field::Input => Value::Device(&self.input),
            Field::Output => Value::Device(&self.output),
            Field::BridgeInput => Value::Device(&self.bridge_input),
            Field::BridgeOutput => Value::Device(&self.bridge_output),
            Field::CtState => match self.tracking {
                Tracking::Tracked(Connection { stage: Stage::New, .. }) => ct::NEW.into(),
                Tracking::Tracked(Connection { stage: Stage::Repeated, .. }) => Value::Either(ct::NEW, ct::ESTABLISHED),
                Tracking::Tracked(Connection { stage: Stage::Established | Stage::Reply, .. }) => {
                    ct::ESTABLISHED.into()
                }
                Tracking::Tracked(Connection { stage: Stage::Related, .. }) => ct::RELATED.into(),
                Tracking::Untracked => ct::UNTRACKED.into(),
                Tracking::Invalid => ct::INVALID.into(),
                Tracking::Unknown => Value::Unknown,
            },
            Field::CtStatus => of_entry(&status),
            Field::CtDirection => of_entry(&|connection| Truth::from(connection.stage == Stage::Reply).into()),
            Field::CtMark => of_entry(&|connection| connection.mark.into()),
            Field::OriginalAddress(side) => of_entry(&|it| Value::of_ip(first(it, side).ip, self.family)),
            Field::OriginalPort(side) => of_entry(&|it| Value::of_port(first(it, side).port)),
            Field::AddressType { side, is_limited } => match self.end(side).address_type {
                Some(AddressType::Remote) => RTN_UNICAST.into(),
                Some(AddressType::Local) if !is_limited => RTN_LOCAL.into(),
                _ => Value::Either(RTN_UNICAST, RTN_LOCAL),
            },
            Field::ReversePath { is_loose: true } => self.has_reverse_path.max(Truth::Undecided).into(),
            Field::ReversePath { is_loose: false } => self.has_reverse_path.into(),
            Field::Ipvs => self.is_from_ipvs.into(),
            Field::Absent => Value::Missing,
            Field::Random { .. } | Field::Unknown => Value::Unknown,
        }
    }
}

fn status(connection: &Connection) -> Value<'static> {
    let bits = |wanted| {
        let translations = [(connection.dnat, ct::DNAT), (connection.snat, ct::SNAT)].into_iter();
        translations.filter(|(it, _)| it.is_changed() == wanted).map(|(_, bit)| bit).sum::<u128>()
    };
    let others = u128::from(u32::MAX) & !(ct::EXPECTED | ct::DNAT | ct::SNAT);
    Value::Bits { value: bits(Truth::Yes), unknown: bits(Truth::Undecided) | others }
}

impl Value<'_> {
    pub fn of_ip(ip: Ip, family: Family) -> Self {
        match (ip, family) {
            (Ip::Is(ip), _) => to_number(ip).into(),
            (Ip::Routable, _) => Self::Routable(family),
            (Ip::Unknown, Family::Ipv4) => Self::Bits { value: to_number([0; 4].into()), unknown: u32::MAX.into() },
            (Ip::Unknown, Family::Ipv6) => Self::Bits { value: 0, unknown: u128::MAX },
        }
    }

    fn of_port(port: Option<u16>) -> Self {
        port.map_or(Self::Bits { value: 0, unknown: u16::MAX.into() }, |port| u128::from(port).into())
    }

    /// `None` if it is missing.
    pub fn mark(self) -> Option<MarkBits> {
        match self.bits() {
            Self::Bits { value, unknown } => Some(MarkBits { value: value as u32, unknown: unknown as u32 }),
            Self::Missing => None,
            _ => Some(MarkBits::UNKNOWN),
        }
    }

    fn bits(self) -> Self {
        match self {
            Self::Either(one, other) => Self::Bits { value: one & other, unknown: one ^ other },
            Self::Routable(family) => Self::of_ip(Ip::Unknown, family),
            Self::Device(_) => Self::Unknown,
            other => other,
        }
    }

    fn with(self, operator: Operator, other: Self) -> Self {
        let apply = |one: u128, other: u128| match operator {
            Operator::And => one & other,
            Operator::Or => one | other,
            Operator::Xor => one ^ other,
        };
        if let (Self::Either(one, two), Self::Bits { value, unknown: 0 }) = (self, other) {
            return Self::Either(apply(one, value), apply(two, value));
        }
        match (self.bits(), other.bits()) {
            (Self::Missing, _) | (_, Self::Missing) => Self::Missing,
            (Self::Bits { value: left, unknown: of_left }, Self::Bits { value: right, unknown: of_right }) => {
                let unknown = match operator {
                    Operator::Xor => of_left | of_right,
                    _ => apply(left | of_left, right | of_right) ^ apply(left, right),
                };
                Self::Bits { value: apply(left, right) & !unknown, unknown }
            }
            _ => Self::Unknown,
        }
    }

    /// `None` if it is missing.
    pub fn fits(self, pattern: &Pattern) -> Option<Truth> {
        Some(match (self, pattern) {
            (Self::Missing, _) => return None,
            (Self::Device(device), _) => device.fits(pattern),
            (Self::Bits { value, unknown }, &Pattern::Range(first, last)) => {
                let differs = first == last && (value ^ first) & !unknown != 0;
                match (value, value | unknown) {
                    (least, greatest) if differs || greatest < first || last < least => Truth::No,
                    (least, greatest) if first <= least && greatest <= last => Truth::Yes,
                    _ => Truth::Undecided,
                }
            }
            (Self::Either(one, other), &Pattern::Range(first, last)) => {
                let [one, other] = [one, other].map(|it| (first..=last).contains(&it));
                (one == other).then_some(one).into()
            }
            // These ranges lie far apart, so a range whose two ends are in the same one is inside it.
            (Self::Routable(_), &Pattern::Range(first, last))
                if scope(from_number(first)).is_some_and(|one| scope(from_number(last)) == Some(one)) =>
            {
                Truth::No
            }
            (Self::Routable(_), _) => return self.bits().fits(pattern),
            _ => Truth::Undecided,
        })
    }
}

#[derive(PartialEq)]
enum Scope {
    Loopback,
    LinkLocal,
    Multicast,
    Broadcast,
}

fn scope(ip: IpAddr) -> Option<Scope> {
    match ip {
        _ if ip.is_loopback() => Some(Scope::Loopback),
        _ if ip.is_multicast() => Some(Scope::Multicast),
        IpAddr::V4(ip) if ip.is_broadcast() => Some(Scope::Broadcast),
        IpAddr::V4(ip) => ip.is_link_local().then_some(Scope::LinkLocal),
        IpAddr::V6(ip) => ip.is_unicast_link_local().then_some(Scope::LinkLocal),
    }
}
