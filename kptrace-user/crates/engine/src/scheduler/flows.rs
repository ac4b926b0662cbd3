//! Makes one record of each UDP flow's exchanges, and revises it only when the flow's story changes.

use std::{
    collections::{BTreeSet, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use model::{
    net::Tuple,
    report::{CauseCode, Certainty, ExpectsReply, Note, NoteCode, Outcome, Record, Report},
    time::Moment,
};

use crate::attempt::{Attempt, AttemptId};

/// A flow closes after this quiet time, which is conntrack's.
const QUIET: Duration = Duration::from_secs(30);
/// Most DNS flows are one query. A resolver that has had no answer asks again within this time.
const DNS_QUIET: Duration = Duration::from_secs(6);
/// A flow works again once a datagram does that came this long after its last failure.
const RECOVERY: Duration = Duration::from_secs(2);
/// ICMP errors are limited in rate, so silence between them says nothing for this long.
const BETWEEN_ERRORS: Duration = Duration::from_secs(10);
/// A datagram that follows a reply this soon may only acknowledge it, as in QUIC.
const ACKNOWLEDGEMENT: Duration = Duration::from_millis(100);
/// Each holds a report of a few kilobytes.
const MAX_FLOWS: usize = 4096;

#[derive(Default)]
pub struct Flows {
    open: HashMap<Tuple, Flow>,
    /// When each closes. First those that are given up first for lack of room: single exchanges that worked.
    deadlines: [BTreeSet<(Moment, AttemptId)>; 2],
    tuples: HashMap<AttemptId, Tuple>,
    /// Of those that have closed.
    pub count: u64,
    pub failures: u64,
}

struct Flow {
    /// That of its first exchange.
    id: AttemptId,
    report: Arc<Report>,
    /// The exchange that `report` tells of.
    told_by: AttemptId,
    latest: AttemptId,
    /// Its place in `deadlines`.
    deadline: (usize, Moment),
    datagrams: u32,
    /// When an exchange last failed as `report` says.
    failed_at: Moment,
    replies: Replies,
}

/// How a flow has been answered so far.
#[derive(Default)]
struct Replies {
    answered: u32,
    /// The exchanges that had no reply and no cause.
    silent: u32,
    last: Option<Moment>,
}

impl Flows {
    pub fn has(&self, tuple: Tuple) -> bool {
        self.open.contains_key(&tuple)
    }

    /// Whether replies have been the rule in the flow, so that this exchange should have one too.
    pub fn has_had_replies(&self, exchange: &Attempt) -> bool {
        let Some(Flow { replies, .. }) = self.open.get(&exchange.tuple) else { return false };
        match replies.last {
            Some(last) => replies.answered > replies.silent && exchange.started() >= last + ACKNOWLEDGEMENT,
            // Its replies came before the watch began.
            None => exchange.requests().any(|event| event.udp.is_some_and(|udp| udp.has_seen_reply)),
        }
    }

    /// Keeps the flow open until a new exchange has been judged.
    pub fn go_on(&mut self, exchange: &Attempt) {
        let Some(Flow { id, deadline: (rank, deadline), .. }) = self.open.get_mut(&exchange.tuple) else { return };
        self.deadlines[*rank].remove(&(*deadline, *id));
        *deadline = (*deadline).max(exchange.started() + DNS_QUIET);
        self.deadlines[*rank].insert((*deadline, *id));
    }

    /// Takes the report of one exchange. Returns how many flows that were still going had to close early for it.
    pub fn add(&mut self, id: AttemptId, exchange: &Attempt, report: &Arc<Report>, records: &mut Vec<Record>) -> u64 {
        let (started, datagrams) = (exchange.started(), report.udp.map_or(0, |udp| udp.datagrams));
        let flow = match self.open.entry(exchange.tuple) {
            Entry::Occupied(entry) => {
                let flow = entry.into_mut();
                self.deadlines[flow.deadline.0].remove(&(flow.deadline.1, flow.id));
                if flow.is_news(id, started, report) {
                    flow.retell(id, report);
                    records.push(Record::Attempt(flow.report.clone()));
                }
                flow
            }
            Entry::Vacant(entry) => {
                records.push(Record::Attempt(report.clone()));
                self.tuples.insert(id, exchange.tuple);
                let (report, replies, deadline) = (report.clone(), Replies::default(), (0, started));
                entry.insert(Flow {
                    id,
                    report,
                    told_by: id,
                    latest: id,
                    deadline,
                    datagrams,
                    failed_at: started,
                    replies,
                })
            }
        };
        (flow.latest, flow.datagrams) = (flow.latest.max(id), flow.datagrams.max(datagrams));
        flow.replies.add(started, report);
        if has_failed(report) && fault(report) == fault(&flow.report) {
            flow.failed_at = flow.failed_at.max(started);
        }
        let is_dns = report.udp.is_some_and(|udp| udp.expects_reply == Some(ExpectsReply::Dns));
        // A resolver asks for A and AAAA from one socket.
        let is_lasting = flow.datagrams > 2 || flow.report.cause.is_some() || !is_dns;
        let quiet = if is_dns && flow.datagrams <= 2 { DNS_QUIET } else { QUIET };
        flow.deadline = (is_lasting.into(), flow.deadline.1.max(started + quiet));
        self.deadlines[flow.deadline.0].insert((flow.deadline.1, flow.id));
        self.make_room(records)
    }

    fn make_room(&mut self, records: &mut Vec<Record>) -> u64 {
        let Some(rank) = (0..2).find(|rank| self.open.len() > MAX_FLOWS && !self.deadlines[*rank].is_empty()) else {
            return 0;
        };
        self.close_first(rank, records);
        rank as u64
    }

    pub fn next_due(&self) -> Option<Moment> {
        self.deadlines.iter().filter_map(|all| Some(all.first()?.0)).min()
    }

    /// Closes those that have been quiet for long enough.
    pub fn close_due(&mut self, now: Moment, records: &mut Vec<Record>) {
        for rank in 0..2 {
            while self.deadlines[rank].first().is_some_and(|(deadline, _)| *deadline <= now) {
                self.close_first(rank, records);
            }
        }
    }

    fn close_first(&mut self, rank: usize, records: &mut Vec<Record>) {
        let flow = self.deadlines[rank].pop_first().and_then(|(_, id)| self.open.remove(&self.tuples.remove(&id)?));
        let Some(Flow { mut report, datagrams, .. }) = flow else { return };
        if report.udp.is_some_and(|udp| udp.datagrams != datagrams) {
            Arc::make_mut(&mut report).udp.iter_mut().for_each(|udp| udp.datagrams = datagrams);
        }
        self.count += 1;
        self.failures += u64::from(report.cause.is_some());
        records.push(Record::Closed(report));
    }
}

impl Flow {
    fn is_news(&self, id: AttemptId, started: Moment, new: &Report) -> bool {
        let (old, since_failure) = (&*self.report, started.since(self.failed_at));
        if id == self.told_by || old.outcome == Outcome::Unknown {
            return id == self.told_by || new.outcome != Outcome::Unknown;
        }
        match (has_failed(old), has_failed(new)) {
            _ if new.outcome == Outcome::Unknown => false,
            (false, true) => true,
            (false, false) => {
                let has_first_reply = old.is_one_way() && new.outcome == Outcome::Answered;
                let has_first_drops = has_drops(new) && !has_drops(old) && new.outcome == old.outcome;
                let has_moved = old.dnat != new.dnat || new.pod.is_some() && old.pod != new.pod;
                has_first_reply || has_first_drops || id > self.latest && has_moved && since_failure >= RECOVERY
            }
            (true, false) => {
                since_failure
                    >= if old.outcome == Outcome::Refused && new.is_one_way() { BETWEEN_ERRORS } else { RECOVERY }
            }
            (true, true) if fault(old) == fault(new) => detail(new) > detail(old),
            (true, true) => {
                detail(new) > detail(old) || since_failure >= if is_vague(new) { BETWEEN_ERRORS } else { RECOVERY }
            }
        }
    }

    fn retell(&mut self, id: AttemptId, new: &Report) {
        let old = &self.report;
        let mut report = Report { id: old.id.clone(), time: old.time, ..new.clone() };
        let earlier = match &old.cause {
            Some(cause) if id != self.told_by => Some(Note {
                code: NoteCode::EarlierDatagramFailed,
                summary: format!("An earlier datagram of this flow failed ({}): {}", cause.code, cause.summary),
            }),
            _ => old.notes.iter().find(|note| note.code == NoteCode::EarlierDatagramFailed).cloned(),
        };
        report.notes.extend(earlier.filter(|_| new.cause.is_none()));
        (self.report, self.told_by) = (report.into(), id);
    }
}

impl Replies {
    fn add(&mut self, started: Moment, report: &Report) {
        if report.outcome == Outcome::Answered {
            let replied_at = started + Duration::from_micros(report.reply_microseconds.unwrap_or(0));
            (self.answered, self.last) = (self.answered.saturating_add(1), self.last.max(Some(replied_at)));
        }
        self.silent = self.silent.saturating_add(report.is_one_way().into());
    }
}

fn has_failed(report: &Report) -> bool {
    report.cause.is_some() || report.dns_error().is_some()
}

fn has_drops(report: &Report) -> bool {
    report.notes.iter().any(|note| note.code == NoteCode::DatagramsDropped)
}

fn fault(report: &Report) -> Option<CauseCode> {
    report.cause.as_ref().map(|cause| cause.code)
}

/// Whether it says little more than that no reply came.
fn is_vague(report: &Report) -> bool {
    matches!(fault(report), None | Some(CauseCode::NoReply | CauseCode::ServerSilent | CauseCode::KernelDrop))
}

/// How much a failure's report tells.
fn detail(report: &Report) -> impl PartialOrd {
    let is_observed = report.cause.as_ref().is_some_and(|cause| cause.certainty == Certainty::Observed);
    let names_verdict = report.rule.as_ref().is_some_and(|rule| !rule.is_translation);
    (report.cause.is_some(), !is_vague(report), names_verdict, is_observed, report.outcome == Outcome::Refused)
}
