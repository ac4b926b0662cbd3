//! Finds the deciding rule where no trace shows it. A rule is named only if nothing else that the
//! node's rules hold fits what the kernel was seen to do.

use model::{
    event::Place,
    facts::evaluation::{Evaluation, Finding},
    net::Hook,
    report::Direction,
};

use super::{case::Case, decision::Decision, format_1, hook_query};
use crate::{attempt::PacketDrop, diagnose::ipvs};

/// All that can have stopped a packet.
#[derive(Clone, Default)]
pub struct Suspects<'a> {
    pub all: Vec<Suspect<'a>>,
    /// In words, what else could have.
    pub gaps: Vec<String>,
    /// Whether the rules could not be evaluated.
    pub is_blind: bool,
    /// In words, the rules that fit, but whose counters show that they dropped nothing.
    pub cleared: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Suspect<'a> {
    pub finding: &'a Finding,
    /// `None` for a chain of a device or a bridge.
    pub hook: Option<Hook>,
}

impl<'a> Suspects<'a> {
    pub fn names(&self) -> Vec<String> {
        self.all.iter().map(|suspect| Decision::inferred(suspect.finding).name()).chain(self.gaps.clone()).collect()
    }

    /// The suspect that is this rule.
    pub fn find(&self, rule: &Decision) -> Option<Suspect<'a>> {
        let place = rule.excerpt.map(|excerpt| (&excerpt.chain, excerpt.position))?;
        self.all.iter().copied().find(|it| (&it.finding.excerpt.chain, it.finding.excerpt.position) == place)
    }

    fn add(&mut self, evaluation: Option<&'a Evaluation>, hook: Option<Hook>) {
        let Some(evaluation) = evaluation else { return self.is_blind = true };
        for finding in &evaluation.findings {
            // A bridge's last chain is on the way in and on the way out.
            if hook.is_some() || self.all.iter().all(|known| known.finding.excerpt != finding.excerpt) {
                self.all.push(Suspect { finding, hook });
            }
        }
        self.gaps.extend(evaluation.gaps.clone());
    }
}

pub fn find_suspects<'a>(case: &Case<'a>, dropped: PacketDrop) -> Suspects<'a> {
    let mut suspects = Suspects::default();
    if hook_query::kind(&dropped.seen).is_none() {
        return suspects;
    }
    for hook in places(case, dropped).into_iter().flatten() {
        suspects.add(hook_query::evaluate_drop(case, dropped, hook), Some(hook));
    }
    match format_1::applies(case) {
        true => format_1::add_native_suspects(case, dropped, &mut suspects),
        false => link_sides(case, dropped)
            .iter()
            .for_each(|side| suspects.add(hook_query::evaluate_link_drop(case, dropped, *side), None)),
    }
    suspects.gaps.dedup();
    suspects
}

/// Whether a device's or a bridge's chains can have dropped the packet: PREROUTING stands for those on the way in,
/// and POSTROUTING for those on the way out.
fn link_sides(case: &Case, dropped: PacketDrop) -> &'static [Hook] {
    match (dropped.before.map(|before| &before.place), case.sees_hooks()) {
        _ if dropped.hook().is_some() => &[],
        (Some(Place::Received), false) => &[Hook::Prerouting, Hook::Postrouting],
        (Some(Place::Received | Place::Passed(Hook::Prerouting | Hook::Forward)), true) => &[Hook::Prerouting],
        (Some(Place::Passed(Hook::Input | Hook::Output)), _) => &[],
        _ => &[Hook::Postrouting],
    }
}

/// The hooks on which the packet can have been dropped; `None` stands for a device's ingress.
pub fn places(case: &Case, dropped: PacketDrop) -> Vec<Option<Hook>> {
    let arrival = dropped.before.filter(|before| before.place == Place::Received);
    if case.sees_hooks() {
        return Vec::from_iter(dropped.hook().map(Some).or(arrival.map(|_| None)));
    }
    let Some(arrival) = arrival else { return vec![Some(Hook::Output), Some(Hook::Postrouting)] };
    let to = dropped.seen.outermost().destination;
    if dropped.direction() == Direction::Request && case.is_local(to.ip) != Some(true) && ipvs::balancer(case).is_some()
    {
        return vec![Some(Hook::Output), Some(Hook::Postrouting)];
    }
    // A reply's SNAT is undone at the end of PREROUTING, where a SYN gets its DNAT.
    let is_unchanged = arrival.outermost().destination == to;
    let early = [None, Some(Hook::Prerouting)].into_iter().filter(|_| is_unchanged);
    let late: &[Hook] = match case.is_local(to.ip) {
        Some(true) => &[Hook::Input],
        Some(false) => &[Hook::Forward, Hook::Postrouting],
        None => &[Hook::Input, Hook::Forward, Hook::Postrouting],
    };
    early.chain(late.iter().copied().map(Some)).collect()
}

pub fn infer_translation<'a>(case: &Case<'a>) -> Option<Decision<'a>> {
    let evaluation = hook_query::evaluate_dnat(
        case,
        case.transmission.dnat.filter(|_| !case.sees_hooks() || !case.has_met_old_entry())?,
    )?;
    let [only] = &evaluation.findings[..] else { return None };
    let decision = Decision::inferred(only);
    // A change of mode can leave behind rules that lead to the same endpoints.
    let is_left_over = decision.is_kube_proxys() && format_1::is_in_nftables_mode(case);
    (evaluation.gaps.is_empty() && !is_left_over).then_some(decision)
}
