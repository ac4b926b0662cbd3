//! Finds the deciding rule where no trace shows it. A rule is named only if nothing else that the
//! node's rules hold fits what the kernel was seen to do.

use model::{
    event::{Conntrack, Place},
    facts::{
        evaluation::{Finding, Hazard, NearMiss, Quote},
        rules::{Action, Backend, Treatment},
    },
    net::Hook,
    report::Direction,
};

use super::{
    case::Case,
    decision::{Basis, Decision},
    hook_query,
};
use crate::attempt::PacketDrop;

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

impl<'a> Case<'a> {
    pub fn find_suspects(&self, dropped: PacketDrop) -> Suspects<'a> {
        let mut suspects = Suspects::default();
        let (Some(kind), outer) = (hook_query::kind(&dropped.seen), dropped.seen.outermost()) else { return suspects };
        let is_rejected = dropped.direction() == Direction::Request && self.transmission.reply_packet().is_some();
        let ports = dropped.before.iter().map(|before| before.outermost()).chain([outer]).map(|it| it.destination.port);
        let ports: Vec<u16> = ports.collect();
        for place in self.places(dropped) {
            if let Some(hook) = place {
                match self.evaluate_drop(dropped, hook) {
                    Some(evaluation) => {
                        suspects.findings.extend(&evaluation.findings);
                        suspects.gaps.extend(evaluation.gaps.clone());
                    }
                    None => suspects.is_blind = true,
                }
            }
            let Some(hazards) = self.facts.hazards((outer.source.family(), place)) else {
                suspects.gaps.push("a native nftables rule that could not be read".into());
                continue;
            };
            for hazard in hazards.iter().filter(|hazard| hazard.may_apply(kind.protocol(), &ports)) {
                suspects.add_native(hazard, is_rejected);
            }
        }
        suspects
            .gaps
            .extend(self.may_be_stopped_by_proxy(dropped).then(|| "a rule of kube-proxy's nftables table".into()));
        suspects.gaps.dedup();
        suspects
    }

    /// The hooks on which the packet can have been dropped; `None` stands for a device's ingress.
    pub fn places(&self, dropped: PacketDrop) -> Vec<Option<Hook>> {
        let arrival = dropped.before.filter(|before| before.place == Place::Received);
        if self.start.setup.hooks {
            return Vec::from_iter(dropped.hook().map(Some).or(arrival.map(|_| None)));
        }
        let Some(arrival) = arrival else { return vec![Some(Hook::Output), Some(Hook::Postrouting)] };
        let to = dropped.seen.outermost().destination;
        if dropped.direction() == Direction::Request && !self.is_local(to.ip) && self.balancer().is_some() {
            return vec![Some(Hook::Output), Some(Hook::Postrouting)];
        }
        // A reply's SNAT is undone at the end of PREROUTING, where a SYN gets its DNAT.
        let is_unchanged = arrival.outermost().destination == to;
        let early = [None, Some(Hook::Prerouting)].into_iter().filter(|_| is_unchanged);
        let late: &[Hook] = if self.is_local(to.ip) { &[Hook::Input] } else { &[Hook::Forward, Hook::Postrouting] };
        early.chain(late.iter().copied().map(Some)).collect()
    }

    /// Its table stops invalid packets, and SYNs to a Service that it does not translate.
    fn may_be_stopped_by_proxy(&self, dropped: PacketDrop) -> bool {
        let is_before_hooks = self.start.setup.hooks && dropped.hook().is_none();
        if is_before_hooks || self.start.setup.proxy_mode != Some(Backend::Nftables.to_string()) {
            return false;
        }
        let is_untranslated = self.transmission.dnat.is_none()
            && dropped.seen.tunnel.is_none()
            && dropped.direction() == Direction::Request;
        dropped.seen.conntrack == Conntrack::None && dropped.hook().is_none_or(|hook| hook == Hook::Forward)
            || is_untranslated
                && self.facts.proxy(self.destination()).is_none_or(|rules| {
                    let mut entries = rules.iter().flat_map(|rules| &rules.entries);
                    entries.any(|entry| entry.ip.is_some() || entry.treatment != Treatment::Translate)
                })
    }

    pub fn infer_translation(&self) -> Option<Decision<'a>> {
        let evaluation = self
            .evaluate_dnat(self.transmission.dnat.filter(|_| !self.start.setup.hooks || !self.has_met_old_entry())?)?;
        let [only] = &evaluation.findings[..] else { return None };
        let decision = Decision::inferred(only);
        // A change of mode can leave behind rules that lead to the same endpoints.
        let is_left_over =
            decision.is_kube_proxys() && self.start.setup.proxy_mode == Some(Backend::Nftables.to_string());
        (evaluation.gaps.is_empty() && !is_left_over).then_some(decision)
    }

    fn may_have_been_marked(&self) -> bool {
        let port = self.intent.as_ref().and_then(|intent| intent.port);
        self.transmission.dnat.is_some() && !port.is_some_and(|port| port.is_external_policy_local)
    }

    /// A trace shows only the rules that matched, so this asks the evaluator even about a traced verdict.
    /// The outer `None` means that the evaluator could not say.
    pub fn near_miss(&self, dropped: PacketDrop, verdict: &Decision<'a>) -> Option<Option<NearMiss<Quote>>> {
        let is_in_forward = verdict.base_chain() == Hook::Forward.name() && verdict.id.chain.table.name == "filter";
        let is_for_service = self.intent.is_some() || self.transmission.dnat.is_some();
        if !is_in_forward || verdict.backend() == Backend::Nftables || !is_for_service || dropped.seen.tunnel.is_some()
        {
            return Some(None);
        }
        let miss = match verdict.basis {
            Basis::Text | Basis::Counter => verdict.near_miss,
            Basis::Trace | Basis::PolicyCounter => {
                let mut findings = self.evaluate_drop(dropped, Hook::Forward)?.findings.iter();
                let place = verdict.excerpt.map(|excerpt| (&excerpt.chain, excerpt.position));
                let same = findings.find(|finding| Some((&finding.excerpt.chain, finding.excerpt.position)) == place);
                same.and_then(|finding| finding.near_miss.as_ref())
            }
        };
        Some(miss.and_then(|miss| match miss {
            // kube-proxy never marks a reply.
            NearMiss::MarkNeverSet { .. } if dropped.direction() == Direction::Reply => None,
            // The evaluator sees one hook and only iptables, but the probes saw the mark all along the way.
            &NearMiss::MarkNeverSet { mark, .. }
                if self.transmission.request.bare().any(|seen| seen.mark.0 & mark.0 != 0) =>
            {
                Some(NearMiss::MarkOverwritten { mark, by: None })
            }
            NearMiss::MarkNeverSet { accept, mark } if !self.start.setup.hooks && self.may_have_been_marked() => {
                let was_marked = self.transmission.hits.iter().any(|hit| hit.chain == "KUBE-MARK-MASQ");
                Some(match was_marked {
                    true => NearMiss::MarkOverwritten { mark: *mark, by: None },
                    false => NearMiss::MarkMissing { accept: accept.clone(), mark: *mark },
                })
            }
            miss => Some(miss.clone()),
        }))
    }
}
