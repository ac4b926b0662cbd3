//! Answers which iptables rules can have done what the kernel was seen to do.

use std::net::{Ipv4Addr, Ipv6Addr};

use model::{
    facts::{
        evaluation::Evaluation,
        hook_query::{Entry, Fate, HookQuery, Kind, Party, Port, State},
    },
    net::{Address, Family, Hook, Tuple},
};

use super::{
    AddressType, Assumption, Branch, Connection, Device, Effect, End, Ip, MarkBits, Observed, Obstacle, Outcome,
    Packet, Question, Stage, Tracking, Translation, Truth, attribute, hook::through, walk::Budget,
};
use crate::save::{Dump, Extent};

/// More candidates than this help nobody.
const MAX_FINDINGS: usize = 8;

pub fn evaluate(dumps: &[&Dump], hook_query: &HookQuery) -> Evaluation {
    let mut evaluation = Evaluation::default();
    let unprintable = dumps.iter().flat_map(|dump| &dump.tables).filter(|table| table.extent == Extent::Unprintable);
    evaluation.gaps.extend(unprintable.map(|table| format!("a native nftables rule in the {} table", table.name)));
    let mut packet = entering_packet(hook_query);
    add(&mut evaluation, dumps, hook_query, &packet);
    // Native rules may have changed the packet on this hook before these stopped it.
    if evaluation.findings.is_empty() && hook_query.fate != Fate::Passed && hook_query.hook != Hook::Prerouting {
        let entered = packet.clone();
        packet.mark = hook_query.ended.mark.map_or(MarkBits::UNKNOWN, Into::into);
        packet.destination = hook_query.ended.destination.into();
        if let Tracking::Tracked(connection) = &mut packet.tracking
            && packet.destination != entered.destination
        {
            connection.dnat = Translation::Changed;
        }
        if packet != entered {
            add(&mut evaluation, dumps, hook_query, &packet);
        }
    }
    evaluation
}

fn add(evaluation: &mut Evaluation, dumps: &[&Dump], hook_query: &HookQuery, packet: &Packet) {
    // The kernel's order between two backends depends on which was loaded first, so both are tried.
    let reversed: Vec<&Dump> = dumps.iter().rev().copied().collect();
    for dumps in [dumps, &reversed].into_iter().take(dumps.len()) {
        for branch in attribute(dumps, hook_query.hook, packet.clone(), observed(hook_query)) {
            add_branch(evaluation, dumps, &branch, hook_query.fate);
        }
        // What the kernel did settles a DNAT's rule. A drop does not, since something else may have made it.
        evaluation.turns_on_client |= match hook_query.fate {
            Fate::Passed => evaluation.findings.len() + evaluation.gaps.len() > 1,
            _ => {
                let start = Branch::start(hook_query.hook, packet.clone());
                let all = through(dumps, hook_query.hook, start, &mut Budget::new());
                all.iter().filter(|branch| branch.outcome != Outcome::Passed).any(may_turn_on_client)
            }
        };
    }
}

fn add_branch(evaluation: &mut Evaluation, dumps: &[&Dump], branch: &Branch, fate: Fate) {
    let gap = match (branch.outcome, branch.decider()) {
        (Outcome::Unknown(Obstacle::Target), Some(step)) => {
            format!("whatever the target of {} does", step.rule.quote(branch.packet.family))
        }
        (Outcome::Unknown(_), _) => "a rule that could not be followed".into(),
        (_, Some(step)) if fate != Fate::Passed || matches!(step.effect, Effect::Dnat(_)) => {
            let Some(finding) = branch.finding(step, dumps) else { return };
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
    const BLIND_MODULES: [&str; 7] = ["limit", "hashlimit", "connlimit", "recent", "time", "physdev", "rpfilter"];
    let is_blind = |question: &Question| match question {
        Question::Basic(option) => ["-i", "-o"].contains(&option.name),
        Question::Module(name) => BLIND_MODULES.contains(name),
    };
    branch.outcome == Outcome::Unknown(Obstacle::Limit)
        || branch.assumptions.iter().any(|assumption| match assumption {
            Assumption::Rule { questions, .. } => !questions.iter().all(is_blind),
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
        (Kind::SynAck, ..) => Connection { stage: Stage::Reply, snat: done(has_snat), ..later },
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
    Observed { fate: hook_query.fate, tuple: Some(tuple), mark: hook_query.ended.mark }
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
