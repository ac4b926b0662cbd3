//! Describes a packet on a hook for the evaluator, and asks about it.

use std::net::IpAddr;

use model::{
    event::{Conntrack, Device, IcmpMeaning, Packet, PacketEvent, Place, TunnelKind},
    facts::{
        Reading,
        evaluation::Evaluation,
        hook_query::{Entry, Fate, HookQuery, Kind, Party, Port, State},
    },
    net::{Address, Hook, Mark, Tuple},
    report::Direction,
};

use super::{
    case::Case,
    routing::{Choice, Question},
};
use crate::{
    attempt::{PacketDrop, PacketPath},
    diagnose::{ipvs, routing},
};

/// How much a question tells of the client, whose address and port differ from one attempt to the next.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Detail {
    Nothing,
    Address,
    Port,
}

/// The rules that can have stopped the packet on `hook`. `None` while that is not known.
pub fn evaluate_drop<'a>(case: &Case<'a>, dropped: PacketDrop, hook: Hook) -> Option<&'a Evaluation> {
    let query = hook_drop_query(case, dropped, hook)?;
    evaluate(case, |detail| case.facts.evaluation(query(detail).into()))
}

fn hook_drop_query(case: &Case, dropped: PacketDrop, hook: Hook) -> Option<impl Fn(Detail) -> HookQuery> {
    // Without hooks, the drop itself is the best view of a packet that was routed.
    let entering =
        dropped.before.filter(|_| dropped.hook().is_some() || hook == Hook::Prerouting).unwrap_or(dropped.seen.event);
    let input = match hook {
        Hook::Output => Port::Absent,
        // Whether POSTROUTING sees the input device depends on the kernel's version.
        Hook::Postrouting => Port::Unknown,
        _ => port(case, dropped.before.and_then(|before| before.input.as_ref())),
    };
    let output = match (hook, dropped.hook()) {
        (Hook::Prerouting | Hook::Input, _) => Port::Absent,
        (_, Some(_)) => port(case, entering.output.as_ref()),
        (_, None) => routed_port(case, dropped),
    };
    drop_query(case, dropped, hook, entering, (input, output))
}

/// The same, had conntrack followed the connection and seen it answered.
pub fn evaluate_drop_if_tracked<'a>(case: &Case<'a>, dropped: PacketDrop, hook: Hook) -> Option<&'a Evaluation> {
    let query = hook_drop_query(case, dropped, hook)?;
    evaluate(case, |detail| {
        let (client, server) = (party(case, case.client(), detail), party(case, case.destination(), Detail::Port));
        let entry = Entry::Tracked { is_new: false, client, server, has_dnat: None, has_snat: None };
        case.facts.evaluation(HookQuery { entry, ..query(detail) }.into())
    })
}

/// The rules that would have accepted a SYN to the same port, where a datagram was dropped.
pub fn evaluate_as_syn<'a>(case: &Case<'a>, dropped: PacketDrop, hook: Hook) -> Option<&'a Evaluation> {
    let query = hook_drop_query(case, dropped, hook)?;
    evaluate(case, |detail| {
        let query = query(detail);
        let ended = State { mark: None, ..query.ended };
        case.facts.evaluation(HookQuery { kind: Kind::Syn, ended, fate: Fate::Accepted, ..query }.into())
    })
}

/// The rules that exempt a packet from conntrack, on the first hook that it meets.
pub fn evaluate_exemptions<'a>(case: &Case<'a>, path: &PacketPath) -> Option<&'a Evaluation> {
    let (first, hook) = (path.bare().next()?, if path.is_made_on_node() { Hook::Output } else { Hook::Prerouting });
    let (input, output) = match hook {
        Hook::Output => (Port::Absent, port(case, first.output.as_ref())),
        _ => (port(case, first.input.as_ref()), Port::Absent),
    };
    let (kind, family) = (kind(first)?, case.family());
    evaluate(case, |detail| {
        let entered = state(case, first, detail);
        let (ended, input, output) = (State { mark: None, ..entered }, input.clone(), output.clone());
        let (entry, fate) = (Entry::Unknown, Fate::Passed);
        let query =
            HookQuery { hook, family, kind, entered, ended, input, output, entry, may_be_from_ipvs: false, fate };
        case.facts.evaluation(query.into())
    })
}

/// As [`evaluate_drop`], for the chains of devices and bridges, on the way in if `side` is PREROUTING.
pub fn evaluate_link_drop<'a>(case: &Case<'a>, dropped: PacketDrop, side: Hook) -> Option<&'a Evaluation> {
    let arrivals = case.transmission.last_path().on_node().filter(|event| event.place == Place::Received);
    let mut devices = arrivals
        .filter(|event| event.tunnel.is_some() == dropped.seen.tunnel.is_some())
        .filter_map(|it| it.input.as_ref());
    let first = devices.next();
    let bridge_port = first.filter(|device| case.link(device.index).is_some_and(|link| link.master.is_some()));
    let input = if side == Hook::Prerouting { port(case, first) } else { Port::Unknown };
    let output = match dropped.before.and_then(|before| before.output.as_ref()) {
        Some(device) => port(case, Some(device)),
        None if side == Hook::Postrouting || matches!(input, Port::Bridge(_)) => {
            routed_port(&case.for_detail(), dropped)
        }
        None => Port::Absent,
    };
    let bridge_port = bridge_port.filter(|_| matches!(input, Port::Bridge(_))).map(|device| device.name.clone());
    let query = drop_query(case, dropped, side, dropped.seen.event, (input, output))?;
    evaluate(case, |detail| case.facts.link_evaluation((query(detail).into(), bridge_port.clone())))
}

fn drop_query(
    case: &Case,
    dropped: PacketDrop,
    hook: Hook,
    entering: &PacketEvent,
    (input, output): (Port, Port),
) -> Option<impl Fn(Detail) -> HookQuery> {
    let (seen, kind) = (dropped.seen.event, kind(dropped.seen.event)?);
    let is_first_hook = matches!(hook, Hook::Prerouting | Hook::Output);
    let is_rejected = dropped.direction() == Direction::Request && case.transmission.reply_packet().is_some();
    let fate = match (is_rejected, case.is_refused_by_queue(dropped)) {
        (true, _) => Fate::Rejected,
        (false, true) => Fate::Queued,
        (false, false) => Fate::Dropped,
    };
    Some(move |detail| {
        let entered = state(case, entering, detail);
        let (is_new, is_reply) = (seen.conntrack == Conntrack::New, kind.is_answer());
        let entry = match seen.conntrack {
            Conntrack::New | Conntrack::Confirmed if seen.tunnel.is_some() => {
                let (client, server) = (entered.source, entered.destination);
                Entry::Tracked { is_new, client, server, has_dnat: None, has_snat: None }
            }
            // An entry that a SYN-ACK creates is not of this connection's direction.
            Conntrack::New if is_reply => Entry::Unknown,
            Conntrack::New | Conntrack::Confirmed => Entry::Tracked {
                is_new,
                client: party(case, case.client(), detail),
                server: party(case, case.destination(), Detail::Port),
                // IPVS translates without telling conntrack's NAT.
                has_dnat: ipvs::balancer(case).is_none().then_some(case.transmission.dnat.is_some()),
                has_snat: is_reply.then_some(case.transmission.snat.is_some()),
            },
            Conntrack::Untracked => Entry::Untracked,
            Conntrack::None if !is_first_hook => Entry::Invalid,
            Conntrack::None | Conntrack::Opaque => Entry::Unknown,
        };
        HookQuery {
            hook,
            family: seen.outermost().source.family(),
            kind,
            entered,
            ended: state(case, seen, detail),
            input: input.clone(),
            output: output.clone(),
            entry,
            may_be_from_ipvs: case.start.setup.proxy_mode.as_deref() == Some("ipvs") || ipvs::balancer(case).is_some(),
            fate,
        }
    })
}

/// The rules that can have translated the SYN to `target`.
pub fn evaluate_dnat<'a>(case: &Case<'a>, target: Address) -> Option<&'a Evaluation> {
    let hook = case.nat_hook();
    let entering = case.transmission.request.bare().find(|seen| seen.place == Place::Entered(hook));
    let (input, output) = match hook {
        Hook::Output => (Port::Absent, port(case, entering.and_then(|seen| seen.output.as_ref()))),
        _ => (port(case, entering.and_then(|seen| seen.input.as_ref())), Port::Absent),
    };
    evaluate(case, |detail| {
        let (client, server) = (party(case, case.client(), detail), party(case, case.destination(), Detail::Port));
        let query = HookQuery {
            hook,
            family: case.family(),
            kind: Kind::request(case.protocol()),
            entered: State { source: client, destination: server, mark: entering.map(|seen| seen.mark) },
            ended: State { source: client, destination: party(case, target, Detail::Port), mark: None },
            input: input.clone(),
            output: output.clone(),
            entry: Entry::Tracked { is_new: true, client, server, has_dnat: None, has_snat: None },
            may_be_from_ipvs: false,
            fate: Fate::Passed,
        };
        case.facts.evaluation(query.into())
    })
}

/// Tells more of the client only while that could change the answer.
fn evaluate<'a>(case: &Case<'a>, ask: impl Fn(Detail) -> Reading<&'a Evaluation>) -> Option<&'a Evaluation> {
    // Without the node's addresses the question would be another one, and soon be asked again.
    case.facts.links(()).known()?;
    for detail in [Detail::Nothing, Detail::Address] {
        let evaluation = ask(detail).known()?;
        if !evaluation.turns_on_client {
            return Some(evaluation);
        }
    }
    case.facts.turn_on_client_port();
    ask(Detail::Port).known()
}

fn state(case: &Case, event: &PacketEvent, detail: Detail) -> State {
    let Tuple { source, destination } = event.outermost();
    let (of_source, of_destination) = match (event.tunnel, event.packet) {
        // A tunnel's ends are few, but its source port is a hash of the connection's.
        (Some(_), _) => (if detail == Detail::Port { detail } else { Detail::Address }, Detail::Port),
        (None, Packet::Syn | Packet::Datagram | Packet::Segment) => (detail, Detail::Port),
        (None, _) => (Detail::Port, detail),
    };
    let (source, destination) = (party(case, source, of_source), party(case, destination, of_destination));
    State { source, destination, mark: Some(event.mark) }
}

fn party(case: &Case, address: Address, detail: Detail) -> Party {
    Party {
        ip: (detail >= Detail::Address).then_some(address.ip),
        port: (detail == Detail::Port).then_some(address.port),
        is_local: case.is_local(address.ip),
    }
}

fn port(case: &Case, device: Option<&Device>) -> Port {
    device.map_or(Port::Unknown, |device| port_by_index(case, device.index))
}

/// With no hook to see it on, a bridge's port is taken for the device although rules see the bridge.
fn port_by_index(case: &Case, index: u32) -> Port {
    let link = case.link(index);
    match link.and_then(|link| case.link(link.master?)).filter(|master| master.is_kind("bridge")).or(link) {
        Some(link) if link.is_kind("bridge") => Port::Bridge(link.name.clone()),
        Some(link) if link.master.is_none() => Port::Plain(link.name.clone()),
        _ => Port::Unknown,
    }
}

pub fn routed_port(case: &Case, dropped: PacketDrop) -> Port {
    let arrival = dropped.before.filter(|before| before.place == Place::Received).and_then(|it| it.input.as_ref());
    let input = arrival.map_or("lo", |device| &device.name);
    port_of_route(case, &Question { input, ..Question::about(dropped.seen.event) })
}

pub fn port_toward(case: &Case, from: IpAddr, to: IpAddr) -> Port {
    if to.is_unspecified() {
        Port::Unknown
    } else {
        port_of_route(case, &Question { from, to, mark: Mark(0), input: "lo" })
    }
}

fn port_of_route(case: &Case, question: &Question) -> Port {
    match routing::choose_route(case, question) {
        Some(Choice::Route(_, route)) => route.device.map_or(Port::Unknown, |index| port_by_index(case, index)),
        _ => Port::Unknown,
    }
}

/// `None` for a packet that the evaluator does not know, such as a reset or most ICMP errors.
pub fn kind(event: &PacketEvent) -> Option<Kind> {
    match (event.tunnel.map(|tunnel| tunnel.kind), event.packet) {
        (Some(TunnelKind::Ipip), _) => event.tuple.source.ip.is_ipv4().then_some(Kind::Ipip),
        (Some(_), _) => Some(Kind::Udp),
        (None, Packet::Syn) => Some(Kind::Syn),
        (None, Packet::SynAck) => Some(Kind::SynAck),
        (None, Packet::Datagram) => Some(Kind::Udp),
        (None, Packet::Reply) => Some(Kind::UdpReply),
        (None, Packet::Segment) => Some(Kind::Segment),
        (None, Packet::ServerSegment) => Some(Kind::ServerSegment),
        (None, Packet::IcmpError(error)) if error.meaning() == IcmpMeaning::TooBig => Some(Kind::TooBig),
        (None, _) => None,
    }
}
