//! Chooses which transmission of an attempt tells its story, and what the outcome is.

use std::time::Duration;

use model::{
    event::{CodeLocation, Drop, FailedConnect, Packet, PacketEvent, Place, Verdict},
    facts::{Facts, Reading},
    net::{Address, Hook, Namespace, Tuple},
    report::{Direction, Outcome, Scope},
    time::Moment,
};
use smol_str::SmolStr;

use super::Circumstances;
use crate::{
    attempt::{Attempt, Departure, InPod, Transmission},
    scheduler::SETTLE,
};

/// A SYN that comes sooner than this after its SYN-ACK left may have crossed it on the wire.
const CROSSING: Duration = Duration::from_millis(300);

pub struct Assessment<'a> {
    pub transmissions: Vec<Transmission<'a>>,
    chosen: usize,
    pub extent: Extent,
    /// For a failure, the chosen transmission's [part inside a pod](Transmission::inside_pod).
    pub in_pod: Option<InPod<'a>>,
    pub outcome: Outcome,
    pub decided_at: Moment,
    /// Whether the SYN came again well after a SYN-ACK had left.
    pub came_again: bool,
    /// Whether part of the story may be missing, so that no cause can be named.
    pub is_lossy: bool,
    /// Whether the kernel skipped a tracepoint's program at the time. What was seen is still true.
    pub may_lack_step: bool,
    /// How many of its packets the hooks saw and a tracepoint missed.
    pub skips: u32,
    /// Whether replies have been the rule in its UDP flow.
    pub has_had_replies: bool,
    /// Another client's datagram that left with the tuple to which this one was translated.
    pub rival: Option<Departure>,
}

/// How much of an attempt there was to see.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// Its SYN reached the node.
    Node,
    /// `connect()` made no SYN.
    Connect,
    /// The SYN never left the client's pod.
    ClientPod,
    /// Only its SYN-ACK came to the node.
    Reply,
    /// Its handshake is over, and it has had incidents.
    Established,
    /// It is in a namespace that is no pod of the node's.
    Nothing,
}

/// What an attempt has come to. While it stays the same, more SYNs change nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint {
    outcome: Outcome,
    came_again: bool,
    end: End,
    rule: Option<(SmolStr, Option<u64>)>,
    has_skips: bool,
    /// The rule's counter had not been read before the drop, so the next SYN may say more.
    pub is_unconfirmed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct End {
    dnat: Option<Address>,
    reply: Option<Packet>,
    is_replied: bool,
    dropped: Option<(Direction, Option<Hook>, CodeLocation)>,
}

impl<'a> Assessment<'a> {
    /// Fails with the moment until which the attempt's fate is open.
    pub fn choose(attempt: &'a Attempt, circumstances: &Circumstances, facts: Facts<'a>) -> Result<Self, Moment> {
        let (now, deadline) = (circumstances.now, attempt.started() + attempt.patience());
        if !attempt.has_reply_or_drop() && now < deadline && !circumstances.is_last_chance {
            return Err(deadline);
        }
        if let Some(failed) = attempt.failed_connect() {
            return Ok(Self::of_failed_connect(attempt, failed, circumstances.start.namespace, facts));
        }
        let scopes = scopes(attempt, circumstances.start.namespace, facts);
        let scope_of = |namespace| scopes.iter().find(|(known, _)| *known == namespace).and_then(|(_, scope)| *scope);
        let transmissions: Vec<_> = attempt
            .transmissions
            .iter()
            .map(|sent| Transmission::new(attempt, sent, scope_of, |drop| reason(drop, facts)))
            .collect();

        let first_answered = transmissions.iter().position(Transmission::has_answer);
        let is_informative = |index: &usize| {
            let transmission = &transmissions[*index];
            // A kernel may skip the tracepoints' programs in the timer that sends a SYN again.
            let is_half_seen =
                *index > 0 && transmission.reply.is_empty() && transmission.request.is_seen_only_in_hooks();
            !is_half_seen && first_answered.is_none_or(|first| *index <= first || is_news_after_answer(transmission))
        };
        let candidates: Vec<usize> = (0..transmissions.len()).filter(is_informative).collect();
        let last = candidates[candidates.len() - 1];
        // Of the latest transmissions that ended alike, the earliest has the most rules traced.
        let alike =
            candidates.iter().rev().take_while(|index| end(&transmissions[**index]) == end(&transmissions[last]));
        let same_rule =
            |index: &&usize| rule(&transmissions[last]).is_none_or(|last| rule(&transmissions[**index]) == Some(last));
        let wants_latest = circumstances.reported.is_some_and(|fingerprint| fingerprint.is_unconfirmed);
        let chosen = alike.take_while(same_rule).last().copied().filter(|_| !wants_latest).unwrap_or(last);
        let transmission = &transmissions[chosen];

        let deadline = transmission.started + attempt.patience();
        let (outcome, decided_at) = match transmission.last_path().last().filter(|_| transmission.is_decided()) {
            Some(last) if !transmission.is_replied => (Outcome::Dropped, last.time),
            Some(last) if transmission.has_answer() => (Outcome::Answered, last.time),
            Some(last) => (Outcome::Refused, last.time),
            None if now >= deadline => (Outcome::Unanswered, deadline),
            None if !circumstances.is_last_chance => return Err(deadline),
            None if circumstances.reported.is_some() => return Err(deadline),
            None => (Outcome::Unknown, now),
        };
        let (losses, from, to) = (circumstances.losses, transmission.started, decided_at + SETTLE);
        let may_lack_step = losses.skipped_runs.any_between(from, to);
        let is_lossy = outcome == Outcome::Unknown
            || losses.lost_events.any_between(from, to)
            || may_lack_step && !is_end_seen(transmission);
        let first_answer =
            transmissions.iter().find(|transmission| transmission.is_replied && transmission.has_answer());
        let answered_at = attempt.answered_before_eviction().or_else(|| Some(first_answer?.reply.last()?.time));
        Ok(Self {
            outcome: if is_lossy && !transmission.is_replied { Outcome::Unknown } else { outcome },
            extent: match (transmission.request.first().map(|first| first.scope), transmission.has_answer()) {
                (Some(Scope::ClientPod), _) => Extent::ClientPod,
                (None, true) if !attempt.is_selected => Extent::Reply,
                (None, false) if !attempt.is_selected => Extent::Nothing,
                _ => Extent::Node,
            },
            in_pod: (outcome != Outcome::Answered).then(|| transmission.inside_pod(attempt)).flatten(),
            came_again: answered_at.is_some_and(|time| attempt.latest().started.since(time) >= CROSSING),
            has_had_replies: circumstances.has_had_replies,
            rival: circumstances.rival,
            transmissions,
            chosen,
            decided_at,
            is_lossy,
            may_lack_step,
            skips: attempt.skipped_tracepoints(circumstances.start.namespace),
        })
    }

    fn of_failed_connect(attempt: &'a Attempt, failed: &FailedConnect, node: Namespace, facts: Facts) -> Self {
        let unsent = |is_client_local| Transmission {
            is_client_local,
            ..Transmission::new(attempt, attempt.latest(), |_| None, |_| None)
        };
        let FailedConnect { namespace, tuple, .. } = *failed;
        let is_on_node = namespace == node;
        let is_in_pod =
            !is_on_node && facts.wiring(namespace).known().and_then(Option::as_ref).is_some_and(|it| !it.is_uplink);
        Self {
            extent: if is_on_node || is_in_pod { Extent::Connect } else { Extent::Nothing },
            in_pod: is_in_pod.then(|| InPod { scope: Scope::ClientPod, namespace, tuple, transmission: unsent(true) }),
            outcome: Outcome::Dropped,
            ..Self::predicted(unsent(is_on_node))
        }
    }

    /// Rules do not say whether anything answers, so the outcome of a SYN that is not dropped is unknown.
    pub fn predicted(transmission: Transmission<'a>) -> Self {
        Self {
            outcome: if transmission.packet_drop().is_some() { Outcome::Dropped } else { Outcome::Unknown },
            decided_at: transmission.started,
            transmissions: vec![transmission],
            chosen: 0,
            extent: Extent::Node,
            in_pod: None,
            came_again: false,
            is_lossy: false,
            may_lack_step: false,
            skips: 0,
            has_had_replies: false,
            rival: None,
        }
    }

    /// For a segment of an established connection.
    pub fn of_segment(transmission: Transmission<'a>, in_pod: Option<InPod<'a>>) -> Self {
        Self { extent: Extent::Established, in_pod, ..Self::predicted(transmission) }
    }

    /// Whether a server has only ignored a SYN that it had answered before the attempt was evicted.
    pub fn is_ignored_repeat(&self, attempt: &Attempt) -> bool {
        attempt.answered_before_eviction().is_some() && !is_news_after_answer(self.transmission())
    }

    pub fn transmission(&self) -> &Transmission<'a> {
        &self.transmissions[self.chosen]
    }

    /// The transmissions before the one that tells the story.
    pub fn earlier(&self) -> &[Transmission<'a>] {
        &self.transmissions[..self.chosen]
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let transmission = self.transmission();
        let rule = rule(transmission).map(|(chain, handle)| (chain.clone(), handle));
        Fingerprint {
            outcome: self.outcome,
            came_again: self.came_again,
            end: end(transmission),
            rule,
            has_skips: self.skips > 0,
            is_unconfirmed: false,
        }
    }
}

/// A server that has answered may ignore the same SYN again, which says nothing new.
fn is_news_after_answer(transmission: &Transmission) -> bool {
    transmission.has_answer() || transmission.packet_drop().is_some_and(|dropped| dropped.is_on_the_way_in())
}

/// Whether what ended it was seen, so that its cause does not rest on having seen nothing.
fn is_end_seen(transmission: &Transmission) -> bool {
    let has_left_in_tunnel =
        transmission.request.last().is_some_and(|it| it.place == Place::Sent && it.tunnel.is_some());
    transmission.packet_drop().is_some() || transmission.is_replied && (transmission.has_answer() || has_left_in_tunnel)
}

/// Kernels before 5.17 give no reason, but a few functions drop for one reason only.
pub fn reason<'a>(drop: &'a Drop, facts: Facts) -> Option<&'a str> {
    drop.reason.as_deref().or_else(|| match facts.function(drop.location).known()?.as_str() {
        "nf_hook_slow" | "nf_hook_slow_list" => Some("NETFILTER_DROP"),
        // The last is their caller, which shows where the compiler ends them with a jump.
        "arp_error_report" | "ndisc_error_report" | "neigh_invalidate" => Some("NEIGH_FAILED"),
        _ => None,
    })
}

fn end(transmission: &Transmission) -> End {
    End {
        dnat: transmission.dnat,
        reply: transmission.reply_packet(),
        is_replied: transmission.is_replied,
        dropped: transmission.packet_drop().map(|dropped| (dropped.direction(), dropped.hook(), dropped.drop.location)),
    }
}

fn rule<'a>(transmission: &Transmission<'a>) -> Option<(&'a SmolStr, Option<u64>)> {
    transmission.hits.iter().find(|hit| hit.verdict == Verdict::Drop).map(|hit| (&hit.chain, hit.handle))
}

/// Other nodes may share this kernel. A namespace counts only as a pod: wired straight to the
/// node, and owning the address that the SYN went to or came from.
fn scopes(attempt: &Attempt, node: Namespace, facts: Facts) -> Vec<(Namespace, Option<Scope>)> {
    let events = || attempt.transmissions.iter().flat_map(|sent| &sent.events);
    let is_target = |ip| {
        let mut sent = events().filter(|seen| seen.namespace == Some(node) && seen.place == Place::Sent);
        sent.any(|seen| seen.packet.is_request() && seen.tunnel.is_none() && seen.tuple.destination.ip == ip)
    };
    let mut scopes = vec![(node, Some(Scope::Node))];
    for namespace in events().filter_map(|event| event.namespace) {
        if scopes.iter().any(|(known, _)| *known == namespace) {
            continue;
        }
        let scope = match facts.wiring(namespace) {
            Reading::Known(Some(wiring)) if wiring.addresses.iter().copied().any(is_target) => Some(Scope::Pod),
            Reading::Known(Some(wiring)) => {
                let Tuple { source, destination } = attempt.tuple;
                let is_within_pod = destination.ip.is_loopback() || wiring.addresses.contains(&destination.ip);
                (!wiring.is_uplink && wiring.addresses.contains(&source.ip) && !is_within_pod)
                    .then_some(Scope::ClientPod)
            }
            // A pod may be deleted before its wiring is read.
            Reading::Known(None) => has_answered_next_door(attempt, node, namespace).then_some(Scope::Pod),
            Reading::Unreadable | Reading::Pending => None,
        };
        scopes.push((namespace, scope));
    }
    scopes
}

/// Whether the namespace got the SYN straight from the node, passed it to nobody, and answered it.
fn has_answered_next_door(attempt: &Attempt, node: Namespace, namespace: Namespace) -> bool {
    attempt.transmissions.iter().any(|sent| {
        let is_sent = |it: &&PacketEvent| it.place == Place::Sent;
        let last_sent = sent.events.iter().filter(|it| it.packet.is_request()).rfind(is_sent);
        let first_reply = sent.events.iter().filter(|it| it.packet.is_reply()).find(is_sent);
        last_sent.is_some_and(|it| it.namespace == Some(node) && it.tunnel.is_none())
            && first_reply
                .is_some_and(|it| it.namespace == Some(namespace) && !matches!(it.packet, Packet::IcmpError(_)))
    })
}
