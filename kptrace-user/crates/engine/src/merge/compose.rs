//! Makes one report of a chain of parts, and decides which node its cause is about.

use std::sync::Arc;

use model::{
    culprit::Culprit,
    facts::rules::Backend,
    report::{
        Cause, CauseCode, Certainty, Direction, HandledBy, Hop, Note, NoteCode, Outcome, Report, Scope, Step,
        StepPlace, StepVerdict,
    },
    text::naming,
};

use super::{
    chain::Part,
    culprit,
    node_coverage::Nodes,
    transit::{self, Finding},
};

/// Where the attempt first left its way. Numbers are places in the chain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    Nobody,
    Node(usize),
    /// The SYN left the last node, and nothing came back.
    AfterLast,
    /// The next node sent a reply, which this one did not see.
    ReplyTo(usize),
}

/// A node's own cause stands, unless all that it says is that the fault lies further on.
pub fn blame(chain: &[&Part]) -> Blame {
    // After the handshake each node sees the same stall, and the one that knows most tells it.
    let late = chain.iter().enumerate().filter_map(|(index, part)| Some((index, part.report.late_cause()?)));
    let vagueness = |cause: &Cause| {
        (
            cause.code == CauseCode::NoReply,
            cause.certainty != Certainty::Observed,
            cause.code == CauseCode::MtuBlackHole,
        )
    };
    if let Some((index, _)) = late.rev().min_by_key(|(_, cause)| vagueness(cause)) {
        return Blame::Node(index);
    }
    for (index, part) in chain.iter().enumerate() {
        let (report, next) = (&part.report, chain.get(index + 1).map(|next| &next.report));
        let Some(cause) = &report.cause else {
            match (report.outcome, next) {
                (Outcome::Unknown, Some(next)) if next.outcome == Outcome::Dropped => continue,
                // A one-way flow's sender cannot tell what became of it.
                (_, Some(_)) if report.is_one_way() => continue,
                (Outcome::Answered, _) => return wrong_server(chain),
                _ => return Blame::Nobody,
            }
        };
        let has_heard_nothing = cause.code == CauseCode::NoReply && report.path.last().is_some_and(is_syn);
        let next_cause = next.and_then(|next| next.cause.as_ref()).filter(|cause| cause.code != CauseCode::ReplyLost);
        match next.map(|next| next.outcome) {
            None if has_heard_nothing && part.left.is_some() => return Blame::AfterLast,
            Some(_) if has_heard_nothing && next_cause.is_some() => {}
            Some(Outcome::Answered) if has_heard_nothing => return Blame::ReplyTo(index),
            Some(Outcome::Refused | Outcome::Dropped)
                if is_refused_from_beyond(report, cause) && next_cause.is_some() => {}
            _ => return Blame::Node(index),
        }
    }
    Blame::Nobody
}

/// The reply got through, so a later node's failure is an old one, unless it sent the SYN astray.
fn wrong_server(chain: &[&Part]) -> Blame {
    let is_astray = |part: &&Part| {
        let cause = part.report.cause.as_ref();
        part.report.outcome == Outcome::Answered && cause.is_some_and(|cause| cause.direction == Direction::Request)
    };
    chain.iter().position(is_astray).map_or(Blame::Nobody, Blame::Node)
}

fn is_refused_from_beyond(report: &Report, cause: &Cause) -> bool {
    use CauseCode::*;
    report.outcome == Outcome::Refused
        && cause.certainty == Certainty::Inferred
        && matches!(cause.code, FirewallReject | NeighbourUnreachable | NoRoute | TargetPortClosed)
        && report.path.iter().find(|step| !is_syn(step)).is_some_and(|reply| reply.place == StepPlace::Received)
}

fn is_syn(step: &Step) -> bool {
    step.packet.is_request()
}

pub fn report(chain: &[&Part], blame: Blame, finding: Option<&Finding>, nodes: &Nodes) -> Arc<Report> {
    let mut report = match chain {
        [only] if only.report.cause.is_none() && only.report.notes.is_empty() => return only.report.clone(),
        [only] => Report { notes: notes(&only.report).collect(), ..Report::clone(&only.report) },
        _ => join(chain),
    };
    let (index, sender) = match blame {
        Blame::Nobody => return report.into(),
        Blame::Node(index) => (index, index),
        Blame::AfterLast => (chain.len() - 1, chain.len() - 1),
        Blame::ReplyTo(index) => (index, index + 1),
    };
    let blamed = &chain[index].report;
    let lost = match finding {
        Some(Finding::NeverArrived(receiver)) => transit::cause(chain[sender], *receiver, sender != index, nodes),
        _ => None,
    };
    let lost = lost.map(|cause| Cause { node: (chain.len() > 1).then(|| blamed.node.clone()), ..cause });
    report.cause = lost.or_else(|| {
        let cause = blamed.cause.clone()?;
        let culprit = culprit::of(&cause, chain[index], &report, nodes);
        let cause = retell(cause, culprit, &chain[..index], blamed);
        Some(cause.also(match finding {
            Some(Finding::Unproven(why)) => Some(why.clone()),
            Some(Finding::Pending(id)) => Some(format!("{} is late with its reports.", nodes[*id].name)),
            _ => None,
        }))
    });
    if blamed.rule.is_some() {
        report.rule.clone_from(&blamed.rule);
    }
    report.notes.retain(|note| note.code != NoteCode::OneWay);
    if report.late_cause().is_some() {
        report.notes.retain(|note| note.code != NoteCode::Stalled);
    }
    if blamed.outcome == Outcome::Dropped {
        report.outcome = Outcome::Dropped;
    }
    report.into()
}

/// All but the cause.
fn join(chain: &[&Part]) -> Report {
    let reports = || chain.iter().map(|part| &*part.report);
    let (first, last) = (&chain[0].report, &chain[chain.len() - 1].report);
    let mut path = Vec::with_capacity(reports().map(|report| report.path.len()).sum());
    // There and back, and then the same for what came after the handshake.
    let way = || reports().map(|it| (it, true)).chain(reports().rev().map(|it| (it, false)));
    for ((report, is_from_client), is_late) in way().map(|it| (it, false)).chain(way().map(|it| (it, true))) {
        let (handshake, late) = report.path.split_at(report.handshake_steps());
        let steps =
            if is_late { late } else { handshake }.iter().filter(|step| step.packet.is_from_client() == is_from_client);
        path.extend(steps.map(|step| Step { node: Some(report.node.clone()), ..step.clone() }));
    }
    let hop = |report: &Report| {
        let Report { client, destination, dnat, snat, outcome, .. } = *report;
        Hop { node: report.node.clone(), client, destination, dnat, snat, outcome }
    };
    let dnat = reports().rev().find_map(|report| report.dnat);
    Report {
        id: first.id.clone(),
        node: first.node.clone(),
        dnat,
        snat: reports().rev().find_map(|report| report.snat),
        handled_by: if dnat.is_some() { HandledBy::Dnat } else { last.handled_by },
        // A node that only sends a SYN on knows less of its Service than the one that translates it.
        service: reports().filter(|it| it.dnat.is_some()).chain(reports()).find_map(|it| it.service.clone()),
        pod: reports().rev().find_map(|report| report.pod.clone()),
        client_pod: first.client_pod.clone(),
        listener: last.listener.clone(),
        cause: None,
        rule: reports().filter_map(|report| report.rule.as_ref()).find(|rule| rule.is_translation).cloned(),
        ipvs: reports().find_map(|report| report.ipvs.clone()),
        // Only the last node knows where a one-way flow ends.
        notes: reports()
            .flat_map(|report| notes(report).filter(move |note| note.code != NoteCode::OneWay || report.id == last.id))
            .collect(),
        path,
        hops: reports().map(hop).collect(),
        ..**first
    }
}

fn notes(report: &Report) -> impl Iterator<Item = Note> {
    report.notes.iter().map(|note| Note { code: note.code, summary: on_node(&note.summary, &report.node) })
}

/// One node's cause, as part of the whole way.
fn retell(mut cause: Cause, culprit: Culprit, earlier: &[&Part], blamed: &Report) -> Cause {
    let node = &blamed.node;
    let own = on_node(&cause.summary, node);
    let way = earlier.iter().filter_map(|part| sending(part)).collect::<Vec<_>>().join("; ");
    cause.evidence.iter_mut().chain(&mut cause.fix.persistence).for_each(|words| *words = naming(words, node));
    cause.summary = match verdict(&cause, blamed) {
        // It fails alike by whichever node it is reached.
        _ if matches!(culprit, Culprit::Service { .. }) => naming(&cause.summary, node),
        _ if way.is_empty() => own,
        Some(verdict) => {
            cause.evidence.insert(0, own);
            format!("{way}; {verdict}.")
        }
        None => format!("{way}. {own}"),
    };
    cause.fix.summary = match culprit {
        Culprit::Service { .. } | Culprit::Untraced(_) => naming(&cause.fix.summary, node),
        _ if cause.code == CauseCode::BadChecksum => naming(&cause.fix.summary, node),
        _ => {
            format!("On {node}: {}", naming(&cause.fix.summary.replace("kube-proxy on this node", "kube-proxy"), node))
        }
    };
    Cause { node: Some(node.clone()), culprit: Some(culprit), ..cause }
}

/// "master1 translated it and sent it by VXLAN". `None` for a node that was only the client.
fn sending(part: &Part) -> Option<String> {
    if part.report.dnat.is_none() && part.report.path.first().is_some_and(|step| step.place != StepPlace::Received) {
        return None;
    }
    let translated = if part.report.dnat.is_some() { "translated it and " } else { "" };
    let means = part.departure().and_then(|step| match step.tunnel {
        Some(tunnel) => Some(tunnel.kind.to_string()),
        None => step.out_device.as_deref().map(String::from),
    });
    Some(format!("{} {translated}sent it by {}", part.report.node, means.as_deref().unwrap_or("a device")))
}

/// "master2 dropped it in INPUT, rule 1".
fn verdict(cause: &Cause, report: &Report) -> Option<String> {
    let verb = match cause.code {
        CauseCode::FirewallDrop => "dropped",
        CauseCode::FirewallReject => "rejected",
        _ => return None,
    };
    report.path.iter().find(|step| step.verdict == StepVerdict::Dropped && step.scope == Scope::Node)?;
    let rule = report.rule.as_ref().filter(|rule| !rule.is_translation)?;
    let place = if rule.policy { "by its policy".into() } else { format!("rule {}", rule.position?) };
    let object = if cause.direction == Direction::Reply { "the reply" } else { "it" };
    // The name of a native chain says little without its table's.
    let table = if rule.backend == Backend::Nftables { format!("{}/", rule.table) } else { String::new() };
    Some(format!("{} {verb} {object} in {table}{}, {place}", report.node, rule.chain))
}

/// A node's own words, so that they say which node they are about.
fn on_node(text: &str, node: &str) -> String {
    if text.contains("his node") { naming(text, node) } else { format!("On {node}: {text}") }
}
