//! One transmission of a SYN as the node and its pods saw it: there, and back.

use std::ops::Deref;

use super::{Attempt, Transmission};
use crate::{
    net::{Address, Hook, Namespace},
    observation::{Device, Drop, IcmpMeaning, Packet, Place, RuleHit, Sighting},
    report::{Direction, Scope},
    time::Moment,
};

pub struct Journey<'a> {
    pub started: Moment,
    pub request: Leg<'a>,
    /// The first reply that got through, or else the first.
    pub reply: Leg<'a>,
    pub hits: &'a [RuleHit],
    pub dnat: Option<Address>,
    pub snat: Option<Address>,
    /// Whether a process of the node itself sent the SYN.
    pub is_client_local: bool,
    /// Whether the reply left for the client, or reached a local one.
    pub is_replied: bool,
}

/// The sightings of one packet, in order. Only the last can be a drop.
#[derive(Default)]
pub struct Leg<'a>(Vec<Seen<'a>>);

#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub scope: Scope,
    pub sighting: &'a Sighting,
    /// For a drop, the kernel's reason or the one that its function implies.
    pub reason: Option<&'a str>,
}

/// Where a packet was dropped.
#[derive(Clone, Copy)]
pub struct Fall<'a> {
    pub seen: Seen<'a>,
    pub drop: &'a Drop,
    /// The packet's last sighting before it, in the same namespace.
    pub before: Option<&'a Sighting>,
    /// Where no hook was seen, the one that the diagnosis has worked out.
    pub likely_hook: Option<Hook>,
}

impl<'a> Journey<'a> {
    /// Sightings in a namespace for which `scope_of` has no scope are left out.
    pub fn new(
        attempt: &Attempt,
        transmission: &'a Transmission,
        scope_of: impl Fn(Namespace) -> Option<Scope>,
        reason_of: impl Fn(&'a Drop) -> Option<&'a str>,
    ) -> Self {
        let (mut request, mut replies) = (Vec::new(), Vec::<Vec<Seen>>::new());
        for sighting in &transmission.sightings {
            let Some(scope) = sighting.namespace.and_then(&scope_of) else { continue };
            let is_reply = sighting.packet.is_reply();
            // A pod that calls itself is both ends. Before the node, a SYN is the next transmission.
            if !is_reply
                && (scope == Scope::ClientPod
                    || scope == Scope::Pod && sighting.tuple == attempt.tuple && sighting.place == Place::Sent)
            {
                continue;
            }
            let seen = Seen { scope, sighting, reason: sighting.drop().and_then(&reason_of) };
            if !is_reply {
                request.push(seen);
                continue;
            }
            match replies.iter_mut().rfind(|run| run[0].packet.is_same_kind(sighting.packet)) {
                Some(run) if !run[0].is_at_same_spot(sighting) => run.push(seen),
                _ => replies.push(vec![seen]),
            }
        }
        let request = Leg::new(request);
        let is_client_local = request.is_made_on_node();
        let mut replies: Vec<Leg> =
            replies.into_iter().map(|run| Leg::new(run).short_of_client_socket(is_client_local)).collect();
        // Where the tracepoints were skipped, the last hook is the last that is seen of a reply.
        let has_left_unseen = |reply: &Leg| {
            let is_resent_unseen = transmission.started > attempt.started() && request.is_seen_only_in_hooks();
            let is_dropped_unseen =
                reply.iter().all(|seen| matches!(seen.packet, Packet::IcmpError(_))) && request.fall().is_none();
            reply.is_seen_only_in_hooks()
                && reply
                    .last()
                    .is_some_and(|last| last.place == Place::Passed(Hook::Postrouting) && last.tunnel.is_none())
                && (is_resent_unseen || is_dropped_unseen && reply.is_made_on_node())
        };
        let through = replies.iter().position(|reply| reply.has_got_through(is_client_local) || has_left_unseen(reply));
        let last = request.on_node().next_back().map_or(attempt.tuple, |seen| seen.tuple);
        let reply = if replies.is_empty() { Leg::default() } else { replies.swap_remove(through.unwrap_or(0)) };
        // Without hooks, a SYN for one of the node's sockets is last seen before it is translated.
        let is_unseen = request.last().is_some_and(|last| last.scope == Scope::Node && last.place == Place::Received);
        let server =
            reply.bare().next().and_then(|first| first.server).filter(|_| is_unseen && reply.is_made_on_node());
        Self {
            started: transmission.started,
            reply,
            request,
            hits: &transmission.hits,
            dnat: Some(server.unwrap_or(last.destination)).filter(|address| *address != attempt.tuple.destination),
            snat: Some(last.source).filter(|address| *address != attempt.tuple.source),
            is_client_local,
            is_replied: through.is_some(),
        }
    }

    pub fn reply_packet(&self) -> Option<Packet> {
        self.reply.first().map(|seen| seen.packet)
    }

    pub fn icmp_error(&self) -> Option<IcmpMeaning> {
        if let Packet::IcmpError(error) = self.reply_packet()? { Some(error.meaning()) } else { None }
    }

    pub fn has_syn_ack(&self) -> bool {
        self.reply_packet() == Some(Packet::SynAck)
    }

    /// The drop that matters. TCP discards a repeated SYN after answering it, which is none.
    pub fn fall(&self) -> Option<Fall<'a>> {
        self.request.fall().filter(|_| !self.has_syn_ack()).or(self.reply.fall())
    }

    pub fn is_decided(&self) -> bool {
        self.is_replied || self.fall().is_some()
    }

    /// The leg on which the handshake has stopped, or would stop.
    pub fn last_leg(&self) -> &Leg<'a> {
        if self.reply.is_empty() { &self.request } else { &self.reply }
    }
}

impl<'a> Leg<'a> {
    fn new(all: Vec<Seen<'a>>) -> Self {
        let mut kept: Vec<Seen> = Vec::with_capacity(all.len());
        for seen in all {
            let has_fallen = kept.last().is_some_and(|last| last.drop().is_some());
            match seen.drop() {
                Some(_) if has_fallen || is_of_a_copy(seen, &kept) => continue,
                // The packet goes on, so what fell was a copy, as from a bridge's flooding.
                None if has_fallen => _ = kept.pop(),
                _ => {}
            }
            kept.push(seen);
        }
        Self(kept)
    }

    /// What the client's own TCP does with a reply, such as discarding a reset, is no drop on the way.
    fn short_of_client_socket(mut self, is_client_local: bool) -> Self {
        let is_at_client = |fall: Fall| match fall.seen.scope {
            Scope::ClientPod => true,
            Scope::Pod => fall.before.is_some_and(|before| before.place == Place::Received),
            Scope::Node => {
                let has_come_in =
                    |before: &Sighting| matches!(before.place, Place::Passed(Hook::Input) | Place::Received);
                is_client_local && fall.seen.tunnel.is_none() && fall.before.is_some_and(has_come_in)
            }
        };
        if self.fall().is_some_and(|fall| is_at_client(fall) && !fall.is_on_the_way_in()) {
            self.0.pop();
        }
        self
    }

    fn has_got_through(&self, is_client_local: bool) -> bool {
        self.fall().is_none()
            && self.on_node().next_back().is_some_and(|last| match last.place {
                Place::Sent => true,
                Place::Passed(Hook::Input) | Place::Received => is_client_local && last.tunnel.is_none(),
                _ => false,
            })
    }

    pub fn fall(&self) -> Option<Fall<'a>> {
        let (seen, earlier) = self.split_last()?;
        let before = earlier.last().filter(|before| before.scope == seen.scope).map(|before| before.sighting);
        Some(Fall { seen: *seen, drop: seen.sighting.drop()?, before, likely_hook: None })
    }

    pub fn on_node(&self) -> impl DoubleEndedIterator<Item = &'a Sighting> + Clone {
        self.iter().filter(|seen| seen.scope == Scope::Node).map(|seen| seen.sighting)
    }

    /// On the node, and not inside a tunnel.
    pub fn bare(&self) -> impl DoubleEndedIterator<Item = &'a Sighting> + Clone {
        self.on_node().filter(|sighting| sighting.tunnel.is_none())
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
        self.bare().filter(|sighting| sighting.drop().is_none()).filter_map(|sighting| sighting.input.as_ref())
    }

    /// The devices by which it was to leave, the one that routing chose first.
    pub fn outputs(&self) -> impl Iterator<Item = &'a Device> {
        // In OUTPUT the device is still that of the destination before DNAT.
        let routed = self
            .bare()
            .filter(|sighting| !matches!(sighting.place, Place::Entered(Hook::Output) | Place::Passed(Hook::Output)));
        routed.filter_map(|sighting| sighting.output.as_ref())
    }
}

/// Packet sockets, as tcpdump's, get copies that no probe sees until they are freed.
fn is_of_a_copy(dropped: Seen, earlier: &[Seen]) -> bool {
    match dropped.reason {
        Some("NETFILTER_DROP") => false,
        Some("QUEUE_PURGE" | "PACKET_SOCK_ERROR") => true,
        _ => !earlier.is_empty() && !earlier.iter().any(|seen| seen.buffer == dropped.buffer),
    }
}

impl<'a> Fall<'a> {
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

impl<'a> Deref for Leg<'a> {
    type Target = [Seen<'a>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Deref for Seen<'_> {
    type Target = Sighting;

    fn deref(&self) -> &Sighting {
        self.sighting
    }
}
