//! Compares the evaluator with the kernel's own trace, on generated rules and real packets.

mod generate;
mod node;
mod wire;

use std::net::IpAddr;

use model::net::{Address, Family, Tuple};
use rules::{
    evaluate::*,
    save::{self, Dump},
};

use self::{
    generate::Generator,
    node::{Addresses, Node, Trace},
};

const NODES: [Family; 4] = [Family::Ipv4, Family::Ipv4, Family::Ipv4, Family::Ipv6];
const RULESETS_PER_NODE: usize = 130;
const RULESETS_PER_IPSETS: usize = 10;
const SYNS_PER_RULESET: usize = 12;

struct Case {
    text: String,
    dump: Dump,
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
fn the_evaluator_agrees_with_the_kernel() {
    // Loading rules is mostly waiting for the kernel, so several nodes work at once.
    let threads: Vec<_> =
        (1..).zip(NODES).map(|(seed, family)| std::thread::spawn(move || compare_on_one_node(seed, family))).collect();
    let tallies: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
    for tally in tallies {
        let tally = tally.expect("a node failed; see its message above");
        println!("{tally:?}");
        assert!(tally.decided * 100 >= tally.packets * 90, "too few packets were decided: {tally:?}");
        let rarest = tally.stopped.min(tally.translated).min(tally.replies);
        assert!(rarest * 20 >= tally.packets, "the generated cases lack variety: {tally:?}");
    }
}

fn compare_on_one_node(seed: u8, family: Family) -> Tally {
    let mut node = Node::on_this_thread(family);
    let addresses = Addresses::of(family);
    let mut generator = Generator::new(seed, family);
    let mut tally = Tally::default();
    let mut client_port = 1024;
    for round in 0..RULESETS_PER_NODE {
        if round % RULESETS_PER_IPSETS == 0 {
            node.load_sets(&generator.sets());
        }
        let has_doubts = round % 5 == 0;
        let text = node.load_rules(&generator.ruleset(has_doubts));
        let case = Case { dump: save::parse(&text).unwrap(), text, addresses, has_doubts };
        for _ in 0..SYNS_PER_RULESET {
            // A new port makes each packet the first of its connection.
            client_port += 37;
            let (kind, device, tuple) = generator.packet(client_port);
            let mut packet = arriving(addresses, kind, device, tuple);
            if kind == Kind::SynAck {
                packet.tracking = Tracking::Invalid;
            }
            let trace = node.send(kind, device, tuple);
            let branch = compare(&case, &packet, &trace, &mut tally);
            let (Some(branch), Kind::Syn, Some(sent)) = (branch, kind, trace.forwarded) else { continue };
            let Tracking::Tracked(connection) = branch.packet.tracking else { continue };
            let device = addresses.device_toward(sent.destination.ip);
            let mut reply = arriving(addresses, Kind::SynAck, device, sent.reversed());
            reply.tracking = Tracking::Tracked(Connection { stage: Stage::Reply, ..connection });
            let trace = node.send(Kind::SynAck, device, sent.reversed());
            compare(&case, &reply, &trace, &mut tally);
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

/// Gives the branch, if there is only one.
fn compare<'d>(case: &'d Case, packet: &Packet, trace: &Trace, tally: &mut Tally) -> Option<Branch<'d>> {
    let Case { dump, addresses, text, .. } = case;
    let route = |ip: IpAddr| match addresses.is_local(ip) {
        true => Route::Local,
        false => Route::Forward(Device::Named(addresses.device_toward(ip).into())),
    };
    let unknown = Route::Unknown(Device::UNKNOWN);
    let mut branches =
        traverse(&[dump], packet.clone(), &[], |it| it.packet.destination.ip.exact().map_or(unknown.clone(), route));
    let is_whole = |branch: &Branch| branches.len() == 1 && steps(branch).count() == trace.rules.len();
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
    let has_same_steps = steps(branch).all(|step| traced.any(|rule| rule == step));
    let fits = |end: End, address: Address| end.ip.exact().is_none_or(|ip| ip == address.ip);
    has_same_steps
        && match (branch.outcome, trace.passed) {
            (Outcome::Dropped | Outcome::Rejected, None) => traced.next().is_none(),
            (Outcome::Passed, Some((hook, Tuple { source, destination }))) => {
                hook == branch.hook
                    && fits(branch.packet.source, source)
                    && fits(branch.packet.destination, destination)
                    && branch.packet.destination.port.is_none_or(|port| port == destination.port)
            }
            _ => false,
        }
}

/// As [`Trace::rules`] has them.
fn steps<'d>(branch: &Branch<'d>) -> impl Iterator<Item = (&'d str, &'d str, Option<usize>)> {
    let steps = branch.steps.iter().filter(|step| step.rule.text.is_some() || step.effect == Effect::Drop);
    steps.map(|Step { rule, .. }| (rule.table, rule.chain, rule.text.map(|_| rule.position)))
}

fn outline(branches: &[Branch]) -> Vec<String> {
    let line = |it: &Branch| format!("{:?} {:?} {:?}", it.outcome, steps(it).collect::<Vec<_>>(), it.packet);
    branches.iter().map(line).collect()
}
