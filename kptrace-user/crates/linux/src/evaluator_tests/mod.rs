//! Compares the evaluator with the kernel's own trace, on generated rules and real packets.

mod generate;
mod generate_nft;
mod node;
mod wire;

use std::net::IpAddr;

use model::net::{Address, Family, Tuple};
use rules::{Ruleset, Truth, evaluate::*};

use self::{
    generate::Generator,
    node::{Addresses, Node, Trace},
};
use crate::rulebook::{Rulebook, Tables};

const NODES: [Family; 4] = [Family::Ipv4, Family::Ipv4, Family::Ipv4, Family::Ipv6];
const RULESETS_PER_NODE: usize = 100;
const RULESETS_PER_IPSETS: usize = 10;
const SYNS_PER_RULESET: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Language {
    Iptables,
    Nft,
}

/// The loaded rules, as one way to read them gives them.
struct Case {
    /// The way, and the text.
    text: String,
    rules: Ruleset,
    addresses: &'static Addresses,
    /// Without doubts there must be one branch, with every rule of the trace and no other. With
    /// them, one of the branches must be the kernel's, less the rules that it leaves open.
    has_doubts: bool,
}

#[derive(Debug, Default)]
struct Tally {
    packets: usize,
    /// Those with only one branch.
    decided: usize,
    stopped: usize,
    translated: usize,
    replies: usize,
}

#[test]
fn the_evaluator_agrees_with_the_kernel_on_iptables() {
    compare_on_every_node(Language::Iptables);
}

#[test]
fn the_evaluator_agrees_with_the_kernel_on_nftables() {
    compare_on_every_node(Language::Nft);
}

#[test]
fn rules_from_the_kernel_read_as_iptables_save_prints_them() {
    for family in Family::BOTH {
        let compare = move || {
            let (mut node, mut generator) = (Node::on_this_thread(family), Generator::new(9, family));
            node.load_sets(&generator.sets());
            for _ in 0..20 {
                let rules = generator.ruleset(true);
                let ([by_nft, ..], by_legacy) = (node.load_rules(&rules), node.load_legacy_rules(&rules));
                let all = from_kernel(family);
                for (saved, is_legacy) in [(by_nft, false), (by_legacy, true)] {
                    for table in &rules::parse(&saved).unwrap().tables {
                        let own = all.named(&table.name, family).find(|own| own.is_legacy() == is_legacy).unwrap();
                        assert_eq!(texts(own), texts(table), "legacy: {is_legacy}");
                    }
                }
            }
        };
        std::thread::spawn(compare).join().expect("see the message above");
    }
}

/// Without the options of NFLOG, which kptrace does not print.
fn texts(table: &rules::Table) -> Vec<String> {
    let mut texts = Vec::new();
    table.each_rule(|_| true, |_, rule| texts.extend(rule.text.split_inclusive("-j NFLOG").next().map(String::from)));
    texts.sort();
    texts
}

fn from_kernel(family: Family) -> Ruleset {
    let rules = Rulebook::default().read(family, Tables::All, std::sync::Arc::clone).unwrap();
    without_test_tables(std::sync::Arc::into_inner(rules).unwrap())
}

fn without_test_tables(mut rules: Ruleset) -> Ruleset {
    rules.tables.retain(|table| !["kptrace-test", "observer"].contains(&table.name.as_str()));
    rules
}

fn compare_on_every_node(language: Language) {
    // Loading rules is mostly waiting for the kernel, so several nodes work at once.
    let start = |(seed, family)| std::thread::spawn(move || compare_on_one_node(seed, family, language));
    let threads: Vec<_> = (1..).zip(NODES).map(start).collect();
    let tallies: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
    for tally in tallies {
        let tally = tally.expect("a node failed; see its message above");
        println!("{tally:?}");
        assert!(tally.decided * 100 >= tally.packets * 90, "too few packets were decided: {tally:?}");
        let rarest = tally.stopped.min(tally.translated).min(tally.replies);
        assert!(rarest * 20 >= tally.packets, "the generated cases lack variety: {tally:?}");
    }
}

fn compare_on_one_node(seed: u8, family: Family, language: Language) -> Tally {
    let mut node = Node::on_this_thread(family);
    let addresses = Addresses::of(family);
    let mut generator = Generator::new(seed, family);
    let mut tally = Tally::default();
    let mut client_port = 1024;
    for round in 0..RULESETS_PER_NODE {
        if round % RULESETS_PER_IPSETS == 0 && language == Language::Iptables {
            node.load_sets(&generator.sets());
        }
        let has_doubts = round % 5 == 0;
        // Neither `iptables -nvL` nor nft shows all that an iptables rule has.
        let texts: Vec<_> = match language {
            Language::Iptables => {
                node.load_rules(&generator.ruleset(has_doubts)).into_iter().zip([has_doubts, true, true]).collect()
            }
            Language::Nft => {
                node.load_native_rules(&generator.native_ruleset(has_doubts)).map(|text| (text, has_doubts)).into()
            }
        };
        let mut cases = vec![Case {
            text: format!("from the kernel:\n{}", texts[0].0),
            rules: from_kernel(family),
            addresses,
            has_doubts,
        }];
        cases.extend(texts.into_iter().map(|(text, has_doubts)| {
            let rules = rules::parse(&text).unwrap_or_else(|error| panic!("{text}\n{error}"));
            Case { rules: without_test_tables(rules), text, addresses, has_doubts }
        }));
        for _ in 0..SYNS_PER_RULESET {
            // A new port makes each packet the first of its connection.
            client_port += 37;
            let (kind, device, tuple) = generator.packet(client_port);
            let mut packet = arriving(addresses, kind, device, tuple);
            if kind == Kind::SynAck {
                packet.tracking = Tracking::Invalid;
            }
            let trace = node.send(kind, device, tuple);
            let branch = compare_all(&cases, &packet, &trace, &mut tally);
            let (Some(branch), Kind::Syn, Some(sent)) = (branch, kind, trace.forwarded) else { continue };
            let Tracking::Tracked(connection) = branch.packet.tracking else { continue };
            let device = addresses.device_toward(sent.destination.ip);
            let mut reply = arriving(addresses, Kind::SynAck, device, sent.reversed());
            reply.tracking = Tracking::Tracked(Connection { stage: Stage::Reply, ..connection });
            let trace = node.send(Kind::SynAck, device, sent.reversed());
            compare_all(&cases, &reply, &trace, &mut tally);
            tally.replies += 1;
        }
    }
    tally
}

fn arriving(addresses: &Addresses, kind: Kind, device: &str, tuple: Tuple) -> Packet {
    let end = |address: Address| {
        End::new(address, Some(if addresses.is_local(address.ip) { AddressType::Local } else { AddressType::Remote }))
    };
    let family = tuple.source.family();
    Packet::arriving(family, kind, end(tuple.source), end(tuple.destination), Device::Named(device.into()))
}

/// Only the first case counts in the tally.
fn compare_all<'d>(cases: &'d [Case], packet: &Packet, trace: &Trace, tally: &mut Tally) -> Option<Branch<'d>> {
    cases[1..].iter().for_each(|case| _ = compare(case, packet, trace, &mut Tally::default()));
    compare(&cases[0], packet, trace, tally)
}

/// Gives the branch, if there is only one.
fn compare<'d>(case: &'d Case, packet: &Packet, trace: &Trace, tally: &mut Tally) -> Option<Branch<'d>> {
    let Case { rules, addresses, text, .. } = case;
    let route = |ip: IpAddr| match addresses.is_local(ip) {
        true => Route::Local,
        false => Route::Forward(Device::Named(addresses.device_toward(ip).into()), Truth::No),
    };
    let unknown = Route::Unknown(Device::UNKNOWN);
    let mut branches =
        traverse(rules, packet.clone(), |it| it.packet.destination.ip.exact().map_or(unknown.clone(), route));
    let is_whole = |branch: &Branch| {
        branches.len() == 1
            && !matches!(branch.outcome, Outcome::Unknown(_))
            && steps(branch)
                .eq(trace.rules.iter().map(|(table, chain, position)| (table.as_str(), chain.as_str(), *position)))
    };
    let is_found = branches.iter().any(|branch| agrees(branch, trace) && (case.has_doubts || is_whole(branch)));
    assert!(is_found, "{text}\npacket: {packet:?}\nkernel: {trace:?}\nevaluator: {:#?}", outline(&branches));
    tally.packets += 1;
    tally.stopped += usize::from(trace.passed.is_none());
    let branch = branches.pop().filter(|_| branches.is_empty())?;
    tally.decided += 1;
    tally.translated +=
        usize::from(branch.steps.iter().any(|it| matches!(it.effect, Effect::Dnat(_) | Effect::Snat(_))));
    Some(branch)
}

fn agrees(branch: &Branch, trace: &Trace) -> bool {
    let mut traced = trace.rules.iter().map(|(table, chain, position)| (table.as_str(), chain.as_str(), *position));
    // Chains of one priority may have run in another order.
    let has_same_steps = steps(branch).all(|step| traced.clone().any(|rule| rule == step));
    let fits = |end: End, address: Address| end.ip.exact().is_none_or(|ip| ip == address.ip);
    has_same_steps
        && match (branch.outcome, trace.passed) {
            (Outcome::Dropped | Outcome::Rejected, None) => traced.next_back() == steps(branch).last(),
            (Outcome::Passed, Some((hook, Tuple { source, destination }))) => {
                hook == branch.hook
                    && fits(branch.packet.source, source)
                    && fits(branch.packet.destination, destination)
                    && branch.packet.destination.port.is_none_or(|port| port == destination.port)
            }
            // It claims nothing.
            (Outcome::Unknown(_), _) => true,
            _ => false,
        }
}

/// As [`Trace::rules`] has them.
fn steps<'d>(branch: &Branch<'d>) -> impl Iterator<Item = (&'d str, &'d str, Option<usize>)> {
    let mut rules: Vec<_> = branch
        .steps
        .iter()
        .filter(|it| it.rule.rule().is_some() || it.effect == Effect::Drop)
        .map(|it| it.rule)
        .collect();
    rules.dedup();
    rules.into_iter().map(|rule| (rule.table.name.as_str(), rule.chain.name.as_str(), rule.position()))
}

fn outline(branches: &[Branch]) -> Vec<String> {
    let line = |it: &Branch| format!("{:?} {:?} {:?}", it.outcome, steps(it).collect::<Vec<_>>(), it.packet);
    branches.iter().map(line).collect()
}
