//! Says why a connection failed after its handshake.
//!
//! The drop of a segment is made into a [`Case`], as that of a SYN is without hooks. So the rule, its owner and the fix are
//! found in the same way.

mod conntrack;
mod mtu;
mod reset;
mod segment;
mod stall;

use model::{
    event::Place,
    facts::Facts,
    incident::{Incident, Kind},
    input::Start,
    report::{Cause, CauseCode, Direction, HandledBy, Note, NoteCode, Outcome, Phase, Report, Scope},
};
use smol_str::SmolStr;

use super::{
    assessment::{Assessment, Extent},
    case::{Case, Evidence},
    causes, pods, ranking,
};
use crate::history::{History, Trouble};

pub use reset::note as reset_note;

/// A connection's trouble, with all that is known of it.
struct Late<'a> {
    case: Case<'a>,
    trouble: Trouble<'a>,
    /// Those around the trouble, on this node or in its pods.
    incidents: Vec<(Scope, &'a Incident)>,
    /// The one that `case` is about.
    dropped: Option<&'a Incident>,
}

/// `None` if there is nothing to say. The report is provisional while `facts` is waiting.
pub fn judge(history: &History, trouble: Trouble, id: SmolStr, start: &Start, facts: Facts) -> Option<Report> {
    let (connection, facts) = (history.connection(), facts.at(trouble.due()));
    let scope_of = |namespace| segment::scope(connection, namespace, start, facts);
    let incidents: Vec<_> = history.around(trouble).filter_map(|it| Some((scope_of(it.namespace?)?, it))).collect();
    incidents.iter().find(|(_, it)| std::ptr::eq(*it, trouble.incident()))?;
    let dropped = deciding_drop(trouble, &incidents, facts);
    let shown = shown(trouble, &incidents, dropped);
    let attempt = segment::attempt(connection, &shown, dropped, facts);
    let transmission = segment::transmission(&attempt, connection, scope_of, facts);
    let in_pod = transmission.inside_pod(&attempt);
    let assessment = Assessment::of_segment(transmission, in_pod);
    // A reset with nothing else to it needs only names.
    let facts = if incidents.len() == 1 && matches!(trouble, Trouble::Reset(_)) { facts } else { facts.confirmed() };
    let facts = dropped.map_or(facts, |dropped| facts.at(dropped.time));
    let late = Late {
        case: Case::new(&attempt, &assessment, start, facts, Evidence::Tracepoints),
        trouble,
        incidents,
        dropped,
    };
    let cause = late.cause().map(|cause| Cause { phase: Phase::Established, ..cause });
    let notes = Vec::from_iter(late.note(cause.as_ref()));
    // What this node or its pods send straight to a pod has come through no NodePort.
    let is_from_this_node = || late.case.transmission.is_client_local || pods::client_device(&late.case).is_some();
    let is_wanted = match connection.selected {
        model::event::Selected::Yes => cause.is_some() || !notes.is_empty(),
        _ => cause.is_some() && !is_from_this_node(),
    };
    let report = is_wanted.then(|| super::describe(&late.case, id, cause, notes))?;
    Some(Report {
        time: start.clock.timestamp(trouble.began()),
        syns: 0,
        sequence: connection.sequence,
        outcome: Outcome::Answered,
        reply_microseconds: None,
        handled_by: if report.dnat.is_none() && late.case.is_for_node() {
            HandledBy::Listener
        } else {
            report.handled_by
        },
        rule: report
            .rule
            .filter(|_| report.cause.as_ref().is_some_and(|cause| cause.hook.is_some() || late.is_by_rule(cause))),
        path: shown.iter().map(|(scope, it)| segment::step(*scope, it, start, facts)).collect(),
        ..report
    })
}

/// The drop that the trouble follows from. One that happened only once may be chance, unless it came with a reset.
fn deciding_drop<'a>(trouble: Trouble<'a>, incidents: &[(Scope, &'a Incident)], facts: Facts) -> Option<&'a Incident> {
    let drops = || incidents.iter().rev().map(|(_, it)| *it).filter(|it| it.drop().is_some());
    let is_telling = |it: &&Incident| match segment::reason(it, facts) {
        Some("NETFILTER_DROP") => it.kind == Kind::Drop || mtu::too_big(it).is_some(),
        None | Some("NOT_SPECIFIED" | "NO_SOCKET" | "PKT_TOO_BIG" | "OTHERHOST") => false,
        Some(_) => it.kind == Kind::Drop,
    };
    match trouble {
        Trouble::Reset(reset) => drops()
            .find(|it| it.time >= reset.time)
            .filter(|_| reset.is_locally_made() && reset.segment.acknowledged.is_none()),
        Trouble::Stray(dropped) => {
            Some(dropped).filter(|it| matches!(segment::reason(it, facts), Some("NO_SOCKET" | "NETFILTER_DROP")))
        }
        Trouble::Stall(latest) if latest.kind != Kind::Retransmission => None,
        _ => drops()
            .filter(is_telling)
            .find(|latest| drops().any(|it| it.place == latest.place && it.time < latest.time)),
    }
}

/// The incidents that make up the report's path.
fn shown<'a>(
    trouble: Trouble<'a>,
    incidents: &[(Scope, &'a Incident)],
    dropped: Option<&'a Incident>,
) -> Vec<(Scope, &'a Incident)> {
    let last = dropped.map_or(trouble.incident().time, |dropped| dropped.time);
    let is_at_that_time = |it: &Incident| it.time.since(last).max(last.since(it.time)) < crate::scheduler::SETTLE * 4;
    let mut shown: Vec<(Scope, &Incident)> = incidents.iter().copied().filter(|(_, it)| is_at_that_time(it)).collect();
    shown.dedup_by(|(_, one), (_, other)| {
        (one.kind, &one.place, &one.device) == (other.kind, &other.place, &other.device)
    });
    shown
}

impl<'a> Late<'a> {
    fn cause(&self) -> Option<Cause> {
        let by_rule = || self.case.netfilter_drop().and_then(|_| self.by_drop());
        (conntrack::find(self).or_else(|| mtu::too_big_blocked(self)).or_else(by_rule))
            .or_else(|| stall::receive_buffer_full(self).or_else(|| stall::endpoint_gone(self)))
            .or_else(|| self.stall().and_then(|_| self.by_drop()))
            .or_else(|| mtu::black_hole(self).or_else(|| stall::no_reply(self)))
    }

    fn by_drop(&self) -> Option<Cause> {
        self.dropped.filter(|dropped| dropped.kind == Kind::Drop)?;
        let cause = ranking::choose(&self.case, causes::finders(Extent::Established)).cause?;
        let effect = match self.trouble {
            Trouble::Stray(_) if cause.code != CauseCode::FirewallReject => return None,
            Trouble::Stray(_) => "The connection is older than the watch.",
            Trouble::Reset(_) => "The handshake had passed, and this reset the connection.",
            _ => "The handshake had passed. Each time that the segment is sent again, it is dropped again.",
        };
        Some(cause.because(effect))
    }

    fn is_by_rule(&self, cause: &Cause) -> bool {
        use CauseCode::*;
        matches!(cause.code, FirewallDrop | FirewallReject | NetworkPolicy | TooBigBlocked | ConntrackLost)
    }

    fn note(&self, cause: Option<&Cause>) -> Option<Note> {
        match self.trouble {
            _ if cause.is_some() => None,
            Trouble::Reset(reset) => Some(reset_note(reset)),
            Trouble::Stall(latest) if latest.kind == Kind::Retransmission => Some(Note {
                code: NoteCode::Stalled,
                summary: "The client has stopped acknowledging the server's data. It may have gone, and no fault of this node was seen.".into(),
            }),
            _ => None,
        }
    }

    /// Its latest retransmission, gap or zero window.
    fn stall(&self) -> Option<&'a Incident> {
        if let Trouble::Stall(latest) = self.trouble { Some(latest) } else { None }
    }

    fn on_node(&self) -> impl DoubleEndedIterator<Item = &'a Incident> {
        self.incidents.iter().filter(|(scope, _)| *scope == Scope::Node).map(|(_, incident)| *incident)
    }

    /// Where the stalled segment last left the node.
    fn departure(&self) -> Option<&'a Incident> {
        let stalled = self.stall()?;
        let is_it =
            |it: &&Incident| (it.kind, it.direction, &it.place) == (stalled.kind, stalled.direction, &Place::Sent);
        // The first is the device that routing chose, and any later one a bridge's port.
        let latest = self.on_node().rfind(is_it)?;
        self.on_node().filter(is_it).find(|it| latest.time.since(it.time) < crate::scheduler::SETTLE)
    }

    /// The sender and the receiver of what travels in that direction, in words.
    fn ends(&self, direction: Direction) -> (String, String) {
        let (client, server) = (format!("the client {}", self.case.client().ip), self.case.target_name());
        if direction == Direction::Request { (client, server) } else { (server, client) }
    }
}
