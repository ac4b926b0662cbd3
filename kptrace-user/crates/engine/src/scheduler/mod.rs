//! Turns inputs into records: decides when an attempt is judged, reported again and closed.
//!
//! It has no I/O and no clock, so the same inputs give the same records, live or replayed.

mod connections;
mod flows;
mod handshakes;
mod losses;
mod precedent;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use model::{
    event::Selected,
    facts::{Facts, Gaps, Need, Store},
    input::{Input, Start},
    net::Protocol,
    pod_selection::SelectedPods,
    report::{Loss, Note, NoteCode, Record, Report, Status, StatusEvent},
    time::Moment,
};

use crate::{
    attempt::{Assembler, Attempt, AttemptId, Reported},
    diagnose::{self, Circumstances, Fingerprint, Judgement},
};

use connections::Connections;
use flows::Flows;
use handshakes::Handshakes;
pub use losses::Losses;

/// How long an attempt must be quiet before it is judged: a reject's drop, its ICMP error and its
/// rule trace come one after the other.
pub const SETTLE: Duration = Duration::from_millis(5);
const FACT_WAIT: Duration = Duration::from_secs(2);
/// The rule that translated is seldom the news, and a large nat table takes seconds to print.
const TRANSLATION_WAIT: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(5);
/// An attempt closes after this quiet time, or longer if its SYNs have come further apart.
const QUIET: Duration = Duration::from_secs(5);
const REPLY_QUIET: Duration = Duration::from_millis(50);
const MAX_QUIET: Duration = Duration::from_secs(130);
/// Past this many held observations, attempts are evicted: they close early, and little of them is kept.
const MAX_OBSERVATIONS: usize = 32_000;
/// So are the oldest failures past this many, whose reports take more memory than the events of a single SYN.
const MAX_FAILURES: usize = 2200;

pub struct Engine {
    start: Start,
    now: Moment,
    assembler: Assembler,
    open: BTreeMap<AttemptId, Progress>,
    /// Each exchange of a UDP flow is among `open`, and the flow has the record.
    flows: Flows,
    connections: Connections,
    handshakes: Handshakes,
    timers: BinaryHeap<Reverse<(Moment, AttemptId)>>,
    /// Attempts that wait for facts.
    waiting: BTreeSet<AttemptId>,
    has_new_facts: bool,
    /// How many failures have been reported since the open ones were last counted.
    new_failures: usize,
    store: Store,
    losses: Losses,
    /// The kernel selects more than these, since it cannot know which pod a SYN will be sent to.
    pods: Vec<SelectedPods>,
    silence_due: Option<Moment>,
    /// Whether there has been an attempt to report.
    has_heard: bool,
    is_stopping: bool,
    attempts: u64,
    failures: u64,
    /// For the caller to take.
    pub records: Vec<Record>,
    /// For the caller to take, look up and answer with [`Input::Fact`].
    pub needs: Vec<Need>,
}

#[derive(Default)]
struct Progress {
    last_seen: Moment,
    /// When it is next judged.
    due: Option<Moment>,
    /// The one entry in `timers` that counts.
    timer: Option<Moment>,
    missing: Vec<Need>,
    waiting_since: Option<Moment>,
    fingerprint: Option<Fingerprint>,
    report: Option<Arc<Report>>,
    /// False while an attempt that was evicted only repeats what it was closed with.
    has_news: bool,
    /// Whether it has been judged, and is not to be reported as it is.
    is_withheld: bool,
    /// Who has reset its connection.
    reset: Option<Note>,
    /// Whether the facts by which it was last judged hold for the client's next attempt too.
    holds_for_next: bool,
}

impl Progress {
    fn is_judged(&self) -> bool {
        self.report.is_some() || self.is_withheld
    }
}

impl Engine {
    pub fn new(start: Start) -> Self {
        let mut engine = Self {
            now: start.clock.moment,
            assembler: Assembler::new(start.namespace),
            open: BTreeMap::new(),
            flows: Flows::default(),
            connections: Connections::default(),
            handshakes: Handshakes::default(),
            timers: BinaryHeap::new(),
            waiting: BTreeSet::new(),
            has_new_facts: false,
            new_failures: 0,
            store: Store::new(start.namespace),
            losses: Losses::default(),
            pods: Vec::new(),
            silence_due: Some(start.clock.moment + SILENCE),
            has_heard: false,
            is_stopping: false,
            attempts: 0,
            failures: 0,
            records: Vec::new(),
            needs: Vec::new(),
            start,
        };
        engine.status(StatusEvent::Start(engine.start.setup.clone()));
        engine
    }

    pub fn feed(&mut self, input: Input) {
        match input {
            Input::Packet(mut event) => {
                if self.is_stopping {
                    event.selected = Selected::No;
                }
                self.expand_handshake(event.sequence);
                let time = event.time;
                if let Some(id) = self.assembler.add_event(event) {
                    self.touch(id, time);
                }
            }
            Input::Handshake(handshake) => self.add_handshake(handshake),
            Input::Hit(hit) => {
                let time = hit.time;
                if let Some(id) = self.assembler.add_hit(hit) {
                    self.touch(id, time);
                }
            }
            Input::Connect(_) if self.is_stopping => {}
            Input::Connect(failed) => {
                let time = failed.time;
                let id = self.assembler.add_failed_connect(failed);
                self.touch(id, time);
            }
            Input::Incident(incident) => self.add_incident(*incident),
            Input::Fact(fact) => {
                if self.store.insert(fact) {
                    self.handshakes.forget_precedents();
                }
                self.has_new_facts = true;
            }
            Input::Lost { loss, from, to } => self.losses.add(loss, from, to),
            Input::Skipped { runs, from, to } => self.losses.add_skipped_runs(runs, from, to),
            Input::Evidence(change) => {
                self.expand_handshakes();
                // A path that has hooks only in its first half would seem to end in one.
                if self.start.setup.hooks && !change.hooks {
                    self.assembler.forget_hooks();
                }
                self.start.setup.apply(&change);
                self.status(StatusEvent::Evidence(change));
            }
            Input::Pods(pods) => {
                self.pods = pods;
                self.handshakes.forget_precedents();
            }
            Input::ApiBack => self.api_changed(StatusEvent::ApiBack),
            Input::ApiLost(reason) => self.api_changed(StatusEvent::ApiLost { reason }),
            Input::Clock(clock) => self.start.clock = clock,
            Input::Tick(now) => self.tick(now),
            Input::Stop => {
                self.is_stopping = true;
                self.silence_due = (!self.has_heard).then_some(self.now);
            }
        }
    }

    /// Takes the facts for unreadable, since nobody will look them up.
    pub fn give_up(&mut self, needs: Vec<Need>) {
        needs.into_iter().for_each(|need| self.store.give_up(need));
        self.has_new_facts = true;
        self.tick(self.now);
    }

    /// The rule trace cannot tell a watched reply from any other, so most of its hits are of no use.
    pub fn can_use(&self, input: &Input) -> bool {
        !matches!(input, Input::Hit(hit) if self.assembler.owner_of(hit).is_none())
    }

    /// Whether no attempt is open.
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.handshakes.is_empty()
    }

    /// When a tick would next have something to do.
    pub fn next_due(&self) -> Option<Moment> {
        let timer = self.timers.peek().map(|Reverse((moment, _))| *moment);
        let others = [self.silence_due, self.losses.due(), self.has_new_facts.then_some(self.now)];
        let of_parts = [self.flows.next_due(), self.connections.next_due(), self.handshakes.next_due()];
        [timer].into_iter().chain(of_parts).chain(others).flatten().min()
    }

    /// Whether all that was seen has been reported.
    pub fn is_settled(&self) -> bool {
        self.silence_due.is_none()
            && self.handshakes.are_judged()
            && !self.connections.is_waiting_for_facts()
            && self.open.values().all(|progress| progress.is_judged() && progress.waiting_since.is_none())
    }

    /// Reports and closes what is still open.
    pub fn finish(&mut self) {
        self.expand_handshakes();
        while let Some(&id) = self.open.keys().next() {
            self.close(id);
        }
        self.close_connections();
        self.flows.close_due(Moment(u64::MAX), &mut self.records);
        if self.losses.due().is_some() {
            self.report_losses();
        }
        let (attempts, failures) = (self.attempts + self.flows.count, self.failures + self.flows.failures);
        self.status(StatusEvent::End { attempts, failures, lost: self.losses.total });
    }

    fn touch(&mut self, id: AttemptId, time: Moment) {
        let attempt = self.assembler.get(id);
        // A datagram may yet turn out to be a reply.
        if attempt.is_selected && attempt.protocol == Protocol::Tcp && self.pods.is_empty() {
            (self.has_heard, self.silence_due) = (true, None);
        }
        if attempt.protocol == Protocol::Udp && !self.open.contains_key(&id) {
            self.flows.go_on(attempt);
        }
        let progress = self.open.entry(id).or_default();
        progress.last_seen = progress.last_seen.max(time);
        progress.due = Some(progress.last_seen + SETTLE);
        self.schedule(id);
    }

    fn schedule(&mut self, id: AttemptId) {
        let Some(progress) = self.open.get_mut(&id) else { return };
        let wake = progress.due.unwrap_or_else(|| progress.last_seen + quiet_time(self.assembler.get(id)));
        if progress.timer.is_none_or(|timer| wake < timer) {
            progress.timer = Some(wake);
            self.timers.push(Reverse((wake, id)));
        }
    }

    fn tick(&mut self, now: Moment) {
        self.now = self.now.max(now);
        if std::mem::take(&mut self.has_new_facts) {
            self.resume_waiting();
            self.resume_connections();
        }
        self.review_handshakes();
        while let Some(&Reverse((timer, id))) = self.timers.peek().filter(|Reverse((timer, _))| *timer <= now) {
            self.timers.pop();
            let Some(progress) = self.open.get_mut(&id).filter(|progress| progress.timer == Some(timer)) else {
                continue;
            };
            progress.timer = None;
            match progress.due {
                Some(due) if due <= now => self.judge(id, false),
                None if progress.last_seen + quiet_time(self.assembler.get(id)) <= now => self.close(id),
                _ => {}
            }
            self.schedule(id);
        }
        self.review_connections();
        self.evict_old_failures();
        self.make_room();
        self.flows.close_due(now, &mut self.records);
        self.needs.extend(self.store.take_renewals());
        if self.losses.due().is_some_and(|due| due <= now) {
            self.report_losses();
        }
        if let Some(due) = self.silence_due.filter(|due| *due <= now) {
            self.explain_silence(due);
        }
    }

    fn resume_waiting(&mut self) {
        for id in std::mem::take(&mut self.waiting) {
            let Some(progress) = self.open.get(&id).filter(|progress| !progress.missing.is_empty()) else { continue };
            if progress.last_seen + SETTLE <= self.now && progress.missing.iter().all(|need| self.store.meets(need)) {
                self.judge(id, false);
                self.schedule(id);
            } else {
                self.waiting.insert(id);
            }
        }
    }

    fn judge(&mut self, id: AttemptId, is_last_chance: bool) {
        let Some(progress) = self.open.get_mut(&id) else { return };
        let (attempt, gaps) = (self.assembler.get(id), Gaps::default());
        let is_udp = attempt.protocol == Protocol::Udp;
        let circumstances = Circumstances {
            start: &self.start,
            id,
            now: self.now,
            is_last_chance,
            losses: &self.losses,
            reported: progress.fingerprint.as_ref().filter(|_| !(progress.is_withheld && attempt.is_selected)),
            is_wanted: attempt.is_selected
                || progress.report.is_some()
                || attempt.evicted.is_some()
                || is_udp && self.flows.has(attempt.tuple),
            has_had_replies: is_udp && self.flows.has_had_replies(attempt),
            rival: self.assembler.rival_of(attempt),
        };
        let judgement = diagnose::judge(attempt, &circumstances, Facts::new(&self.store, &gaps, attempt.started()));
        (progress.holds_for_next, progress.missing) = (gaps.holds_for_next(), gaps.into_needs());
        progress.due = None;
        if progress.missing.is_empty() {
            progress.waiting_since = None;
        } else if !is_last_chance {
            self.needs.extend(progress.missing.iter().cloned());
            self.waiting.insert(id);
            let wait = if progress.missing.iter().all(|need| need.query.topic.is_about_translation()) {
                TRANSLATION_WAIT
            } else {
                FACT_WAIT
            };
            let limit = *progress.waiting_since.get_or_insert(self.now) + wait;
            if self.now < limit {
                progress.due = Some(limit);
                return;
            }
        }
        let is_for_other_pods = |report: &Report| self.pods.iter().any(|pods| !pods.has(report));
        let judgement = match judgement {
            Judgement::Report(report, fingerprint) if progress.report.is_none() && is_for_other_pods(&report) => {
                Judgement::Withheld(fingerprint)
            }
            judgement => judgement,
        };
        match judgement {
            Judgement::NotBefore(moment) => progress.due = Some(moment),
            Judgement::Unchanged => {}
            Judgement::Withheld(fingerprint) => {
                (progress.fingerprint, progress.is_withheld) =
                    (progress.missing.is_empty().then_some(fingerprint), true);
            }
            Judgement::Report(mut report, fingerprint) => {
                report.notes.extend(progress.reset.clone());
                (self.has_heard, self.silence_due, progress.is_withheld) = (true, None, false);
                // Without all its facts it is judged again when they come.
                progress.fingerprint = progress.missing.is_empty().then_some(fingerprint);
                if progress.report.as_ref().is_some_and(|earlier| earlier.tells_same_story(&report)) {
                    return;
                }
                self.new_failures += usize::from(report.cause.is_some());
                let report: &Arc<Report> = progress.report.insert(report.into());
                if is_udp {
                    let closed_early = self.flows.add(id, attempt, report, &mut self.records);
                    return self.losses.count(Loss { closed_early, ..Loss::default() });
                }
                progress.has_news |= attempt.evicted.is_none_or(|evicted| evicted.result != Reported::of(report));
                if progress.has_news {
                    self.records.push(Record::Attempt(report.clone()));
                }
            }
        }
    }

    fn close(&mut self, id: AttemptId) {
        self.give_last_report(id);
        self.assembler.remove(id);
    }

    /// Returns what the attempt has come to.
    fn give_last_report(&mut self, id: AttemptId) -> Option<Reported> {
        if self.open.get(&id).is_some_and(|it| !it.is_judged() || it.due.is_some() && it.missing.is_empty()) {
            self.judge(id, true);
        }
        let (progress, attempt) = (self.open.remove(&id)?, self.assembler.get(id));
        let before = attempt.evicted.map(|evicted| evicted.result);
        let Some(mut report) = progress.report.filter(|_| progress.has_news) else { return before };
        // The diagnosis may also know of one, from the neighbour table.
        let is_noted = report.notes.iter().any(|note| note.code == NoteCode::TracepointSkipped);
        let skipped_tracepoints = attempt.skipped_tracepoints(self.start.namespace).max(is_noted.into()).into();
        self.losses.count(Loss { skipped_tracepoints, ..Loss::default() });
        if report.syns != attempt.syns {
            Arc::make_mut(&mut report).syns = attempt.syns;
        }
        let result = Reported::of(&report);
        self.attempts += u64::from(before.is_none());
        self.failures += u64::from(result.cause.is_some());
        self.failures -= u64::from(before.is_some_and(|before| before.cause.is_some()));
        self.records.push(Record::Closed(report));
        Some(result)
    }

    fn evict_old_failures(&mut self) {
        if self.new_failures < MAX_FAILURES / 8 {
            return;
        }
        self.new_failures = 0;
        let has_failed = |it: &Progress| it.due.is_none() && it.report.as_ref().is_some_and(|it| it.cause.is_some());
        let failed: Vec<_> = self.open.iter().filter(|(_, progress)| has_failed(progress)).map(|(id, _)| *id).collect();
        for &id in &failed[..failed.len().saturating_sub(MAX_FAILURES)] {
            self.evict(id);
        }
        self.forget_closed();
    }

    /// Attempts that worked go first. Those not yet reported go last, since they would lack their facts or their fate.
    fn make_room(&mut self) {
        if self.assembler.observations() <= MAX_OBSERVATIONS {
            return;
        }
        let rank = |it: &Progress| {
            (it.due.is_some(), it.report.as_ref().map_or(!it.is_withheld, |report| report.cause.is_some()))
        };
        let mut queue: Vec<_> = self.open.iter().map(|(id, progress)| (rank(progress), *id)).collect();
        queue.sort_unstable();
        for (_, id) in queue {
            if self.assembler.observations() <= MAX_OBSERVATIONS / 8 * 7 {
                break;
            }
            self.evict(id);
        }
        self.forget_closed();
    }

    fn forget_closed(&mut self) {
        self.waiting.retain(|id| self.open.contains_key(id));
        self.timers.retain(|Reverse((_, id))| self.open.contains_key(id));
    }

    fn evict(&mut self, id: AttemptId) {
        let (progress, attempt) = (&self.open[&id], self.assembler.get(id));
        let expires = progress.last_seen + quiet_time(attempt);
        let mut closed_early = u64::from(!progress.is_judged() && attempt.evicted.is_none());
        if let Some(result) = self.give_last_report(id) {
            closed_early += self.assembler.remember(id, result, self.now, expires);
        }
        self.assembler.remove(id);
        self.losses.count(Loss { closed_early, ..Loss::default() });
    }

    fn explain_silence(&mut self, due: Moment) {
        let gaps = Gaps::default();
        let facts = Facts::new(&self.store, &gaps, due);
        let event = diagnose::silence(&self.start.setup, due.since(self.start.clock.moment), facts);
        if facts.is_waiting() && self.now < due + FACT_WAIT / 4 {
            self.needs.extend(gaps.into_needs());
        } else {
            self.silence_due = None;
            // The SYNs may be among what was lost.
            let are_judged = self.open.values().all(Progress::is_judged) && self.handshakes.are_judged();
            if self.losses.total.events + self.losses.total.syns == 0 && are_judged {
                self.status(event);
            }
        }
    }

    fn api_changed(&mut self, event: StatusEvent) {
        self.store.forget_cluster();
        self.handshakes.forget_precedents();
        self.status(event);
    }

    fn report_losses(&mut self) {
        let lost = self.losses.take_unreported(self.now);
        self.status(StatusEvent::Lost { lost });
    }

    fn status(&mut self, event: StatusEvent) {
        let time = self.start.clock.timestamp(self.now);
        self.records.push(Record::Status(Status { time, node: self.start.node.clone(), event }));
    }
}

/// TCP doubles its wait between SYNs, so the next one is due within twice the last gap.
fn quiet_time(attempt: &Attempt) -> Duration {
    // Nothing follows the reply to a datagram.
    if attempt.protocol == Protocol::Udp && attempt.latest().events.iter().any(|event| event.packet.is_reply()) {
        return REPLY_QUIET;
    }
    attempt.last_gap().map_or(QUIET, |gap| gap.mul_f32(2.5).clamp(QUIET, MAX_QUIET))
}
