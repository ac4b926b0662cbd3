//! Says why a rule that is there to accept a Service's packets, such as KUBE-FORWARD's, did not accept one.

use model::{
    event::Packet,
    facts::{
        evaluation::{Finding, NearMiss, Quote},
        rules::{Action, Backend, ChainId},
    },
    net::{Hook, Mark, Protocol},
    report::{Cause, Direction, Fix},
};
use rules::owner::{
    Opening,
    kube_proxy::{self, NatChain},
    raw::{self, Place},
};

use super::{allow, case::Case, decision::Decision, hook_query, inference, words};
use crate::attempt::PacketDrop;

/// Gives a cause its near miss, if it has one, and its fix. `opening` lets the packet past `verdict`, and
/// `finding` is what the evaluator says of that.
pub fn add(
    case: &Case,
    dropped: PacketDrop,
    verdict: &Decision,
    finding: Option<&Finding>,
    opening: Opening,
    cause: Cause,
) -> Cause {
    let cause = add_accept_for_tcp(case, dropped, verdict, cause);
    let forward = verdict.id.chain.table.chain(verdict.base_chain());
    let is_in_forward = forward.name == Hook::Forward.name()
        && forward.table.name == "filter"
        && verdict.backend() != Backend::Nftables;
    let is_for_service = case.intent.is_some() || case.transmission.dnat.is_some();
    let miss = match finding {
        _ if !is_in_forward || !is_for_service || dropped.seen.tunnel.is_some() => None,
        // A jump to KUBE-FORWARD ahead of its rules would turn its policies off.
        _ if verdict.owner.is_some_and(|owner| owner.enforces_policies) => None,
        Some(finding) => finding.near_miss.as_ref().and_then(|miss| as_seen(case, dropped, miss)),
        None => verdict.is_policy().then(|| missing_jump(case, dropped, &forward)).flatten(),
    };
    match miss {
        Some(miss) => tell(case, dropped, cause, &miss, (&forward, verdict.is_policy()), opening),
        None => cause.fix(opening.into()),
    }
}

/// A port is often opened for TCP, and UDP forgotten.
fn add_accept_for_tcp(case: &Case, dropped: PacketDrop, verdict: &Decision, mut cause: Cause) -> Cause {
    let is_bare_datagram = dropped.seen.packet == Packet::Datagram && dropped.seen.tunnel.is_none();
    let hook =
        || dropped.known_hook().or_else(|| inference::find_suspects(&case.for_detail(), dropped).find(verdict)?.hook);
    let evaluation = is_bare_datagram.then(|| hook_query::evaluate_as_syn(&case.for_detail(), dropped, hook()?));
    let is_for_tcp = |accept: &&Finding| {
        accept.excerpt.chain.table == verdict.id.chain.table
            && accept.excerpt.rule().is_some_and(|rule| rule.protocol == Some(Protocol::Tcp as u8))
    };
    if let Some(accept) = evaluation.flatten().and_then(|it| it.findings.iter().find(is_for_tcp)) {
        let name = Decision::inferred(accept).name();
        cause.summary += &format!(" That port is accepted only for TCP, by {name}.");
        let text = accept.texts.iter().find(|(position, _)| *position == accept.excerpt.position);
        cause.evidence.extend(text.map(|(_, text)| format!("The rule for TCP is: {text}")));
    }
    cause
}

fn may_have_been_marked(case: &Case) -> bool {
    let port = case.intent.as_ref().and_then(|intent| intent.port);
    case.transmission.dnat.is_some() && !port.is_some_and(|port| port.is_external_policy_local)
}

/// The evaluator sees one hook, but the probes saw the mark all along the way.
fn as_seen(case: &Case, dropped: PacketDrop, miss: &NearMiss<Quote>) -> Option<NearMiss<Quote>> {
    match miss {
        // kube-proxy never marks a reply.
        NearMiss::MarkNeverSet { .. } if dropped.direction() == Direction::Reply => None,
        &NearMiss::MarkNeverSet { mark, .. }
            if case.transmission.request.bare().any(|seen| seen.mark.0 & mark.0 != 0) =>
        {
            Some(NearMiss::MarkOverwritten { mark, by: None })
        }
        NearMiss::MarkNeverSet { accept, mark } if !case.sees_hooks() && may_have_been_marked(case) => {
            let was_marked = case.has_met(NatChain::MarkForMasquerade);
            Some(match was_marked {
                true => NearMiss::MarkOverwritten { mark: *mark, by: None },
                false => NearMiss::MarkMissing { accept: accept.clone(), mark: *mark },
            })
        }
        miss => Some(miss.clone()),
    }
}

/// The one near miss that shows without an evaluation: kube-proxy accepts what it has marked for
/// masquerading, but only if FORWARD jumps to its chain.
fn missing_jump(case: &Case, dropped: PacketDrop, chain: &ChainId) -> Option<NearMiss<Quote>> {
    let is_marked = dropped.seen.mark != Mark(0) && case.transmission.dnat.is_some();
    is_marked.then_some(())?;
    let forward = case.facts.chain(chain.clone()).known()?.as_ref()?;
    let kube_forward = case.facts.chain(chain.table.chain(kube_proxy::FORWARD)).known()?.as_ref()?;
    let accepts = kube_forward.rules.iter().any(|rule| rule.action == Action::Accept);
    (accepts && forward.jump_to(kube_proxy::FORWARD).is_none()).then_some(NearMiss::NotReached { jump: None })
}

fn tell(
    case: &Case,
    dropped: PacketDrop,
    mut cause: Cause,
    miss: &NearMiss<Quote>,
    (forward, is_policy): (&ChainId, bool),
    mut opening: Opening,
) -> Cause {
    let request = case.names().request;
    let (why, advice): (String, Option<String>) = match miss {
        NearMiss::NotReached { jump: None } => {
            if is_policy {
                opening = restore_jump(case, forward, opening);
            }
            ("The jump to KUBE-FORWARD, which would accept it, is missing.".into(), None)
        }
        NearMiss::NotReached { jump: Some(jump) } => {
            cause.evidence.extend(jump.text.as_ref().map(|text| format!("That jump is: {text}")));
            (format!("KUBE-FORWARD would accept it, but it does not take the jump there, which is {jump}."), None)
        }
        NearMiss::ComesAfter { jump } => (
            format!("KUBE-FORWARD would accept it, but the jump there comes later, as {jump}."),
            Some("If that rule is not meant for Services, move it behind the jump to KUBE-FORWARD.".into()),
        ),
        // A rule that stops the packet might do so whatever KUBE-FORWARD held.
        _ if !is_policy => return cause.fix(opening.into()),
        NearMiss::MarkNeverSet { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. kube-proxy sets it only on what this node masquerades: \
                     not under traffic policy Local, and not on a packet that another node has translated."
            ));
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it was not given."), None)
        }
        NearMiss::MarkMissing { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. Either kube-proxy does not masquerade this {request}, or another \
                     rule overwrites its mark: this kernel does not show which."
            ));
            // An accept alone is no fix if the SYN needs its mark to be masqueraded.
            opening = Opening::advice(
                "Look for a rule that sets the mark without a mask. If there is none, allow this traffic in FORWARD.",
            );
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it does not have."), None)
        }
        NearMiss::MarkOverwritten { mark, by } => {
            let text = by.as_ref().and_then(|rule| rule.text.as_ref());
            cause.evidence.extend(text.map(|text| format!("The mark is lost at: {text}")));
            // An accept alone would leave the SYN unmasqueraded, and its reply would take another way.
            opening = allow::accept_first(case, forward, dropped.seen.event, Some(Hook::Forward));
            let first = if case.protocol() == Protocol::Udp { "-m conntrack --ctstate NEW" } else { "--syn" };
            let marking = |command: &str| command.replace("-j ACCEPT", &format!("{first} -j MARK --or-mark {mark}"));
            opening.commands.extend(opening.commands.first().map(|(command, undo)| (marking(command), marking(undo))));
            let culprit = by.as_ref().map_or("something else".into(), ToString::to_string);
            (
                format!("KUBE-FORWARD would accept it with the mark {mark}, but {culprit} overwrites that mark."),
                Some("Give the rule that sets the other mark a mask, so that it leaves kube-proxy's bit alone.".into()),
            )
        }
        NearMiss::Empty => (
            "KUBE-FORWARD, where kube-proxy accepts such packets, is empty.".into(),
            Some(format!("{}, which refills KUBE-FORWARD, and find what flushed it.", words::restart(case))),
        ),
    };
    cause.summary = format!("{} {why}", cause.summary);
    if let Some(advice) = advice {
        opening.advice = format!("{advice} Until then, this lets the traffic pass.");
    }
    let cause = cause.fix(Fix::from(opening));
    let is_flushed = matches!(miss, NearMiss::Empty | NearMiss::NotReached { jump: None });
    if is_flushed { words::blame_firewalld(case, cause) } else { cause }
}

/// The jump lets pass only what this node masquerades, so the pods' own traffic needs `opening` too, where that is
/// about more than this connection.
fn restore_jump(case: &Case, forward: &ChainId, opening: Opening) -> Opening {
    let jump = raw::iptables(case, forward, Place::First, kube_proxy::FORWARD_JUMP);
    let restart = match words::distribution(case) {
        None => "Restore the jump, or restart kube-proxy on this node, and find what flushed FORWARD.".into(),
        Some(_) => format!("{}, or restore the jump. Find what flushed FORWARD.", words::restart(case)),
    };
    match allow::pod_network(case, case.target().ip).filter(|_| !opening.commands.is_empty()) {
        None => Opening {
            advice: restart,
            commands: vec![jump],
            persistence: "kube-proxy writes this jump itself when it starts, so it survives a reboot, but not the next flush.",
        },
        Some(_) => Opening {
            advice: format!("{restart} The jump covers only what this node masquerades. {}", opening.advice),
            commands: [jump].into_iter().chain(opening.commands).collect(),
            ..opening
        },
    }
}
