//! Finds the deciding rule where no trace shows it. A rule is named only if nothing else that the
//! node's rules hold fits what the kernel was seen to do.

use model::{
    event::{Conntrack, Place},
    facts::{
        evaluation::{Finding, Hazard},
        rules::{Action, Backend, Treatment},
    },
    net::Hook,
    report::Direction,
};

use super::{case::Case, decision::Decision, hook_query};
use crate::{attempt::PacketDrop, diagnose::ipvs};

/// All that can have stopped a packet.
#[derive(Default)]
pub struct Suspects<'a> {
    pub findings: Vec<&'a Finding>,
    /// In words, what else could have.
    pub gaps: Vec<String>,
    /// Whether the iptables rules could not be evaluated, as on a node without `iptables-save`.
    pub is_blind: bool,
    /// In words, the one rule that fits, if its counter shows that it dropped nothing.
    pub cleared: Option<String>,
}

impl<'a> Suspects<'a> {
    pub fn only(&self) -> Option<Decision<'a>> {
        match self.findings[..] {
            [only] if self.gaps.is_empty() && !self.is_blind => Some(Decision::inferred(only)),
            _ => None,
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.findings.iter().map(|finding| Decision::inferred(finding).name()).chain(self.gaps.clone()).collect()
    }

    fn add_native(&mut self, hazard: &'a Hazard, is_rejected: bool) {
        match hazard.action {
            Action::Reject => self.findings.push(&hazard.finding),
            Action::Drop if !is_rejected => self.findings.push(&hazard.finding),
            Action::Divert => {
                self.gaps.push(format!("whatever {} hands it to", Decision::inferred(&hazard.finding).name()))
            }
            _ => {}
        }
    }
}

pub fn find_suspects<'a>(case: &Case<'a>, dropped: PacketDrop) -> Suspects<'a> {
    let mut suspects = Suspects::default();
    let (Some(kind), outer) = (hook_query::kind(&dropped.seen), dropped.seen.outermost()) else { return suspects };
    let is_rejected = dropped.direction() == Direction::Request && case.transmission.reply_packet().is_some();
    let ports = dropped.before.iter().map(|before| before.outermost()).chain([outer]).map(|it| it.destination.port);
    let ports: Vec<u16> = ports.collect();
    for place in places(case, dropped) {
        if let Some(hook) = place {
            match hook_query::evaluate_drop(case, dropped, hook) {
                Some(evaluation) => {
                    suspects.findings.extend(&evaluation.findings);
                    suspects.gaps.extend(evaluation.gaps.clone());
                }
                None => suspects.is_blind = true,
            }
        }
        let Some(hazards) = case.facts.hazards((outer.source.family(), place)).known() else {
            suspects.gaps.push("a native nftables rule that could not be read".into());
            continue;
        };
        for hazard in hazards.iter().filter(|hazard| hazard.may_apply(kind.protocol(), &ports)) {
            suspects.add_native(hazard, is_rejected);
        }
    }
    suspects
        .gaps
        .extend(may_be_stopped_by_proxy(case, dropped).then(|| "a rule of kube-proxy's nftables table".into()));
    suspects.gaps.dedup();
    suspects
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

/// Its table stops invalid packets, and SYNs to a Service that it does not translate.
fn may_be_stopped_by_proxy(case: &Case, dropped: PacketDrop) -> bool {
    let is_before_hooks = case.sees_hooks() && dropped.hook().is_none();
    if is_before_hooks || case.start.setup.proxy_mode != Some(Backend::Nftables.to_string()) {
        return false;
    }
    let is_untranslated =
        case.transmission.dnat.is_none() && dropped.seen.tunnel.is_none() && dropped.direction() == Direction::Request;
    dropped.seen.conntrack == Conntrack::None && dropped.hook().is_none_or(|hook| hook == Hook::Forward)
        || is_untranslated
            && case.facts.proxy(case.destination()).known().is_none_or(|rules| {
                let mut entries = rules.iter().flat_map(|rules| &rules.entries);
                entries.any(|entry| entry.ip.is_some() || entry.treatment != Treatment::Translate)
            })
}

pub fn infer_translation<'a>(case: &Case<'a>) -> Option<Decision<'a>> {
    let evaluation = hook_query::evaluate_dnat(
        case,
        case.transmission.dnat.filter(|_| !case.sees_hooks() || !case.has_met_old_entry())?,
    )?;
    let [only] = &evaluation.findings[..] else { return None };
    let decision = Decision::inferred(only);
    // A change of mode can leave behind rules that lead to the same endpoints.
    let is_left_over = decision.is_kube_proxys() && case.start.setup.proxy_mode == Some(Backend::Nftables.to_string());
    (evaluation.gaps.is_empty() && !is_left_over).then_some(decision)
}
