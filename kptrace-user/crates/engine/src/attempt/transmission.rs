//! One transmission of a SYN as the node and its pods saw it: there, and back.

use std::ops::Deref;

use model::{
    event::{Device, Drop, IcmpMeaning, Packet, PacketEvent, Place, RuleHit},
    net::{Address, Hook, Namespace, Tuple},
    report::{Direction, Scope},
    time::Moment,
};

use super::{Attempt, TransmissionEvents};

pub struct Transmission<'a> {
    pub started: Moment,
    pub request: PacketPath<'a>,
    /// The first reply that got through, or else the first.
    pub reply: PacketPath<'a>,
    pub hits: &'a [RuleHit],
    pub dnat: Option<Address>,
    pub snat: Option<Address>,
    /// Whether a process of the node itself sent the SYN.
    pub is_client_local: bool,
    /// Whether the reply left for the client, or reached a local one.
    pub is_replied: bool,
}

/// A transmission's part inside a pod, as if the pod were the node.
pub struct InPod<'a> {
    pub scope: Scope,
    pub namespace: Namespace,
    /// The SYN's, before any NAT in the pod.
    pub tuple: Tuple,
    pub transmission: Transmission<'a>,
}

/// The packet events of one packet, in order. Only the last can be a drop.
#[derive(Default)]
pub struct PacketPath<'a>(Vec<PathEvent<'a>>);

#[derive(Clone, Copy)]
pub struct PathEvent<'a> {
    pub scope: Scope,
    pub event: &'a PacketEvent,
    /// For a drop, the kernel's reason or the one that its function implies.
    pub reason: Option<&'a str>,
}

/// Where a packet was dropped.
#[derive(Clone, Copy)]
pub struct PacketDrop<'a> {
    pub seen: PathEvent<'a>,
    pub drop: &'a Drop,
    /// The packet's last packet event before it, in the same namespace.
    pub before: Option<&'a PacketEvent>,
    /// Where no hook was seen, the one that the diagnosis has worked out.
    pub likely_hook: Option<Hook>,
}

impl<'a> Transmission<'a> {
    /// Packet events in a namespace for which `scope_of` has no scope are left out.
    pub fn new(
        attempt: &Attempt,
        sent: &'a TransmissionEvents,
        scope_of: impl Fn(Namespace) -> Option<Scope>,
        reason_of: impl Fn(&'a Drop) -> Option<&'a str>,
    ) -> Self {
        let (mut request, mut replies) = (Vec::new(), Vec::<Vec<PathEvent>>::new());
        let has_reached_node = sent.events.iter().any(|it| it.namespace.and_then(&scope_of) == Some(Scope::Node));
        for event in &sent.events {
            let Some(scope) = event.namespace.and_then(&scope_of) else { continue };
            let is_reply = event.packet.is_reply();
            // A pod that calls itself is both ends. Before the node, a SYN is the next transmission.
            if !is_reply
                && (scope == Scope::ClientPod && (has_reached_node || event.drop().is_none())
                    || scope == Scope::Pod && event.tuple == attempt.tuple && event.place == Place::Sent)
            {
                continue;
            }
            let seen = PathEvent { scope, event, reason: event.drop().and_then(&reason_of) };
            if !is_reply {
                request.push(seen);
                continue;
            }
            match continued_reply(&replies, seen) {
                Some(index) => replies[index].push(seen),
                None => replies.push(vec![seen]),
            }
        }
        let request = PacketPath::new(request);
        let is_client_local = request.is_made_on_node();
        let mut replies: Vec<PacketPath> =
            replies.into_iter().map(|run| PacketPath::new(run).short_of_client_socket(is_client_local)).collect();
        // Where the tracepoints were skipped, the last hook is the last that is seen of a reply.
        let has_left_unseen = |reply: &PacketPath| {
            let is_resent_unseen = sent.started > attempt.started() && request.is_seen_only_in_hooks();
            let is_dropped_unseen =
                reply.iter().all(|seen| matches!(seen.packet, Packet::IcmpError(_))) && request.packet_drop().is_none();
            reply.is_seen_only_in_hooks()
                && reply
                    .last()
                    .is_some_and(|last| last.place == Place::Passed(Hook::Postrouting) && last.tunnel.is_none())
                && (is_resent_unseen || is_dropped_unseen && reply.is_made_on_node())
        };
        let through = replies.iter().position(|reply| reply.has_got_through(is_client_local) || has_left_unseen(reply));
        let last = request.on_node().next_back().map_or(attempt.tuple, |seen| seen.tuple);
        let reply = if replies.is_empty() { PacketPath::default() } else { replies.swap_remove(through.unwrap_or(0)) };
        // Without hooks, a SYN for one of the node's sockets is last seen before it is translated.
        let is_unseen = request.last().is_some_and(|last| last.scope == Scope::Node && last.place == Place::Received);
        let server =
            reply.bare().next().and_then(|first| first.server).filter(|_| is_unseen && reply.is_made_on_node());
        Self {
            started: sent.started,
            reply,
            request,
            hits: &sent.hits,
            dnat: Some(server.unwrap_or(last.destination)).filter(|address| *address != attempt.tuple.destination),
            snat: Some(last.source).filter(|address| *address != attempt.tuple.source),
            is_client_local,
            is_replied: through.is_some(),
        }
    }

    /// Its part inside the client's pod if it ended there, and else inside the endpoint's.
    pub fn inside_pod(&self, attempt: &Attempt) -> Option<InPod<'a>> {
        let ended_in = self.packet_drop().map(|dropped| dropped.seen.scope);
        let scope = ended_in.filter(|scope| *scope == Scope::ClientPod).unwrap_or(Scope::Pod);
        let part = |path: &PacketPath<'a>| {
            let own = path.iter().filter(|seen| seen.scope == scope);
            PacketPath(own.map(|seen| PathEvent { scope: Scope::Node, ..*seen }).collect())
        };
        let (request, reply, is_client_local) = (part(&self.request), part(&self.reply), scope == Scope::ClientPod);
        let first = *request.first().or(reply.first().filter(|_| is_client_local))?;
        let tuple = if is_client_local { attempt.tuple } else { first.tuple };
        let dnat = request.last().map(|last| last.tuple.destination).filter(|last| *last != tuple.destination);
        let is_replied = reply.has_got_through(is_client_local);
        let transmission =
            Self { started: first.time, request, reply, hits: &[], dnat, snat: None, is_client_local, is_replied };
        Some(InPod { scope, namespace: first.namespace?, tuple, transmission })
    }

    pub fn reply_packet(&self) -> Option<Packet> {
        self.reply.first().map(|seen| seen.packet)
    }

    pub fn icmp_error(&self) -> Option<IcmpMeaning> {
        if let Packet::IcmpError(error) = self.reply_packet()? { Some(error.meaning()) } else { None }
    }

    pub fn has_answer(&self) -> bool {
        self.reply_packet().is_some_and(Packet::is_answer)
    }

    /// The drop that matters. TCP discards a repeated SYN after answering it, which is none.
    pub fn packet_drop(&self) -> Option<PacketDrop<'a>> {
        self.request.packet_drop().filter(|_| !self.has_answer()).or(self.reply.packet_drop())
    }

    pub fn is_decided(&self) -> bool {
        self.is_replied || self.packet_drop().is_some()
    }

    /// The path on which the handshake has stopped, or would stop.
    pub fn last_path(&self) -> &PacketPath<'a> {
        if self.reply.is_empty() { &self.request } else { &self.reply }
    }
}

impl<'a> PacketPath<'a> {
    fn new(all: Vec<PathEvent<'a>>) -> Self {
        let mut kept: Vec<PathEvent> = Vec::with_capacity(all.len());
        for seen in all {
            let was_dropped = kept.last().is_some_and(|last| last.drop().is_some());
            match seen.drop() {
                Some(_) if was_dropped || is_of_a_copy(seen, &kept) => continue,
                // The packet goes on, so what was dropped was a copy, as from a bridge's flooding.
                None if was_dropped => _ = kept.pop(),
                _ => {}
            }
            kept.push(seen);
        }
        Self(kept)
    }

    /// What the client's own TCP does with a reply, such as discarding a reset, is no drop on the way.
    fn short_of_client_socket(mut self, is_client_local: bool) -> Self {
        let is_at_client = |dropped: PacketDrop| match dropped.seen.scope {
            Scope::ClientPod => true,
            Scope::Pod => dropped.before.is_some_and(|before| before.place == Place::Received),
            Scope::Node => {
                let has_come_in =
                    |before: &PacketEvent| matches!(before.place, Place::Passed(Hook::Input) | Place::Received);
                is_client_local && dropped.seen.tunnel.is_none() && dropped.before.is_some_and(has_come_in)
            }
        };
        if self.packet_drop().is_some_and(|dropped| is_at_client(dropped) && !dropped.is_on_the_way_in()) {
            self.0.pop();
        }
        self
    }

    fn has_got_through(&self, is_client_local: bool) -> bool {
        self.packet_drop().is_none()
            && self.on_node().next_back().is_some_and(|last| match last.place {
                Place::Sent => true,
                Place::Passed(Hook::Input) | Place::Received => is_client_local && last.tunnel.is_none(),
                _ => false,
            })
    }

    pub fn packet_drop(&self) -> Option<PacketDrop<'a>> {
        let (seen, earlier) = self.split_last()?;
        let before = earlier.last().filter(|before| before.scope == seen.scope).map(|before| before.event);
        Some(PacketDrop { seen: *seen, drop: seen.event.drop()?, before, likely_hook: None })
    }

    pub fn on_node(&self) -> impl DoubleEndedIterator<Item = &'a PacketEvent> + Clone {
        self.iter().filter(|seen| seen.scope == Scope::Node).map(|seen| seen.event)
    }

    /// On the node, and not inside a tunnel.
    pub fn bare(&self) -> impl DoubleEndedIterator<Item = &'a PacketEvent> + Clone {
        self.on_node().filter(|event| event.tunnel.is_none())
    }

    pub fn is_seen_only_in_hooks(&self) -> bool {
        self.iter().all(|seen| seen.place.is_in_hook())
    }

    pub fn is_made_on_node(&self) -> bool {
        self.first().is_some_and(|first| {
            let is_on_way_out = matches!(
                first.place,
                Place::Entered(Hook::Output) | Place::Passed(Hook::Output) | Place::Sent | Place::Dropped(_)
            );
            first.scope == Scope::Node && is_on_way_out
        })
    }

    /// The devices by which it came in, the lowest first.
    pub fn inputs(&self) -> impl Iterator<Item = &'a Device> {
        self.bare().filter(|event| event.drop().is_none()).filter_map(|event| event.input.as_ref())
    }

    /// The devices by which it was to leave, the one that routing chose first.
    pub fn outputs(&self) -> impl Iterator<Item = &'a Device> {
        // In OUTPUT the device is still that of the destination before DNAT.
        let routed = self
            .bare()
            .filter(|event| !matches!(event.place, Place::Entered(Hook::Output) | Place::Passed(Hook::Output)));
        routed.filter_map(|event| event.output.as_ref())
    }
}

/// Which reply the packet event is the next step of. Two may be on their way at once, since a server's timer for
/// its SYN-ACK is as long as the client's for its SYN.
fn continued_reply(replies: &[Vec<PathEvent>], next: PathEvent) -> Option<usize> {
    let is_same_kind = |run: &Vec<PathEvent>| run[0].packet.is_same_kind(next.packet);
    let latest = replies.iter().rposition(is_same_kind).filter(|latest| !replies[*latest][0].is_at_same_spot(&next))?;
    if next.scope == Scope::Pod && next.place == Place::Sent && replies[latest][0].scope == Scope::Node {
        return None;
    }
    let has_buffer =
        |run: &Vec<PathEvent>| run.last().is_some_and(|last| last.buffer == next.buffer && last.drop().is_none());
    replies.iter().rposition(|run| is_same_kind(run) && has_buffer(run)).or(Some(latest))
}

/// Packet sockets, as tcpdump's, get copies that no probe sees until they are freed.
fn is_of_a_copy(freed: PathEvent, earlier: &[PathEvent]) -> bool {
    match freed.reason {
        Some("NETFILTER_DROP") => false,
        Some("QUEUE_PURGE" | "PACKET_SOCK_ERROR") => true,
        // Reassembly gives a datagram the buffer of its last fragment.
        Some(_) if freed.reason != Some("NOT_SPECIFIED") && earlier.last().is_some_and(|last| last.is_fragment()) => {
            false
        }
        _ => !earlier.is_empty() && !earlier.iter().any(|seen| seen.buffer == freed.buffer),
    }
}

impl<'a> PacketDrop<'a> {
    pub fn reason(&self) -> &'a str {
        self.seen.reason.unwrap_or("NOT_SPECIFIED")
    }

    /// The hook that the packet entered and never left.
    pub fn hook(&self) -> Option<Hook> {
        match self.before?.place {
            Place::Entered(hook) => Some(hook),
            _ => None,
        }
    }

    /// The hook that dropped it, whether seen or worked out.
    pub fn known_hook(&self) -> Option<Hook> {
        self.hook().or(self.likely_hook)
    }

    pub fn direction(&self) -> Direction {
        if self.seen.packet.is_reply() { Direction::Reply } else { Direction::Request }
    }

    pub fn is_on_node(&self) -> bool {
        self.seen.scope == Scope::Node
    }

    /// Whether it was dropped below the transport layer.
    pub fn is_on_the_way_in(&self) -> bool {
        ["NETFILTER_", "TC_", "IP_", "XDP", "BPF_"].iter().any(|prefix| self.reason().starts_with(prefix))
    }
}

impl<'a> Deref for PacketPath<'a> {
    type Target = [PathEvent<'a>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Deref for PathEvent<'_> {
    type Target = PacketEvent;

    fn deref(&self) -> &PacketEvent {
        self.event
    }
}

impl From<PacketDrop<'_>> for (Direction, Option<Hook>) {
    fn from(dropped: PacketDrop) -> Self {
        (dropped.direction(), dropped.known_hook())
    }
}
