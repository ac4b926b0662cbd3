//! The rule, or chain policy, that decided something for a packet.

use model::{
    event::{RuleHit, TracedPacket, Verdict},
    facts::{
        Facts, Reading,
        counter::RulePlace,
        evaluation::Finding,
        rules::{Action, Backend, ChainId, Excerpt, Rule, RuleId},
    },
    net::Family,
    report,
};
use rules::owner::{Owner, Stop, kube_proxy};
use smol_str::SmolStr;

use super::case::Case;
use crate::attempt::PacketDrop;

#[derive(Clone)]
pub struct Decision<'a> {
    pub id: RuleId,
    /// The base chain by which the packet came, and then each chain in which a rule matched.
    pub trail: Vec<SmolStr>,
    /// `None` if the rule could not be read, or is gone.
    pub excerpt: Option<&'a Excerpt>,
    /// The excerpt's text. An old recording has it apart.
    pub texts: &'a [(usize, String)],
    /// What the evaluator says of it, if that is how it was found.
    pub finding: Option<&'a Finding>,
    pub owner: Option<&'static Owner>,
    pub basis: Basis,
}

/// How it is known which rule decided.
#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    Trace,
    /// No other rule fits the drop, and this one's counter rose.
    Counter,
    /// No other rule fits.
    Text,
    /// Nothing else is known to have dropped, and this policy's counter rose. The rules could not be read.
    PolicyCounter,
    /// No packet was sent, and the rules lead there.
    Prediction,
}

impl<'a> Decision<'a> {
    /// The traced rule that dropped the packet.
    pub fn for_drop(dropped: PacketDrop, hits: &'a [RuleHit], facts: Facts<'a>) -> Option<Self> {
        let packet = TracedPacket::of(dropped.seen.event).filter(|_| dropped.is_on_node())?;
        let index = hits.iter().position(|hit| hit.verdict == Verdict::Drop && hit.packet == packet)?;
        Some(Self::traced(hits, index, facts))
    }

    /// The first traced rule for the SYN that `is_candidate` admits, and whose action is the wanted one.
    pub fn for_syn(
        hits: &'a [RuleHit],
        facts: Facts<'a>,
        is_candidate: impl Fn(&RuleHit) -> bool,
        is_wanted: impl Fn(&Action) -> bool,
    ) -> Option<Self> {
        let is_syn_rule = |hit: &RuleHit| hit.handle.is_some() && matches!(hit.packet, TracedPacket::Syn { .. });
        let candidates = hits.iter().enumerate().filter(|(_, hit)| is_syn_rule(hit) && is_candidate(hit));
        candidates.map(|(index, _)| Self::traced(hits, index, facts)).find(|decision| match decision.summary() {
            Some(rule) => is_wanted(&rule.action),
            // A sync may have replaced the rule since, but an endpoint's chain does nothing else.
            None => is_wanted(&Action::Dnat(None)) && decision.is_kube_proxys(),
        })
    }

    fn traced(hits: &'a [RuleHit], index: usize, facts: Facts<'a>) -> Self {
        let hit = &hits[index];
        let is_same_run = |earlier: &&RuleHit| {
            (earlier.packet, &earlier.table, &earlier.base_chain) == (hit.packet, &hit.table, &hit.base_chain)
        };
        let run =
            hits[..index].iter().rev().filter(is_same_run).take_while(|earlier| earlier.verdict == Verdict::Continue);
        let latest_first: Vec<_> = [hit].into_iter().chain(run).map(|hit| &hit.chain).collect();
        let mut trail = vec![hit.base_chain.clone()];
        for chain in latest_first.into_iter().rev() {
            // Back in a chain that it has been in, the packet has returned from those after it.
            trail.truncate(trail.iter().position(|earlier| earlier == chain).unwrap_or(trail.len()));
            trail.push(chain.clone());
        }
        let id = RuleId { chain: hit.table.chain(&hit.chain), handle: hit.handle };
        let (excerpt, texts) = match facts.traced_rule(id.clone()) {
            Reading::Known(Some(finding)) => (Some(&finding.excerpt), &finding.texts[..]),
            Reading::Known(None) | Reading::Pending => (None, &[][..]),
            Reading::Unreadable => (facts.rule(id.clone()).known().and_then(Option::as_ref), &[][..]),
        };
        // A table that is loaded again gives the same handles to other rules.
        let excerpt = excerpt.filter(|excerpt| excerpt.since.is_none_or(|since| since <= hit.time));
        let texts = if excerpt.is_some() { texts } else { &[] };
        Self { owner: Owner::of(&id.chain), id, trail, excerpt, texts, finding: None, basis: Basis::Trace }
    }

    /// A rule that was found by reading the rules, with no trace to show it.
    pub fn inferred(finding: &'a Finding) -> Self {
        let Finding { excerpt, texts, trail, .. } = finding;
        Self {
            id: RuleId { chain: excerpt.chain.clone(), handle: excerpt.rule().and_then(|rule| rule.handle) },
            trail: trail.clone(),
            excerpt: Some(excerpt),
            texts,
            finding: Some(finding),
            owner: Owner::of(&excerpt.chain),
            basis: Basis::Text,
        }
    }

    pub fn with_owner(self, owner: Option<&'static Owner>) -> Self {
        Self { owner, ..self }
    }

    pub fn predicted(finding: &'a Finding) -> Self {
        Self { basis: Basis::Prediction, ..Self::inferred(finding) }
    }

    pub fn confirmed_by_counter(self) -> Self {
        Self { basis: Basis::Counter, ..self }
    }

    pub fn is_traced(&self) -> bool {
        self.basis == Basis::Trace
    }

    pub fn is_observed(&self) -> bool {
        matches!(self.basis, Basis::Trace | Basis::Counter)
    }

    /// A base chain's policy, where the rules could not be evaluated.
    pub fn policy(chain: ChainId, facts: Facts<'a>) -> Self {
        let (trail, id) = (vec![chain.name.clone()], RuleId { chain, handle: None });
        let excerpt = facts.rule(id.clone()).known().and_then(Option::as_ref);
        Self { id, trail, excerpt, texts: &[], finding: None, owner: None, basis: Basis::PolicyCounter }
    }

    pub fn place(&self) -> RulePlace {
        let position = self.excerpt.filter(|_| !self.is_policy()).map(|excerpt| excerpt.position);
        RulePlace { chain: self.id.chain.clone(), position }
    }

    pub fn is_policy(&self) -> bool {
        // A legacy rule has no handle either.
        self.id.handle.is_none() && self.summary().is_none()
    }

    pub fn base_chain(&self) -> &str {
        &self.trail[0]
    }

    pub fn backend(&self) -> Backend {
        self.id.chain.table.backend
    }

    pub fn summary(&self) -> Option<&'a Rule> {
        self.excerpt?.rule()
    }

    /// Why kube-proxy stops a SYN with it, if it is such a rule.
    pub fn refusal(&self) -> Option<kube_proxy::Refusal> {
        kube_proxy::refusal(&self.id.chain, self.summary().and_then(|rule| rule.comment.as_deref()).unwrap_or_default())
    }

    /// For a rule that translates.
    pub fn is_kube_proxys(&self) -> bool {
        kube_proxy::translates_in(&self.id.chain)
    }

    /// As its owner sees it, with nothing known of the packet.
    pub fn place_of_stop<'s>(&'s self, case: &'s Case, family: Family) -> Stop<'s> {
        let (chain, trail, excerpt, is_policy) = (&self.id.chain, &self.trail[..], self.excerpt, self.is_policy());
        Stop {
            chain,
            trail,
            excerpt,
            is_policy,
            family,
            hook: None,
            source: None,
            input: None,
            output: None,
            node: case,
        }
    }

    pub fn stop<'s>(&'s self, case: &'s Case, dropped: PacketDrop<'s>) -> Stop<'s> {
        let source = dropped.seen.outermost().source;
        let input = dropped.before.and_then(|before| before.input.as_ref()).map(|device| device.name.as_str());
        let (hook, output) = (dropped.known_hook(), case.output_device(dropped));
        Stop { hook, source: Some(source.ip), input, output, ..self.place_of_stop(case, source.family()) }
    }

    /// "rule 3 of iptables-nft filter/ufw-forward (ufw's)".
    pub fn name(&self) -> String {
        let what = match (self.id.handle, self.excerpt) {
            (_, Some(excerpt)) if !self.is_policy() => format!("rule {}", excerpt.position),
            (Some(handle), _) => format!("the rule with handle {handle}"),
            (None, _) => "the policy".into(),
        };
        let owner = self.owner.map(|owner| format!(" (kept by {})", owner.name)).unwrap_or_default();
        format!("{what} of {}{owner}", self.id.chain)
    }

    /// How the packet, named by `packet`, comes to this rule.
    pub fn trail_evidence(&self, packet: &str) -> String {
        let chains: Vec<&str> = self.trail.iter().map(|chain| chain.as_str()).collect();
        match chains[..] {
            _ if self.is_policy() => {
                format!("No rule of {} accepts the {packet}, and its policy is DROP.", self.id.chain)
            }
            [only] => format!("No earlier rule of {only} decides for the {packet}."),
            _ => format!("The {packet} comes to that rule by {}.", chains.join(" → ")),
        }
    }

    pub fn rule(&self, is_translation: bool, facts: Facts) -> report::Rule {
        let printed =
            self.excerpt.filter(|_| self.texts.is_empty()).and_then(|_| facts.rule_text(self.id.clone()).known());
        let neighbours = printed.map_or(self.texts, Vec::as_slice).to_vec();
        let (table, is_policy) = (&self.id.chain.table, self.is_policy());
        let position = self.excerpt.map(|excerpt| excerpt.position);
        report::Rule {
            backend: table.backend,
            family: table.family,
            table: table.name.clone(),
            chain: self.id.chain.name.clone(),
            policy: is_policy,
            position: position.filter(|_| !is_policy),
            handle: self.id.handle,
            comment: self.summary().and_then(|rule| rule.comment.clone()),
            text: neighbours.iter().find(|(at, _)| Some(*at) == position).map(|(_, text)| text.clone()),
            is_translation,
            neighbours,
        }
    }
}
