//! `firewall-drop` and `firewall-reject`: a verdict of anyone's rule, in any table or hook.

use model::{
    facts::{
        counter::Count,
        evaluation::{Finding, Limit},
        rules::Action,
    },
    net::{Hook, Protocol, Tuple},
    text,
};
use rules::owner::Meaning;

use super::*;
use crate::diagnose::{allow, counted, decision::Decision, inference, ipvs, near_miss, words};

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::Netfilter, find)];

pub fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let dropped = case.netfilter_drop()?;
    let answer = case.transmission.reply_packet().filter(|_| dropped.direction() == Direction::Request);
    let has_reject_rule =
        case.verdict.as_ref().and_then(Decision::summary).is_some_and(|rule| rule.action == Action::Reject);
    let (code, verb) = if answer.is_some() || has_reject_rule {
        (CauseCode::FirewallReject, "rejects")
    } else {
        (CauseCode::FirewallDrop, "drops")
    };
    let packet = dropped.packet_name();
    let lead = match dropped.direction() {
        Direction::Request if ipvs::balancer(case).is_some() => {
            format!("IPVS sends the {request} to {}, then ", case.target_name())
        }
        Direction::Request if case.transmission.dnat.is_some() => {
            format!("This node translates the {request} to {}, then ", case.target_name())
        }
        Direction::Request => format!("The {request} reaches this node, then "),
        Direction::Reply => format!("{} answers, then ", case.target_name()),
    };
    let object = if dropped.seen.tunnel.is_none() && dropped.direction() == Direction::Request {
        "it".into()
    } else {
        format!("the {packet}")
    };
    let culprit = match (&case.verdict, dropped.known_hook()) {
        _ if !dropped.is_on_node() => "the pod's own firewall".into(),
        (Some(verdict), _) => verdict.name(),
        (None, Some(hook)) => format!("a rule or policy on its {hook} hook"),
        (None, None) => "a netfilter rule or policy".into(),
    };
    let certainty = Certainty::observed_if(case.verdict.as_ref().is_none_or(Decision::is_observed));
    let mut cause = Cause::new(code, certainty, format!("{lead}{culprit} {verb} {object}.")).at(dropped);
    cause.evidence.extend(match &case.verdict {
        Some(verdict) if verdict.is_policy() || verdict.trail.len() > 1 || case.is_predicted() => {
            Some(verdict.trail_evidence(&packet))
        }
        _ => words::drop_evidence(case, dropped),
    });
    cause.evidence.extend(tunnel_evidence(dropped));
    if case.is_refused_by_queue(dropped) {
        cause.summary += " It queues packets for a program, and none reads that queue, or the queue is full.";
        let advice = "Start the program that should read the queue (/proc/net/netfilter/nfnetlink_queue lists those that do), \
                      or take its rule out. With --queue-bypass, such a rule accepts packets while nothing reads.";
        return Some(cause.fix(Fix::new(advice)));
    }
    cause.evidence.extend(
        answer.map(|answer| format!("The client's {answer} was made by that rule, not by a router or the server.")),
    );
    if !dropped.is_on_node() {
        return Some(cause.fix(pod_fix(case, dropped)));
    }
    let Some(verdict) = &case.verdict else { return Some(without_rule(case, dropped, cause)) };
    cause.evidence.extend(basis_evidence(verdict.basis).map(String::from));
    Some(mend(case, dropped, cause, verdict))
}

fn basis_evidence(basis: Basis) -> Option<&'static str> {
    match basis {
        Basis::Trace | Basis::Prediction => None,
        Basis::Counter => Some("Of the node's rules, only this one fits that drop, and its counter rose."),
        Basis::Text => Some("Of the node's rules, only this one fits that drop. No counter or trace confirms it."),
        Basis::PolicyCounter => Some(
            "The policy's counter rose. The rules could not be read, so one of them may have dropped this packet first.",
        ),
    }
}

fn mend(case: &Case, dropped: PacketDrop, mut cause: Cause, verdict: &Decision) -> Cause {
    // A trace shows only the rules that matched, so the evaluator is asked even about a traced verdict.
    let evaluated = || Some(inference::find_suspects(&case.for_detail(), dropped).find(verdict)?.finding);
    let finding = verdict.finding.or_else(evaluated);
    if let Some(Finding { limit: Some(limit), .. }) = finding {
        cause.summary += &format!(" {}", limit_words(verdict, limit));
    }
    if let Some(Meaning::Guard { reason, advice }) = verdict.stop(case, dropped).meaning() {
        cause.summary += &format!(" {reason}");
        return cause.fix(Fix::new(advice));
    }
    let (mut opening, second_stops) = allow::open(case, dropped, verdict);
    if finding.is_some_and(|finding| finding.limit.is_some()) {
        opening.advice = format!("Raise that limit, or find who uses it up. {}", opening.advice);
    }
    near_miss::add(case, dropped, verdict, finding, opening, cause.also(second_stops))
}

fn limit_words(verdict: &Decision, Limit { rule, words }: &Limit) -> String {
    let place = verdict.place();
    let who = if (&rule.chain, rule.position) == (&place.chain, place.position) {
        "That rule".into()
    } else {
        format!("On its way, {rule}")
    };
    format!("{who} limits a rate or a count ({words}), so only the connections over that limit fail.")
}

fn without_rule(case: &Case, dropped: PacketDrop, cause: Cause) -> Cause {
    let candidates = case.suspects.names();
    let cause = cause.because(match &case.suspects.cleared[..] {
        [rule] if candidates.is_empty() => format!("Only {rule} fits that drop, but its counter did not rise."),
        _ if case.suspects.is_blind => "The rules could not be read.".into(),
        [] if candidates.is_empty() => "None of the node's rules as they are now is known to fit.".into(),
        all if candidates.is_empty() => format!("That drop fits {}, but no counter of theirs rose.", text::list(all)),
        _ => "The rules' text does not settle which of them it was.".into(),
    });
    let cause = cause.also(candidates.iter().map(|name| format!("It may have been {name}.")));
    if let Some((hook, chain)) =
        counted::dropping_policy(case, dropped).filter(|_| case.count != Some(Count::StayedTheSame))
    {
        let (cause, dropped) = (
            Cause { hook: Some(hook), certainty: Certainty::Inferred, ..cause },
            PacketDrop { likely_hook: Some(hook), ..dropped },
        );
        let cause = cause.because(format!("{chain} has policy DROP."));
        return mend(case, dropped, cause, &Decision::policy(chain, case.facts.for_detail()));
    }
    let hook = dropped.known_hook().map(|hook| format!(" on {hook}")).unwrap_or_default();
    let by_counters = format!("the rule{hook} whose counter rises with each try (iptables-save -c, nft list ruleset)");
    let find = match case.start.setup.rule_trace || case.protocol() == Protocol::Udp {
        true => format!("Find {by_counters}."),
        false => format!(
            "Watch again with --trace-rules, which has the kernel name any rule that is not in a legacy table. Or find {by_counters}."
        ),
    };
    cause.fix(Fix::new(format!("{find} Allow {} before it.", traffic(case, dropped))))
}

fn tunnel_evidence(dropped: PacketDrop) -> Option<String> {
    let Tuple { source, destination } = dropped.seen.tunnel?.outer.tuple;
    let kind = if destination.port == 0 { "IPIP".into() } else { format!("UDP to port {}", destination.port) };
    Some(format!("Rules see that packet as {kind}, from {} to {}.", source.ip, destination.ip))
}

fn traffic(case: &Case, dropped: PacketDrop) -> String {
    let protocol = case.protocol().name();
    let (target, is_forwarded) = (words::address(case.target()), dropped.known_hook() == Some(Hook::Forward));
    match dropped.seen.tunnel.map(|tunnel| tunnel.outer.tuple.destination.port) {
        Some(0) => "IPIP between all nodes".into(),
        Some(port) => format!("UDP port {port} between all nodes"),
        None if is_forwarded => format!("forwarded traffic to the pods (here {target})"),
        None => format!("{protocol} port {}", dropped.seen.request_tuple().destination.port),
    }
}

pub fn pod_fix(case: &Case, dropped: PacketDrop) -> Fix {
    let wiring = dropped.seen.namespace.and_then(|namespace| case.facts.wiring(namespace).known()?.as_ref());
    let look = wiring.map(|wiring| {
        format!(" See them with nsenter --net={} iptables-save -c, or nft list ruleset.", text::word(&wiring.path))
    });
    Fix::new(format!(
        "Change the rules inside the pod, which an init container or a sidecar may have written.{}",
        look.unwrap_or_default()
    ))
}
