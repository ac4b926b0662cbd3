//! Decides the matches of a rule.

use super::{Branch, Packet, Question, Truth, branch::Memory, field::Value, ipset};
use crate::{
    Ruleset, Table,
    rule::{Element, Expression, Field, Match, Rule, Set, Test},
};

/// What a match can ask about.
#[derive(Clone, Copy)]
pub struct Context<'d, 'b> {
    pub rules: &'d Ruleset,
    pub table: &'d Table,
    pub packet: &'b Packet,
    pub memory: &'b Memory<'d>,
}

/// Matches that the packet may pass.
pub struct Applicable<'d> {
    /// Those that could not be decided.
    pub open: Vec<Question<'d>>,
    /// How likely those are to pass that are a matter of chance.
    pub chance: f64,
}

pub fn is_sure_to_match(rules: &Ruleset, table: &Table, rule: &Rule, packet: &Packet) -> bool {
    let context = Context { rules, table, packet, memory: &Memory::default() };
    rule.clauses.iter().all(|clause| context.decide(&clause.matches).is_some_and(|it| it.open.is_empty()))
}

impl<'d, 'b> Context<'d, 'b> {
    pub fn new(rules: &'d Ruleset, table: &'d Table, branch: &'b Branch<'d>) -> Self {
        Self { rules, table, packet: &branch.packet, memory: &branch.memory }
    }

    /// `None` if one of them fails.
    pub fn decide(&self, matches: &'d [Match]) -> Option<Applicable<'d>> {
        let mut applicable = Applicable { open: Vec::new(), chance: 1.0 };
        for it in matches {
            match (self.truth(&it.test), &it.test) {
                (Truth::No, _) => return None,
                (Truth::Yes, _) => {}
                (Truth::Undecided, Test::Chance(chance)) => applicable.chance *= chance,
                (Truth::Undecided, test) => match self.memory.answer(test) {
                    Some(false) => return None,
                    Some(true) => {}
                    None => applicable
                        .open
                        .push(Question { of: it, is_about_earlier_packets: self.is_about_earlier_packets(test) }),
                },
            }
        }
        Some(applicable)
    }

    fn truth(&self, test: &'d Test) -> Truth {
        match test {
            Test::Compare { of, with, is_negated } => {
                self.packet.value(of).fits(with).map_or(Truth::No, |truth| truth.negated_if(*is_negated))
            }
            Test::Lookup { key, set, is_negated } => {
                let Some(values) = self.key(key) else { return Truth::No };
                let has = |set: &Set| {
                    let is_listed = Truth::any(set.elements.iter().map(|element| element.has(&values)));
                    match (set.is_dynamic, set.has_timeouts) {
                        (true, _) => Truth::Undecided,
                        (false, true) => is_listed.min(Truth::Undecided),
                        (false, false) => is_listed,
                    }
                };
                self.table.set(set).map_or(Truth::Undecided, has).negated_if(*is_negated)
            }
            Test::Ipset { .. } if self.memory.has_changed_ipsets => Truth::Undecided,
            Test::Ipset { name, sides } => ipset::contains(&self.rules.ipsets, name, sides, self.packet),
            Test::All(tests) => Truth::all(tests.iter().map(|test| self.truth(test))),
            Test::Any(tests) => Truth::any(tests.iter().map(|test| self.truth(test))),
            Test::Not(test) => !self.truth(test),
            Test::Is(truth) => *truth,
            Test::Chance(chance) => (*chance <= 0.0 || *chance >= 1.0).then_some(*chance > 0.0).into(),
            Test::Limit | Test::Recent => Truth::Undecided,
        }
    }

    /// `None` if the packet lacks a part of it.
    pub fn key(&self, key: &[Expression]) -> Option<Vec<Value<'b>>> {
        key.iter().map(|part| Some(self.packet.value(part)).filter(|value| !matches!(value, Value::Missing))).collect()
    }

    fn is_about_earlier_packets(&self, test: &'d Test) -> bool {
        match test {
            Test::Lookup { set, .. } => self.table.set(set).is_some_and(|set| set.is_dynamic),
            test => matches!(test, Test::Limit | Test::Recent),
        }
    }
}

impl Element {
    pub(super) fn has(&self, key: &[Value]) -> Truth {
        Truth::all(self.key.iter().zip(key).map(|(pattern, value)| value.fits(pattern).unwrap_or(Truth::No)))
    }
}

impl<'d> Memory<'d> {
    /// Keeps an assumption about an address, a port or a device, so that asking again gets the same answer.
    pub(super) fn remember(&mut self, test: &'d Test, is_true: bool) {
        let may_change = |field| {
            !matches!(
                field,
                Field::Address(_) | Field::Port(_) | Field::Input | Field::Output | Field::OriginalAddress(_)
            )
        };
        if matches!(test, Test::Compare { .. } | Test::Lookup { .. }) && !test.reads(&may_change) {
            self.answers.push((test, is_true));
        }
    }

    fn answer(&self, test: &Test) -> Option<bool> {
        self.answers.iter().find_map(|&(asked, is_true)| match (asked, test) {
            (Test::Compare { of, with, is_negated: was }, Test::Compare { of: this, with: that, is_negated })
                if (of, with) == (this, that) =>
            {
                Some(is_true == (was == is_negated))
            }
            // Sets of one name in two tables are two sets.
            _ => std::ptr::eq(asked, test).then_some(is_true),
        })
    }
}
