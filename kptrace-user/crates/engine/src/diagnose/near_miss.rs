//! Says why KUBE-FORWARD, which exists to accept a Service's packets, did not accept one.

use model::{
    facts::{
        evaluation::{NearMiss, Quote},
        rules::{Action, Backend, ChainId},
    },
    net::{Hook, Mark},
    report::{Cause, Direction, Fix},
};

use super::{
    allow::insert_iptables,
    case::Case,
    decision::{Basis, Decision},
    hook_query,
};
use crate::attempt::PacketDrop;

/// Adds any near miss to a cause whose fix so far accepts this one kind of traffic at the head of `chain`.
/// Without a verdict, the policy of that chain is taken to have dropped the packet.
pub fn add(case: &Case, dropped: PacketDrop, chain: &ChainId, cause: Cause) -> Cause {
    let is_policy = case.verdict.as_ref().is_none_or(Decision::is_policy);
    let evaluated = case.verdict.as_ref().and_then(|verdict| by_evaluator(case, dropped, verdict));
    match evaluated.unwrap_or_else(|| is_policy.then(|| missing_jump(case, dropped, chain))?) {
        Some(miss) => tell(case, cause, &miss, chain, is_policy),
        None => cause,
    }
}

fn may_have_been_marked(case: &Case) -> bool {
    let port = case.intent.as_ref().and_then(|intent| intent.port);
    case.transmission.dnat.is_some() && !port.is_some_and(|port| port.is_external_policy_local)
}

/// A trace shows only the rules that matched, so this asks the evaluator even about a traced verdict.
/// The outer `None` means that the evaluator could not say.
fn by_evaluator<'a>(case: &Case<'a>, dropped: PacketDrop, verdict: &Decision<'a>) -> Option<Option<NearMiss<Quote>>> {
    let is_in_forward = verdict.base_chain() == Hook::Forward.name() && verdict.id.chain.table.name == "filter";
    let is_for_service = case.intent.is_some() || case.transmission.dnat.is_some();
    if !is_in_forward || verdict.backend() == Backend::Nftables || !is_for_service || dropped.seen.tunnel.is_some() {
        return Some(None);
    }
    let miss = match verdict.basis {
        Basis::Text | Basis::Counter | Basis::Prediction => verdict.near_miss,
        Basis::Trace | Basis::PolicyCounter => {
            let mut findings = hook_query::evaluate_drop(case, dropped, Hook::Forward)?.findings.iter();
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
            if case.transmission.request.bare().any(|seen| seen.mark.0 & mark.0 != 0) =>
        {
            Some(NearMiss::MarkOverwritten { mark, by: None })
        }
        NearMiss::MarkNeverSet { accept, mark } if !case.sees_hooks() && may_have_been_marked(case) => {
            let was_marked = case.has_met_nat_chain("KUBE-MARK-MASQ");
            Some(match was_marked {
                true => NearMiss::MarkOverwritten { mark: *mark, by: None },
                false => NearMiss::MarkMissing { accept: accept.clone(), mark: *mark },
            })
        }
        miss => Some(miss.clone()),
    }))
}

/// The one near miss that shows without the rules' text: kube-proxy accepts what it has marked for
/// masquerading, but only if FORWARD jumps to its chain.
fn missing_jump(case: &Case, dropped: PacketDrop, chain: &ChainId) -> Option<NearMiss<Quote>> {
    let is_marked = dropped.seen.mark != Mark(0) && case.transmission.dnat.is_some();
    if chain.name != "FORWARD"
        || chain.table.backend == Backend::Nftables
        || !is_marked
        || dropped.seen.tunnel.is_some()
    {
        return None;
    }
    let forward = case.facts.chain(chain.clone()).known()?.as_ref()?;
    let kube_forward = case.facts.chain(chain.table.chain("KUBE-FORWARD")).known()?.as_ref()?;
    let accepts = kube_forward.rules.iter().any(|rule| rule.action == Action::Accept);
    (accepts && forward.jump_to("KUBE-FORWARD").is_none()).then_some(NearMiss::NotReached { jump: None })
}

fn tell(case: &Case, mut cause: Cause, miss: &NearMiss<Quote>, forward: &ChainId, is_policy: bool) -> Cause {
    let (why, advice) = match miss {
        NearMiss::NotReached { jump: None } => {
            if is_policy {
                cause.fix = restore_jump(case, forward);
            }
            ("The jump to KUBE-FORWARD, which would accept it, is missing.".into(), None)
        }
        NearMiss::NotReached { jump: Some(jump) } => {
            cause.evidence.extend(jump.text.as_ref().map(|text| format!("That jump is: {text}")));
            (format!("KUBE-FORWARD would accept it, but it does not take the jump there, which is {jump}."), None)
        }
        NearMiss::ComesAfter { jump } => (
            format!("KUBE-FORWARD would accept it, but the jump there comes later, as {jump}."),
            Some("If that rule is not meant for Services, move it behind the jump to KUBE-FORWARD."),
        ),
        // A rule that stops the packet might do so whatever KUBE-FORWARD held.
        _ if !is_policy => return cause,
        NearMiss::MarkNeverSet { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. kube-proxy sets it only on what this node masquerades: \
                     not under traffic policy Local, and not on a SYN that another node has translated."
            ));
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it was not given."), None)
        }
        NearMiss::MarkMissing { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. Either kube-proxy does not masquerade this SYN, or another \
                     rule overwrites its mark: this kernel does not show which."
            ));
            // An accept alone is no fix if the SYN needs its mark to be masqueraded.
            cause.fix = Fix::new(
                "Look for a rule that sets the mark without a mask. If there is none, allow this traffic in FORWARD.",
            );
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it does not have."), None)
        }
        NearMiss::MarkOverwritten { mark, by } => {
            let text = by.as_ref().and_then(|rule| rule.text.as_ref());
            cause.evidence.extend(text.map(|text| format!("The mark is lost at: {text}")));
            // An accept alone would leave the SYN unmasqueraded, and its reply would take another way.
            for command in cause.fix.command.iter_mut().chain(&mut cause.fix.undo) {
                if let Some(matching) = command.strip_suffix("-j ACCEPT") {
                    *command = format!("{command} && {matching}--syn -j MARK --or-mark {mark}");
                }
            }
            let culprit = by.as_ref().map_or("something else".into(), ToString::to_string);
            (
                format!("KUBE-FORWARD would accept it with the mark {mark}, but {culprit} overwrites that mark."),
                Some("Give the rule that sets the other mark a mask, so that it leaves kube-proxy's bit alone."),
            )
        }
        NearMiss::Empty => (
            "KUBE-FORWARD, where kube-proxy accepts such packets, is empty.".into(),
            Some("Restart kube-proxy on this node, which refills KUBE-FORWARD, and find what flushed it."),
        ),
    };
    cause.summary = format!("{} {why}", cause.summary);
    if let Some(advice) = advice {
        cause.fix.summary = format!("{advice} Until then, this accepts only such traffic as this attempt's.");
    }
    cause
}

fn restore_jump(case: &Case, forward: &ChainId) -> Fix {
    let fix = Fix::new("Restore the jump, or restart kube-proxy on this node, and find what flushed FORWARD.");
    insert_iptables(case, fix, forward, "-m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD")
        .lasting("kube-proxy writes this jump itself when it starts, so it survives a reboot, but not the next flush.")
}
