//! The rule, or chain policy, that decided something for a packet.

use model::{
    event::{RuleHit, TracedPacket, Verdict},
    facts::{
        Facts,
        counter::RulePlace,
        evaluation::{Finding, NearMiss, Quote},
        rules::{Action, Backend, ChainId, Excerpt, Rule, RuleId},
    },
    report,
};
use smol_str::SmolStr;

use crate::attempt::PacketDrop;

pub struct Decision<'a> {
    pub id: RuleId,
    /// The base chain by which the packet came, and then each chain in which a rule matched.
    pub trail: Vec<SmolStr>,
    /// `None` if the rule could not be read, or is gone.
    pub excerpt: Option<&'a Excerpt>,
    /// The excerpt's text, if an evaluation has read it already.
    texts: &'a [(usize, String)],
    pub near_miss: Option<&'a NearMiss<Quote>>,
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
    /// Nothing else is known to have dropped, and this policy's counter rose. The rules have no text.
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
        let mut trail: Vec<_> =
            [hit].into_iter().chain(run).map(|hit| &hit.chain).chain([&hit.base_chain]).cloned().collect();
        trail.reverse();
        trail.dedup();
        let id = RuleId { chain: hit.table.chain(&hit.chain), handle: hit.handle };
        let excerpt = facts.rule(id.clone()).known().and_then(Option::as_ref);
        Self { id, trail, excerpt, texts: &[], near_miss: None, basis: Basis::Trace }
    }

    /// A rule that was found by reading the rules, with no trace to show it.
    pub fn inferred(finding: &'a Finding) -> Self {
        let Finding { excerpt, texts, trail, near_miss } = finding;
        Self {
            id: RuleId { chain: excerpt.chain.clone(), handle: excerpt.rule().and_then(|rule| rule.handle) },
            trail: trail.clone(),
            excerpt: Some(excerpt),
            texts,
            near_miss: near_miss.as_ref(),
            basis: Basis::Text,
        }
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

    /// A base chain's policy, where the rules have no text to evaluate.
    pub fn policy(chain: ChainId, facts: Facts<'a>) -> Self {
        let (trail, id) = (vec![chain.name.clone()], RuleId { chain, handle: None });
        let excerpt = facts.rule(id.clone()).known().and_then(Option::as_ref);
        Self { id, trail, excerpt, texts: &[], near_miss: None, basis: Basis::PolicyCounter }
    }

    pub fn place(&self) -> RulePlace {
        let position = self.excerpt.filter(|_| !self.is_policy()).map(|excerpt| excerpt.position);
        RulePlace { chain: self.id.chain.clone(), position }
    }

    pub fn is_policy(&self) -> bool {
        // A rule that was read from text has no handle either.
        self.id.handle.is_none() && self.summary().is_none()
    }

    pub fn chain(&self) -> &str {
        &self.id.chain.name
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

    pub fn comment(&self) -> &str {
        self.summary().and_then(|rule| rule.comment.as_deref()).unwrap_or_default()
    }

    pub fn is_kube_proxys(&self) -> bool {
        self.id.chain.table.name == "kube-proxy" || self.chain().starts_with("KUBE-SEP-")
    }

    /// Who keeps the chain, by the names that well-known programs give theirs.
    pub fn owner(&self) -> Option<&'static str> {
        const OWNERS: [(&str, &[&str]); 12] = [
            ("ufw", &["ufw-", "ufw6-"]),
            ("firewalld", &["firewalld", "FWDI_", "FWDO_", "FWD_", "IN_", "FORWARD_direct", "INPUT_direct"]),
            ("Docker", &["DOCKER", "docker-bridges"]),
            ("Tailscale", &["ts-"]),
            ("Calico", &["cali-", "calico"]),
            ("kube-router", &["KUBE-POD-FW-", "KUBE-NWPLCY-", "KUBE-ROUTER-"]),
            ("Weave", &["WEAVE"]),
            ("a pod's hostPort", &["CNI-HOSTPORT-", "CNI-DN-", "KUBE-HP-", "cni_hostport"]),
            ("fail2ban", &["f2b-"]),
            ("libvirt", &["LIBVIRT_", "libvirt"]),
            ("Podman", &["NETAVARK", "netavark"]),
            ("kube-proxy", &["KUBE-", "kube-proxy"]),
        ];
        let names = [self.id.chain.table.name.as_str(), self.chain()];
        let is_theirs =
            |prefixes: &[&str]| prefixes.iter().any(|prefix| names.iter().any(|name| name.starts_with(prefix)));
        OWNERS.iter().find(|(_, prefixes)| is_theirs(prefixes)).map(|(owner, _)| *owner)
    }

    /// "rule 3 of iptables-nft filter/ufw-forward (ufw's)".
    pub fn name(&self) -> String {
        let what = match (self.id.handle, self.excerpt) {
            (_, Some(excerpt)) if !self.is_policy() => format!("rule {}", excerpt.position),
            (Some(handle), _) => format!("the rule with handle {handle}"),
            (None, _) => "the policy".into(),
        };
        let owner = self.owner().map(|owner| format!(" (kept by {owner})")).unwrap_or_default();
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

    /// Where an accept lets a packet past this rule. In the base chain it also covers the reply,
    /// but in mangle and raw that would skip marking.
    pub fn chain_to_mend(&self) -> ChainId {
        let table = &self.id.chain.table;
        table.chain(if matches!(table.name.as_str(), "mangle" | "raw") { self.chain() } else { self.base_chain() })
    }

    /// The network plugin that enforces NetworkPolicies with this rule. `output` is the packet's device.
    pub fn policy_enforcer(&self, output: &str) -> Option<&'static str> {
        const ENFORCERS: [(&str, &[&str]); 3] = [
            ("Calico", &["cali-"]),
            ("kube-router", &["KUBE-POD-FW-", "KUBE-NWPLCY-", "KUBE-ROUTER-"]),
            ("Weave", &["WEAVE-NPC"]),
        ];
        // Weave's own drop follows its jump to WEAVE-NPC, in the base chain.
        let earlier =
            self.excerpt.iter().flat_map(|it| it.rules.iter().filter(|(position, _)| *position < it.position));
        let is_after_weave = !self.is_policy()
            && output == "weave"
            && earlier.rev().take(2).any(|(_, rule)| rule.target() == Some("WEAVE-NPC"));
        // Calico in nftables mode puts the table's name before its chains'.
        let chain = if is_after_weave { "WEAVE-NPC" } else { self.chain().trim_start_matches("filter-") };
        let (plugin, _) = ENFORCERS.iter().find(|(_, starts)| starts.iter().any(|start| chain.starts_with(start)))?;
        Some(plugin)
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
