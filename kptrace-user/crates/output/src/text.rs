//! One line for an attempt that worked, the whole story for one that failed, and repeats as a count.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Write},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anstyle::Style;
use jiff::{SignedDuration, Timestamp};
use model::{
    culprit::{Culprit, Finding},
    dns::ResponseCode,
    net::{Address, Protocol},
    report::{CauseCode, Note, NoteCode, Outcome, Phase, Record, Report, StatusEvent},
    text::{self, printable},
};
use smol_str::SmolStr;

use super::{
    Stream,
    story::{self, Look},
};

/// Repeats are counted for this long before their count is printed.
const FOLD: SignedDuration = SignedDuration::from_secs(1);
/// A story is told again after this long, when its first print has surely scrolled away.
const RETELL: SignedDuration = SignedDuration::from_mins(10);
const QUICK: Duration = Duration::from_millis(10);
const MAX_KINDS: usize = 1024;
/// At the end of a cluster's trace, so many culprits get their cause and fix, and the others a line.
const EXPLAINED: usize = 3;

/// Attempts of one kind have the same story, but for their clients.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    node: SmolStr,
    last_node: Option<SmolStr>,
    protocol: Protocol,
    outcome: Outcome,
    dns_error: Option<ResponseCode>,
    destination: Address,
    dnat: Option<Address>,
    /// A fault inside a client is that client's alone.
    faulty_client: Option<IpAddr>,
    cause: Option<(CauseCode, Phase)>,
    culprit: Option<Culprit>,
    rule: Option<String>,
    /// One that took ten times as long is not folded in, unless both took less than [`QUICK`].
    time_digits: u32,
    is_slow: bool,
}

struct Told {
    story_at: Timestamp,
    line_at: Timestamp,
    repeats: u64,
    /// The longest that any of those repeats took.
    longest: Option<Duration>,
    latest: Arc<Report>,
    /// For the end of its headline.
    nodes: String,
}

pub struct Text {
    look: Look,
    names_nodes: bool,
    kinds: HashMap<Kind, Told>,
    /// The open attempts that have been shown, so that a later record is marked as a revision.
    open: HashSet<SmolStr>,
    /// A note on attempts that work is said once.
    notes: HashSet<String>,
    /// When each fault of a culprit last had its story, which is told once for all the ways that lead to it.
    faults: HashMap<(Culprit, CauseCode, Option<String>, bool), Timestamp>,
    findings: usize,
}

impl Stream for Text {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        match record {
            Record::Attempt(report) => self.attempt(report, out),
            Record::Closed(report) => {
                self.open.remove(&report.id);
                Ok(())
            }
            Record::Repeats(_) => Ok(()),
            Record::Status(status) => match &status.event {
                StatusEvent::End { .. } => self.idle(out),
                StatusEvent::Culprit(finding) => self.idle(out).and_then(|()| self.finding(finding, out)),
                _ => Ok(()),
            },
        }
    }

    fn has_totals(&self) -> bool {
        true
    }

    fn idle(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut folded: Vec<_> = self.kinds.values_mut().filter(|told| told.repeats > 0).collect();
        folded.sort_by_key(|told| told.latest.time);
        folded.into_iter().try_for_each(|told| told.write_line(self.look, out))
    }
}

impl Text {
    pub fn new(look: Look, names_nodes: bool) -> Self {
        let (kinds, open, notes, faults, findings) = Default::default();
        Self { look, names_nodes, kinds, open, notes, faults, findings }
    }

    fn attempt(&mut self, report: &Arc<Report>, out: &mut dyn Write) -> io::Result<()> {
        let is_revised = !self.open.insert(report.id.clone());
        let kind = Kind {
            node: report.node.clone(),
            last_node: report.hops.last().map(|hop| hop.node.clone()),
            protocol: report.protocol,
            outcome: report.outcome,
            dns_error: report.dns_error(),
            destination: report.destination,
            dnat: report.dnat,
            faulty_client: report.has_failed_in_client().then_some(report.client.ip),
            cause: report.cause.as_ref().map(|cause| (cause.code, cause.phase)),
            culprit: report.cause.as_ref().and_then(|cause| cause.culprit.clone()),
            rule: report.rule.as_ref().map(ToString::to_string),
            time_digits: report.answer_time().filter(|time| *time >= QUICK).map_or(0, |time| time.as_millis().ilog10()),
            is_slow: report.has_note(NoteCode::Slow),
        };
        // A reset only adds its note to a line that has been written.
        if is_revised && report.has_worked() && report.has_note(NoteCode::Reset) {
            return report.notes.iter().try_for_each(|note| self.note(note, out));
        }
        match self
            .kinds
            .get_mut(&kind)
            .filter(|told| told.story_at.duration_until(report.time) < RETELL && told.latest.id != report.id)
        {
            Some(told) => {
                (told.repeats, told.latest) = (told.repeats + 1, report.clone());
                told.longest = told.longest.max(report.answer_time());
                if told.line_at.duration_until(report.time) >= FOLD {
                    told.write_line(self.look, out)?;
                }
            }
            None => {
                if self.kinds.len() == MAX_KINDS || self.kinds.contains_key(&kind) {
                    self.idle(out)?;
                }
                if self.kinds.len() == MAX_KINDS {
                    self.kinds.clear();
                    self.faults.clear();
                }
                let nodes =
                    if self.names_nodes { format!("  [{}]", printable(&report.route())) } else { String::new() };
                let mut told = Told {
                    story_at: report.time,
                    line_at: report.time,
                    repeats: 1,
                    longest: report.answer_time(),
                    latest: report.clone(),
                    nodes,
                };
                if report.cause.is_some() && self.is_new_fault(report) {
                    let revised = if is_revised { "  (revised)" } else { "" };
                    writeln!(
                        out,
                        "{}{}{revised}\n\n{}",
                        self.look.headline(report),
                        told.nodes,
                        self.look.story(report)
                    )?;
                    told.repeats = 0;
                } else {
                    told.write_line(self.look, out)?;
                    for note in report.notes.iter().filter(|note| note.code == NoteCode::Slow) {
                        write!(out, "{}", self.look.labelled("Slow", &note.summary))?;
                    }
                }
                self.kinds.insert(kind, told);
            }
        }
        report.notes.iter().filter(|_| report.cause.is_none()).try_for_each(|note| self.note(note, out))
    }

    fn is_new_fault(&mut self, report: &Report) -> bool {
        let Some((culprit, code)) = report.cause.as_ref().and_then(|it| Some((it.culprit.clone()?, it.code))) else {
            return true;
        };
        let rule = report.rule.as_ref().filter(|rule| !rule.is_translation).map(ToString::to_string);
        let fault = (culprit, code, rule, report.has_failed_on_entry());
        let is_new = self.faults.get(&fault).is_none_or(|told_at| told_at.duration_until(report.time) >= RETELL);
        if is_new {
            self.faults.insert(fault, report.time);
        }
        is_new
    }

    fn finding(&mut self, finding: &Finding, out: &mut dyn Write) -> io::Result<()> {
        let Finding { culprit, attempts, services, cause } = finding;
        let services = if services.is_empty() { String::new() } else { format!(" to {}", text::list(services)) };
        let attempts = text::count(*attempts as usize, "attempt");
        let title = format!("At fault: {culprit} ({}), for {attempts}{services}", cause.code);
        self.findings += 1;
        let gap = if self.findings <= EXPLAINED + 1 { "\n" } else { "" };
        writeln!(out, "{gap}{}", self.look.paint(Style::new().bold(), &title))?;
        if self.findings <= EXPLAINED {
            write!(out, "{}{}", self.look.labelled("Why", &cause.summary), self.look.fix(&cause.fix))?;
        }
        Ok(())
    }

    fn note(&mut self, note: &Note, out: &mut dyn Write) -> io::Result<()> {
        if note.code != NoteCode::Slow && self.notes.len() < MAX_KINDS && self.notes.insert(note.summary.clone()) {
            write!(out, "{}", self.look.labelled("Note", &note.summary))?;
        }
        Ok(())
    }
}

impl Told {
    fn write_line(&mut self, look: Look, out: &mut dyn Write) -> io::Result<()> {
        let report = &self.latest;
        let rest = match report.cause.as_ref().map(|cause| (cause.code, &cause.culprit)) {
            Some((code, Some(culprit))) => format!("{code} on {culprit}, as above"),
            Some((code, None)) => format!("{code}, as above"),
            None => story::handling(report),
        };
        let count = if self.repeats > 1 { format!("  ×{}", self.repeats) } else { String::new() };
        let bound = if self.repeats > 1 { "up to " } else { "" };
        let time = self.longest.take().filter(|_| report.cause.is_none());
        let time = time.map(|time| format!("  {bound}{}", text::time(time))).unwrap_or_default();
        (self.repeats, self.line_at) = (0, report.time);
        writeln!(out, "{}{}  {}{time}{count}", look.headline(report), self.nodes, printable(&rest))
    }
}
