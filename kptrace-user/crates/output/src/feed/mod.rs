//! Carries records to an output on its own thread, so that a slow reader never holds up tracing.

mod gate;

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::mpsc::{self, Receiver, Sender, SyncSender, TrySendError},
    thread,
};

use anyhow::{Result, anyhow};
use foldhash::HashSet;
use model::report::{Record, Status, StatusEvent};
use smol_str::SmolStr;
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};

use super::{Format, Metrics, Narrowing, Origin, ignore_closed_pipe, story::Look, summary::Summary};

pub use gate::Gate;

const QUEUE: usize = 4096;
const MAX_HELD: usize = 256;

/// What an output asks of the tracing.
pub enum Wish {
    /// The output has ended by itself.
    End,
    TraceRules(bool),
}

/// Turns the rule trace on or off.
pub struct RuleTraceSwitch(UnboundedSender<Wish>);

impl RuleTraceSwitch {
    pub fn set(&self, is_wanted: bool) {
        // It fails only once tracing has ended.
        let _ = self.0.send(Wish::TraceRules(is_wanted));
    }
}

type Recorder = Box<dyn FnMut(&Record)>;

pub struct Feed {
    gate: Gate,
    format: Format,
    /// They count every record, whether or not it is shown.
    pub metrics: Option<Metrics>,
    /// It too is given every record, and must not wait.
    pub recorder: Option<Recorder>,
    summary: Option<Summary>,
    /// The attempts that have been shown and are still open: their later records must be too.
    admitted: HashSet<SmolStr>,
    shown: u64,
    sender: SyncSender<Record>,
    /// Statuses wait for room, since they are how a reader learns what it has missed.
    held: VecDeque<Status>,
    notices: (Sender<Status>, Receiver<Status>),
    last: Vec<Record>,
    wishes: (UnboundedSender<Wish>, UnboundedReceiver<Wish>),
    outcome: oneshot::Receiver<Result<()>>,
}

impl Feed {
    pub fn start(mut gate: Gate, format: Format, origin: Origin, may_trace_rules: bool) -> Result<Self> {
        gate.summary |= format == Format::Markdown;
        let summary = (gate.summary || format == Format::Text).then(Summary::default);
        // That output only says on stderr what the statuses mean.
        let shown = if gate.summary { Format::Markdown } else { format };
        let show = move |records: &_, switch| shown.show(records, origin, may_trace_rules.then_some(switch));
        Ok(Self { summary, ..Self::spawn(gate, format, show)? })
    }

    pub fn tell_narrowing(&mut self, narrowing: Narrowing) {
        if let Some(summary) = &mut self.summary {
            summary.narrowing = narrowing;
        }
    }

    pub fn start_with(
        gate: Gate,
        format: Format,
        show: impl FnOnce(&Receiver<Record>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::spawn(gate, format, |records, _| show(records))
    }

    fn spawn(
        gate: Gate,
        format: Format,
        show: impl FnOnce(&Receiver<Record>, RuleTraceSwitch) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (sender, records) = mpsc::sync_channel(QUEUE);
        let (report, outcome) = oneshot::channel();
        let wishes = unbounded_channel();
        let wish = wishes.0.clone();
        thread::Builder::new().name("output".into()).spawn(move || {
            let _ = report.send(show(&records, RuleTraceSwitch(wish.clone())));
            let _ = wish.send(Wish::End);
        })?;
        let (metrics, recorder, summary, admitted, held, last) = Default::default();
        let notices = mpsc::channel();
        Ok(Self {
            gate,
            format,
            metrics,
            recorder,
            summary,
            admitted,
            shown: 0,
            sender,
            held,
            notices,
            last,
            wishes,
            outcome,
        })
    }

    /// A way in for statuses that do not come from the engine.
    pub fn notices(&self) -> Sender<Status> {
        self.notices.0.clone()
    }

    /// Never waits. Returns how many records there was no room for.
    pub fn offer(&mut self, records: impl Iterator<Item = Record>) -> u64 {
        let mut lost = 0;
        let notices: Vec<_> = self.notices.1.try_iter().map(Record::Status).collect();
        self.release_held();
        for mut record in records.chain(notices) {
            if !self.admits(&mut record) {
                continue;
            }
            let refused = match self.held.is_empty() {
                true => self.sender.try_send(record).err(),
                false => Some(TrySendError::Full(record)),
            };
            match refused {
                Some(TrySendError::Full(Record::Status(status))) => lost += u64::from(!self.hold(status)),
                Some(TrySendError::Full(_)) => lost += 1,
                _ => {}
            }
        }
        lost
    }

    /// Waits for room, as a replay can. Returns whether anybody is still looking.
    pub fn send(&mut self, mut record: Record) -> bool {
        !self.admits(&mut record) || self.sender.send(record).is_ok()
    }

    /// Whether as many attempts have been shown as were asked for.
    pub fn is_full(&self) -> bool {
        self.gate.count.is_some_and(|count| self.shown >= count)
    }

    pub fn rule_trace_switch(&self) -> RuleTraceSwitch {
        RuleTraceSwitch(self.wishes.0.clone())
    }

    pub async fn next_wish(&mut self) -> Wish {
        self.wishes.1.recv().await.unwrap_or(Wish::End)
    }

    /// Keeps the last records for [`Self::close`], which can wait for room.
    pub fn finish_with(&mut self, mut records: Vec<Record>) {
        records.retain_mut(|record| self.admits(record));
        self.last.extend(records);
    }

    /// Waits until all has been shown.
    pub async fn close(self) -> Result<()> {
        let Self { sender, held, notices, last, outcome, gate, format, summary, .. } = self;
        let statuses: Vec<_> = held.into_iter().chain(notices.1.try_iter()).map(Record::Status).collect();
        thread::spawn(move || statuses.into_iter().chain(last).try_for_each(|record| sender.send(record)).is_ok());
        outcome.await.map_err(|_| anyhow!("the output has crashed"))??;
        let (Some(summary), out) = (summary, &mut io::stdout()) else { return Ok(()) };
        ignore_closed_pipe(match format {
            _ if !gate.summary => {
                summary.totals().iter().for_each(|line| host::logging::say(line));
                Ok(())
            }
            Format::Json => summary.write_json(out),
            Format::Markdown => out.write_all(summary.markdown().as_bytes()),
            _ => out.write_all(summary.text(Look::for_stdout()).as_bytes()),
        })
    }

    fn release_held(&mut self) {
        while let Some(status) = self.held.pop_front() {
            if let Err(TrySendError::Full(Record::Status(status))) = self.sender.try_send(Record::Status(status)) {
                return self.held.push_front(status);
            }
        }
    }

    /// Losses are added up, so that a reader may stall for any length of time.
    fn hold(&mut self, status: Status) -> bool {
        let earlier = self.held.iter_mut().find_map(|held| match &mut held.event {
            StatusEvent::Lost { lost } => Some(lost),
            _ => None,
        });
        match (&status.event, earlier) {
            (StatusEvent::Lost { lost }, Some(earlier)) => *earlier += *lost,
            (StatusEvent::Lost { .. }, None) => self.held.push_back(status),
            _ => {
                if self.held.len() >= MAX_HELD {
                    return false;
                }
                self.held.push_back(status);
            }
        }
        true
    }

    /// A record that the format would not write takes no room, and cannot count as lost.
    fn admits(&mut self, record: &mut Record) -> bool {
        self.gate.mark(record);
        self.metrics.iter_mut().for_each(|metrics| metrics.count(record));
        self.recorder.iter_mut().for_each(|recorder| recorder(record));
        self.summary.iter_mut().for_each(|summary| summary.add(record));
        let is_admitted = match &*record {
            Record::Status(_) => return true,
            Record::Repeats(repeats) => self.gate.shows(&repeats.example),
            Record::Closed(report) => self.admitted.remove(&report.id),
            Record::Attempt(report) if self.admitted.contains(&report.id) => true,
            Record::Attempt(report) if self.is_full() || !self.gate.shows(report) => false,
            Record::Attempt(report) => {
                self.shown += 1;
                self.admitted.insert(report.id.clone())
            }
        };
        is_admitted && !self.gate.summary && self.format.uses(record)
    }
}

#[cfg(test)]
mod tests;
