//! Answers which rules can have done what the kernel was seen to do.

use std::net::{Ipv4Addr, Ipv6Addr};

use model::{
    facts::{
        evaluation::Evaluation,
        hook_query::{Entry, Fate, HookQuery, Kind, Party, Port, State},
    },
    net::{Address, Family, Hook, Tuple},
};

use super::{
    AddressType, Assumption, Branch, Connection, Device, Effect, End, Ip, MarkBits, Obstacle, Outcome, Packet,
    Question, Stage, Tracking, Translation, Truth,
    attribute::{Observed, attribute},
    hook::{continue_passed, through},
    link::{Stretch, along},
    walk::Budget,
};
use crate::Ruleset;

/// More candidates than this help nobody.
const MAX_FINDINGS: usize = 8;

pub fn evaluate(rules: &Ruleset, query: &HookQuery) -> Evaluation {
    let packet = entering_packet(query);
    let mut start = Branch::start(query.hook, packet.clone());
    start.memory.stays_tracked = query.kind.is_answer() && matches!(query.entry, Entry::Tracked { .. });
    let branches = through(rules, query.hook, start, &mut budget(query));
    conclude(rules, query, &packet, branches)
}

/// For a drop outside IP's hooks: on the way in if the query's hook is PREROUTING, and else on the way out.
/// `port` is the port by which the packet came into a bridge.
pub fn evaluate_link(rules: &Ruleset, query: &HookQuery, port: Option<&str>) -> Evaluation {
    let (mut packet, budget) = (entering_packet(query), &mut budget(query));
    if matches!(query.input, Port::Bridge(_)) {
        packet.bridge_input = port.map_or(Device::SOME, |port| Device::Named(port.into()));
    }
    let is_bridge = match &query.output {
        Port::Bridge(_) => Truth::Yes,
        Port::Unknown => Truth::Undecided,
        Port::Plain(_) | Port::Absent => Truth::No,
    };
    let start = Branch::start(query.hook, packet.clone());
    let branches = match query.hook {
        Hook::Prerouting => continue_passed(along(rules, Stretch::Arrival, start, budget), |branch| {
            let is_bridged = query.input == query.output;
            let may_be_bridged = packet.bridge_input != Device::Absent && (is_bridged || query.output == Port::Unknown);
            let ways = [
                may_be_bridged.then_some(Stretch::AcrossBridge),
                (!is_bridged || !may_be_bridged).then_some(Stretch::FromBridge),
            ];
            ways.into_iter().flatten().flat_map(|way| along(rules, way, branch.clone(), budget)).collect()
        }),
        _ => along(rules, Stretch::Departure(is_bridge), start, budget),
    };
    conclude(rules, query, &packet, branches)
}

fn budget(query: &HookQuery) -> Budget {
    let is_known = |party: Party| party.ip.is_some() && party.port.is_some();
    if is_known(query.entered.source) && is_known(query.entered.destination) {
        Budget::new()
    } else {
        Budget::for_any_client()
    }
}

fn conclude(rules: &Ruleset, query: &HookQuery, packet: &Packet, branches: Vec<Branch>) -> Evaluation {
    let is_stopped = |branch: &Branch| matches!(branch.outcome, Outcome::Dropped | Outcome::Rejected);
    let mut evaluation = Evaluation {
        is_sure_to_stop: branches.iter().all(is_stopped),
        turns_on_client: branches.iter().filter(|branch| branch.outcome != Outcome::Passed).any(may_turn_on_client),
        ..Evaluation::default()
    };
    let agreeing = attribute(branches, packet, observed(query));
    agreeing.iter().for_each(|branch| add_branch(&mut evaluation, rules, branch, query.fate));
    if let [only] = &agreeing[..] {
        (evaluation.exemptions, evaluation.nat_chains) = (only.exemptions(rules), only.nat_chains());
    }
    // What the kernel did settles a DNAT's rule. A drop does not, since something else may have made it.
    if query.fate == Fate::Passed {
        evaluation.turns_on_client = evaluation.findings.len() + evaluation.gaps.len() > 1;
    }
    evaluation
}

fn queues(step: &super::Step) -> bool {
    step.rule.text().is_some_and(|text| text.split(' ').any(|word| ["NFQUEUE", "QUEUE", "queue"].contains(&word)))
}

fn add_branch(evaluation: &mut Evaluation, rules: &Ruleset, branch: &Branch, fate: Fate) {
    let gap = match (branch.outcome, branch.decider()) {
        (Outcome::Unknown(Obstacle::Target), Some(step)) if fate == Fate::Queued && queues(step) => {
            return evaluation.findings.push(branch.finding(step, rules));
        }
        (Outcome::Unknown(Obstacle::Target), Some(step)) => {
            format!("whatever the target of {} does", step.rule.quote(branch.packet.family))
        }
        (Outcome::Unknown(Obstacle::MissingRules), _) => {
            format!("a rule of the {} table that could not be read", branch.table)
        }
        (Outcome::Unknown(_), _) => "a rule that could not be followed".into(),
        _ if fate == Fate::Accepted => return evaluation.findings.extend(branch.accept_by_port(rules)),
        (_, Some(step)) if fate != Fate::Passed || matches!(step.effect, Effect::Dnat(_)) => {
            let finding = branch.finding(step, rules);
            let place = (&finding.excerpt.chain, finding.excerpt.position);
            if evaluation.findings.iter().any(|known| (&known.excerpt.chain, known.excerpt.position) == place) {
                return;
            }
            if evaluation.findings.len() < MAX_FINDINGS {
                return evaluation.findings.push(finding);
            }
            "further rules".into()
        }
        _ => return,
    };
    if !evaluation.gaps.contains(&gap) {
        evaluation.gaps.push(gap);
    }
}

fn may_turn_on_client(branch: &Branch) -> bool {
    branch.outcome == Outcome::Unknown(Obstacle::Limit)
        || branch.assumptions.iter().any(|assumption| match assumption {
            Assumption::Rule { questions, .. } => questions.iter().any(Question::is_about_ends),
            Assumption::Element { is_about_ends, .. } => *is_about_ends,
            _ => false,
        })
}

fn entering_packet(hook_query: &HookQuery) -> Packet {
    let State { source, destination, mark } = hook_query.entered;
    let is_plain = |port: &Port| matches!(port, Port::Plain(_) | Port::Absent);
    let bridge_port = |is_absent| if is_absent { Device::Absent } else { Device::UNKNOWN };
    Packet {
        input: (&hook_query.input).into(),
        output: (&hook_query.output).into(),
        bridge_input: bridge_port(is_plain(&hook_query.input)),
        // Only a frame that is bridged has its way out chosen while netfilter sees it.
        bridge_output: bridge_port(is_plain(&hook_query.input) || is_plain(&hook_query.output)),
        mark: mark.map_or(MarkBits::UNKNOWN, Into::into),
        tracking: tracking(hook_query),
        is_from_ipvs: if hook_query.may_be_from_ipvs { Truth::Undecided } else { Truth::No },
        ..Packet::new(hook_query.family, hook_query.kind, source.into(), destination.into())
    }
}

fn tracking(hook_query: &HookQuery) -> Tracking {
    let (is_new, client, server, has_dnat, has_snat) = match hook_query.entry {
        Entry::Tracked { is_new, client, server, has_dnat, has_snat } => (is_new, client, server, has_dnat, has_snat),
        Entry::Untracked => return Tracking::Untracked,
        Entry::Invalid => return Tracking::Invalid,
        Entry::Unknown => return Tracking::Unknown,
    };
    let first = Connection::first(client.into(), server.into());
    let done = |has: Option<bool>| match has {
        Some(true) => Translation::Changed,
        Some(false) => Translation::Unchanged,
        None => Translation::Unknown,
    };
    // Rules on an earlier hook, or for an earlier packet, may have marked the connection.
    let later = Connection { dnat: done(has_dnat), mark: MarkBits::UNKNOWN, ..first };
    Tracking::Tracked(match (hook_query.kind, is_new, hook_query.hook) {
        (kind, ..) if kind.is_answer() => Connection { stage: Stage::Reply, snat: done(has_snat), ..later },
        (Kind::Segment, false, _) => Connection { stage: Stage::Established, snat: done(has_snat), ..later },
        (Kind::TooBig, ..) => Connection { stage: Stage::Related, snat: Translation::Unknown, ..later },
        (_, false, _) => Connection { stage: Stage::Repeated, snat: done(has_snat), ..later },
        (_, true, Hook::Prerouting | Hook::Output) => first,
        (_, true, _) => later,
    })
}

fn observed(hook_query: &HookQuery) -> Observed {
    // What is unknown here was unknown on entering too, and so is never compared.
    let any =
        if hook_query.family == Family::Ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let address = |party: Party| Address { ip: party.ip.unwrap_or(any), port: party.port.unwrap_or(0) };
    let tuple = Tuple { source: address(hook_query.ended.source), destination: address(hook_query.ended.destination) };
    let fate = if hook_query.fate == Fate::Accepted { Fate::Passed } else { hook_query.fate };
    Observed { fate, tuple: Some(tuple), mark: hook_query.ended.mark }
}

impl From<Party> for End {
    fn from(Party { ip, port, is_local }: Party) -> Self {
        let address_type = is_local.map(|is_local| if is_local { AddressType::Local } else { AddressType::Remote });
        Self { ip: ip.map_or(Ip::Unknown, Ip::Is), port, address_type }
    }
}

impl From<&Port> for Device {
    fn from(port: &Port) -> Self {
        match port {
            Port::Plain(name) | Port::Bridge(name) => Self::Named(name.clone()),
            Port::Absent => Self::Absent,
            Port::Unknown => Self::UNKNOWN,
        }
    }
}
