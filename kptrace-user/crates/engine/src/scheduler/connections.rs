//! Keeps the established connections that have had incidents, and decides when each is judged and closed.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use model::{
    facts::{Facts, Gaps, Need},
    incident::{Incident, Kind},
    net::Tuple,
    report::{CauseCode, Certainty, Loss, Note, NoteCode, Record, Report},
    time::Moment,
};
use smol_str::format_smolstr;

use super::{Engine, FACT_WAIT, QUIET, SETTLE};
use crate::{
    diagnose::established,
    history::{History, Trouble},
};

/// Each holds up to a few kilobytes.
const MAX_CONNECTIONS: usize = 4096;
/// TCP waits up to two minutes between retransmissions.
const STALLED_QUIET: Duration = Duration::from_secs(130);
/// What is still on its way after a reset looks like a connection that has lost its entry, which conntrack keeps for 10 s.
const AFTER_RESET: Duration = Duration::from_secs(15);
const MAX_RESETS: usize = 16_384;
/// How often a connection looks whether its handshake has been reported.
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Connections {
    open: HashMap<Tuple, Open>,
    /// When each is next judged or closed, by its number.
    timers: BTreeSet<(Moment, u64)>,
    tuples: HashMap<u64, Tuple>,
    opened: u64,
    resets: HashMap<Tuple, Moment>,
    /// Oldest first.
    reset_order: VecDeque<Tuple>,
}

struct Open {
    number: u64,
    history: History,
    timer: Moment,
    /// Whether it has had an incident since it was last judged.
    has_news: bool,
    missing: Vec<Need>,
    waiting_since: Option<Moment>,
    /// The record of its handshake, if that was still open and has become this connection's.
    handshake: Option<Arc<Report>>,
    report: Option<Arc<Report>>,
}

impl Connections {
    pub fn next_due(&self) -> Option<Moment> {
        Some(self.timers.first()?.0)
    }

    pub fn is_waiting_for_facts(&self) -> bool {
        self.open.values().any(|open| open.waiting_since.is_some())
    }

    fn schedule(&mut self, tuple: Tuple, moment: Moment) {
        let Some(open) = self.open.get_mut(&tuple) else { return };
        self.timers.remove(&(open.timer, open.number));
        open.timer = moment;
        self.timers.insert((moment, open.number));
    }

    fn note_reset(&mut self, tuple: Tuple, time: Moment) {
        if self.resets.insert(tuple, time).is_none() {
            self.reset_order.push_back(tuple);
        }
        if self.reset_order.len() > MAX_RESETS {
            self.reset_order.pop_front().and_then(|oldest| self.resets.remove(&oldest));
        }
    }

    fn is_after_reset(&self, Incident { connection, .. }: &Incident) -> bool {
        let reset = self.resets.get(&connection.tuple).filter(|_| connection.sequence.is_none());
        reset.is_some_and(|at| connection.first_seen + SETTLE >= *at && connection.first_seen.since(*at) < AFTER_RESET)
    }
}

impl Engine {
    pub(super) fn add_incident(&mut self, incident: Incident) {
        let (tuple, time, connections) = (incident.connection.tuple, incident.time, &mut self.connections);
        let is_same = |open: &Open| {
            open.history
                .connection()
                .first_seen
                .max(incident.connection.first_seen)
                .since(open.history.connection().first_seen.min(incident.connection.first_seen))
                < SETTLE
        };
        let is_known = connections.open.get(&tuple).is_some_and(is_same);
        if !is_known && (self.is_stopping || incident.kind == Kind::Progress || connections.is_after_reset(&incident)) {
            return;
        }
        if incident.kind == Kind::Reset {
            connections.note_reset(tuple, time);
            // The node's answer to a segment is followed by that segment's drop, which says why.
            let is_alone = !(is_known || incident.is_locally_made() && incident.segment.acknowledged.is_none());
            if is_alone && self.add_reset_to_attempt(&incident) {
                return;
            }
        }
        incident.connection.sequence.into_iter().for_each(|sequence| self.expand_handshake(sequence));
        match self.connections.open.get_mut(&tuple).filter(|_| is_known) {
            Some(open) => {
                open.history.add(incident);
                open.has_news = true;
            }
            None => self.open_connection(incident),
        }
        self.connections.schedule(tuple, time + SETTLE);
    }

    /// Returns false if the handshake is too long ago for that.
    fn add_reset_to_attempt(&mut self, reset: &Incident) -> bool {
        if self.add_reset_to_handshake(&reset.connection, || established::reset_note(reset)) {
            return true;
        }
        let Some(progress) = self.assembler.of(&reset.connection).and_then(|id| self.open.get_mut(&id)) else {
            // Its attempt was evicted or not wanted, and a record for each such reset would double the output.
            return reset.connection.sequence.is_some() && reset.time.since(reset.connection.first_seen) < QUIET;
        };
        let note = progress.reset.insert(established::reset_note(reset));
        if let Some(report) = progress.report.as_mut().filter(|_| progress.has_news) {
            Arc::make_mut(report).notes.push(note.clone());
            self.records.push(Record::Attempt(report.clone()));
        }
        true
    }

    fn open_connection(&mut self, first: Incident) {
        let tuple = first.connection.tuple;
        self.close_connection(tuple);
        if self.connections.open.len() == MAX_CONNECTIONS
            && let Some((_, number)) = self.connections.timers.last()
        {
            let least_urgent = self.connections.tuples[number];
            self.losses.count(Loss { closed_early: 1, ..Loss::default() });
            self.close_connection(least_urgent);
        }
        let Connections { open, tuples, opened, .. } = &mut self.connections;
        *opened += 1;
        tuples.insert(*opened, tuple);
        let (timer, missing, waiting_since, handshake, report) = Default::default();
        let history = History::new(first);
        open.insert(
            tuple,
            Open { number: *opened, history, timer, has_news: true, missing, waiting_since, handshake, report },
        );
    }

    pub(super) fn resume_connections(&mut self) {
        let is_ready = |open: &Open| !open.missing.is_empty() && open.missing.iter().all(|need| self.store.meets(need));
        let ready: Vec<_> =
            self.connections.open.iter().filter(|(_, open)| is_ready(open)).map(|(tuple, _)| *tuple).collect();
        ready.into_iter().for_each(|tuple| self.connections.schedule(tuple, self.now));
    }

    pub(super) fn review_connections(&mut self) {
        while let Some(&(_, number)) = self.connections.timers.first().filter(|(timer, _)| *timer <= self.now) {
            let tuple = self.connections.tuples[&number];
            match self.review_connection(tuple) {
                Some(next) => self.connections.schedule(tuple, next),
                None => self.close_connection(tuple),
            }
        }
    }

    /// Returns when it is next due, or `None` if it is over.
    fn review_connection(&mut self, tuple: Tuple) -> Option<Moment> {
        let (now, open) = (self.now, self.connections.open.get_mut(&tuple)?);
        let (latest, trouble) = (open.history.latest().time, open.history.trouble());
        let attempt = self.assembler.of(open.history.connection());
        match trouble.map(Trouble::due) {
            Some(due) if open.has_news && now < due + SETTLE => return Some(due + SETTLE),
            Some(_)
                if open.has_news && attempt.is_some_and(|id| self.open.get(&id).is_some_and(|it| !it.is_judged())) =>
            {
                return Some(now + POLL);
            }
            Some(_) if open.has_news || !open.missing.is_empty() => {
                if let Some(limit) = self.judge_connection(tuple) {
                    return Some(limit);
                }
            }
            Some(_) => {}
            None => {
                (open.missing, open.waiting_since) = Default::default();
                self.note_recovery(tuple);
            }
        }
        let open = self.connections.open.get(&tuple)?;
        let quiet = match open.history.trouble() {
            Some(Trouble::Stall(_) | Trouble::DroppedAcknowledgement(_)) => STALLED_QUIET,
            Some(Trouble::Reset(_)) if open.missing.is_empty() => Duration::ZERO,
            _ => QUIET,
        };
        Some(latest + quiet).filter(|end| now < *end)
    }

    /// Returns until when it waits for facts, if it does.
    fn judge_connection(&mut self, tuple: Tuple) -> Option<Moment> {
        let (open, gaps) = (self.connections.open.get_mut(&tuple)?, Gaps::default());
        let trouble = open.history.trouble()?;
        // The incident that was lost may have been the progress.
        let is_lossy = self.losses.lost_events.any_between(trouble.began(), trouble.due() + SETTLE);
        let (id, facts) =
            (format_smolstr!("{}-c{}", self.start.run, open.number), Facts::new(&self.store, &gaps, trouble.due()));
        let report = (!is_lossy).then(|| established::judge(&open.history, trouble, id, &self.start, facts)).flatten();
        let reset = if let Trouble::Reset(reset) = trouble { Some(reset.clone()) } else { None };
        (open.missing, open.has_news) = (gaps.into_needs(), false);
        if !open.missing.is_empty() {
            self.needs.extend(open.missing.iter().cloned());
            let limit = *open.waiting_since.get_or_insert(self.now) + FACT_WAIT;
            if self.now < limit {
                return Some(limit);
            }
        }
        open.waiting_since = None;
        let mut report = report.filter(|report| self.pods.iter().all(|pods| pods.has(report)))?;
        match (open.report.clone(), &reset) {
            // A client that gives up adds nothing to why it had to.
            (Some(earlier), _)
                if earlier.cause.is_some() && (report.cause.is_none() || is_settled(&earlier, &report)) =>
            {
                report.notes.retain(|note| !earlier.notes.contains(note));
                report = Report { notes: [&earlier.notes[..], &report.notes].concat(), ..Report::clone(&earlier) };
            }
            (None, Some(reset)) if report.cause.is_none() && self.add_reset_to_attempt(reset) => return None,
            _ => {}
        }
        self.tell(tuple, report);
        None
    }

    fn tell(&mut self, tuple: Tuple, mut report: Report) {
        let Some(open) = self.connections.open.get_mut(&tuple) else { return };
        let attempt = self.assembler.of(open.history.connection()).filter(|_| open.report.is_none());
        let is_free = |id: &_| {
            self.open
                .get(id)
                .is_some_and(|it| it.has_news && it.report.as_ref().is_some_and(|report| report.has_worked()))
        };
        if let Some(id) = attempt.filter(is_free) {
            self.attempts += u64::from(self.assembler.get(id).evicted.is_none());
            open.handshake = self.open.remove(&id).and_then(|progress| progress.report);
            self.assembler.remove(id);
        }
        match (&open.handshake, &open.report) {
            (Some(handshake), _) if report.is_without_handshake() => report = after(handshake, report),
            (None, Some(earlier)) => report.time = earlier.time,
            _ => {}
        }
        (self.has_heard, self.silence_due) = (true, None);
        if open.report.as_ref().is_none_or(|earlier| !earlier.tells_same_story(&report)) {
            self.records.push(Record::Attempt(open.report.insert(report.into()).clone()));
        }
    }

    fn note_recovery(&mut self, tuple: Tuple) {
        let Some(Open { report: Some(report), history, .. }) = self.connections.open.get_mut(&tuple) else { return };
        if history.latest().kind == Kind::Progress && report.notes.iter().all(|note| note.code != NoteCode::Recovered) {
            let seconds = history.latest().time.since(history.latest().sender.stuck_since).as_secs();
            let summary = format!("The connection went on after {seconds} s.");
            Arc::make_mut(report).notes.push(Note { code: NoteCode::Recovered, summary });
            self.records.push(Record::Attempt(report.clone()));
        }
    }

    fn close_connection(&mut self, tuple: Tuple) {
        let Some(Open { number, timer, report, .. }) = self.connections.open.remove(&tuple) else { return };
        self.connections.timers.remove(&(timer, number));
        self.connections.tuples.remove(&number);
        self.failures += u64::from(report.as_ref().is_some_and(|report| report.cause.is_some()));
        self.records.extend(report.map(Record::Closed));
    }

    pub(super) fn close_connections(&mut self) {
        while let Some((_, number)) = self.connections.timers.first() {
            self.close_connection(self.connections.tuples[number]);
        }
    }
}

/// Whether a stall has a sure cause already, and `later` has another only because it is being mended.
fn is_settled(earlier: &Report, later: &Report) -> bool {
    let code = |report: &Report| report.cause.as_ref().map(|cause| cause.code);
    let is_sure =
        earlier.cause.as_ref().is_some_and(|it| it.certainty == Certainty::Observed && it.code != CauseCode::NoReply);
    is_sure && code(earlier) != code(later) && earlier.notes.iter().all(|note| note.code != NoteCode::Recovered)
}

/// A handshake's record, revised with what came later.
fn after(handshake: &Report, late: Report) -> Report {
    Report {
        pod: handshake.pod.clone().or(late.pod),
        rule: late.rule.or_else(|| handshake.rule.clone().filter(|_| late.cause.is_none())),
        cause: late.cause,
        notes: handshake.notes.iter().cloned().chain(late.notes).collect(),
        path: handshake.path.iter().cloned().chain(late.path).collect(),
        ..handshake.clone()
    }
}
