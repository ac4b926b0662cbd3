//! Reduces a rule to the parts that say what it is for.

use std::ops::RangeInclusive;

use model::{facts::rules, net::Address};

use super::{Action, Choice, Expression, Field, Nat, Pattern, Rule, SetRef, Side, Test};
use crate::Truth;

impl Rule {
    pub fn summary(&self) -> rules::Rule {
        let verdict_map = self.actions().find_map(|action| match action {
            Action::Map { map: SetRef::Named(id), .. } => Some(id.name.clone()),
            _ => None,
        });
        let mut summary = rules::Rule {
            handle: self.handle,
            comment: self.comment.as_deref().map(Into::into),
            action: self.actions().map(Action::summary).rfind(|it| *it != rules::Action::Other).unwrap_or_default(),
            is_unconditional: self.matches().all(|it| it.test == Test::Is(Truth::Yes)),
            verdict_map,
            ..rules::Rule::default()
        };
        for it in self.matches() {
            summary.ports.extend(it.test.destination_ports());
            let Test::Compare { of: Expression::Field(field), with, is_negated } = &it.test else { continue };
            match (field, is_negated) {
                (Field::Protocol, false) => summary.protocol = with.exact().and_then(|it| it.try_into().ok()),
                (Field::Address(Side::Destination), false) => summary.destination = with.network(),
                (Field::Address(Side::Destination), true) => summary.excluded_destination = with.network(),
                _ => {}
            }
        }
        summary
    }
}

impl Test {
    fn destination_ports(&self) -> Vec<RangeInclusive<u16>> {
        const PORT: Expression = Expression::Field(Field::Port(Side::Destination));
        let range = |pattern: &Pattern| match *pattern {
            Pattern::Range(first, last) => Some(first.try_into().ok()?..=last.try_into().unwrap_or(u16::MAX)),
            _ => None,
        };
        match self {
            Self::Compare { of: PORT, with, is_negated: false } => Vec::from_iter(range(with)),
            Self::Lookup { key, set: SetRef::Anonymous(set), is_negated: false } if key[..] == [PORT] => {
                set.elements.iter().filter_map(|element| range(element.key.first()?)).collect()
            }
            Self::Any(tests) | Self::All(tests) => tests.iter().flat_map(Self::destination_ports).collect(),
            _ => Vec::new(),
        }
    }
}

impl Action {
    pub fn summary(&self) -> rules::Action {
        match self {
            Self::Accept => rules::Action::Accept,
            Self::Drop => rules::Action::Drop,
            Self::Reject(_) => rules::Action::Reject,
            Self::Return => rules::Action::Return,
            Self::Jump(chain) | Self::Goto(chain) => rules::Action::Jump(chain.clone()),
            Self::Nat(Nat { side: Side::Source, .. }) => rules::Action::Snat,
            Self::Nat(nat) => rules::Action::Dnat(nat.address()),
            Self::Map { map: SetRef::Anonymous(map), .. } => match map.elements.first().map(|it| it.action.summary()) {
                Some(rules::Action::Dnat(only)) => rules::Action::Dnat(only.filter(|_| map.elements.len() == 1)),
                _ => rules::Action::Other,
            },
            Self::NoTrack => rules::Action::NoTrack,
            Self::SetMark(_) => rules::Action::SetMark,
            Self::Divert => rules::Action::Divert,
            _ => rules::Action::Other,
        }
    }
}

impl Nat {
    /// `None` unless it is one fixed address and port.
    pub fn address(&self) -> Option<Address> {
        if let (Choice::Fixed(ip), Choice::Fixed(port)) = (self.ip, self.port) {
            Some(Address { ip, port })
        } else {
            None
        }
    }
}
