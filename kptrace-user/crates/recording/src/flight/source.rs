//! Plays one machine's flight recording, piece after piece.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use model::{
    histogram::Histogram,
    report::{Loss, Record, Repeats, Report, Status, StatusEvent},
};
use smol_str::SmolStr;
use wire::{
    Frozen,
    recording::{
        flight::{Header, Line, Reader, Stored},
        lines::Next,
    },
};

use crate::player::Source;

/// More than a watch keeps open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

pub struct FlightSource {
    node: SmolStr,
    /// Those that have not been played to their ends, each with its name, by their runs and numbers.
    pieces: BTreeMap<(Timestamp, u64), (String, Reader)>,
    /// The piece that was begun last, until its run has been given its end.
    playing: Option<(Timestamp, u64)>,
    now: Timestamp,
    open: BTreeMap<SmolStr, Arc<Report>>,
    examples: HashMap<u16, Arc<Report>>,
    totals: (i64, u64, Loss),
    unknown_lines: usize,
}

impl FlightSource {
    pub fn new(node: SmolStr) -> Self {
        let (pieces, playing, now, open, examples, totals, unknown_lines) = Default::default();
        Self { node, pieces, playing, now, open, examples, totals, unknown_lines }
    }

    pub fn add(&mut self, name: &str, reader: Reader) -> Result<()> {
        let twin = self.pieces.insert((reader.header.run, reader.header.piece), (name.into(), reader));
        ensure!(twin.is_none(), "{} and {name} are the same recording", twin.map(|it| it.0).unwrap_or_default());
        self.now = self.pieces.values().map(|(_, first)| first.header.time).min().unwrap_or_default();
        Ok(())
    }

    fn begin(&mut self, Header { run, piece, time, starts, .. }: Header, name: &str, records: &mut VecDeque<Record>) {
        match self.playing {
            Some((own, last)) if own == run && last + 1 == piece => {}
            Some((own, _)) if own == run => {
                self.warn(format!("a piece is missing between {:.3} and {time:.3}, before {name}", self.now), records);
                self.close_all(records);
            }
            _ => {
                self.end_run(records);
                records.extend(starts.into_model().into_iter().map(Record::Status));
            }
        }
        (self.playing, self.now) = (Some((run, piece)), time);
        self.examples.clear();
    }

    fn play(&mut self, line: Line, records: &mut VecDeque<Record>) -> Result<()> {
        let report = |stored: Box<Stored>| stored.into_report().map(Arc::new).context("a path has an impossible time");
        match line {
            Line::Attempt(stored) => self.revise(report(stored)?, records),
            Line::Closed(id) => self.close(&id, records),
            Line::Last(stored) => {
                let last = report(stored)?;
                match self.open.get_mut(&last.id) {
                    Some(open) => *open = last.clone(),
                    None => self.revise(last.clone(), records),
                }
                self.close(&last.id, records);
            }
            Line::Status(status) => {
                let status = status.into_model();
                if let StatusEvent::Lost { lost } = status.event {
                    self.totals.2 += lost;
                }
                self.now = self.now.max(status.time);
                records.push_back(Record::Status(status));
            }
            Line::Example(number, stored) => _ = self.examples.insert(number, report(stored)?),
            Line::Counts { time, attempts, times } => {
                let counts = attempts.into_iter().map(|(number, count)| (number, count, Histogram::default()));
                for (number, attempts, times) in counts.chain(times.into_iter().map(|it| (it.0, 0, it.1.into_model())))
                {
                    let Some(example) = self.examples.get(&number).cloned() else { continue };
                    self.totals.0 =
                        self.totals.0.saturating_add(if example.is_without_handshake() { 0 } else { attempts });
                    records.push_back(Record::Repeats(Repeats { time, example, attempts, times }));
                }
                self.now = self.now.max(time);
            }
            Line::End { time } => self.now = self.now.max(time),
        }
        Ok(())
    }

    fn revise(&mut self, report: Arc<Report>, records: &mut VecDeque<Record>) {
        if self.open.len() == MAX_OPEN {
            self.close_all(records);
        }
        self.now = self.now.max(report.time);
        self.open.insert(report.id.clone(), report.clone());
        records.push_back(Record::Attempt(report));
    }

    fn close(&mut self, id: &str, records: &mut VecDeque<Record>) {
        let Some(report) = self.open.remove(id) else { return };
        self.totals.0 = self.totals.0.saturating_add((!report.is_without_handshake()).into());
        self.totals.1 += u64::from(report.cause.is_some());
        records.push_back(Record::Closed(report));
    }

    fn close_all(&mut self, records: &mut VecDeque<Record>) {
        Vec::from_iter(self.open.keys().cloned()).iter().for_each(|id| self.close(id, records));
    }

    fn end_run(&mut self, records: &mut VecDeque<Record>) {
        if self.playing.take().is_some() {
            self.close_all(records);
            let (attempts, failures, lost) = std::mem::take(&mut self.totals);
            self.tell(StatusEvent::End { attempts: attempts.max(0) as u64, failures, lost }, records);
        }
    }

    fn warn(&self, reason: String, records: &mut VecDeque<Record>) {
        self.tell(StatusEvent::RecordingLost { reason, observations: None }, records);
    }

    fn tell(&self, event: StatusEvent, records: &mut VecDeque<Record>) {
        records.push_back(Record::Status(Status { time: self.now, node: self.node.clone(), event }));
    }
}

impl Source for FlightSource {
    fn play_line(&mut self, records: &mut VecDeque<Record>) -> Result<Next<()>> {
        let Some(mut first) = self.pieces.first_entry() else { return Ok(Next::End) };
        if self.playing != Some(*first.key()) {
            let (name, header) = (first.get().0.clone(), first.get().1.header.clone());
            self.begin(header, &name, records);
            return Ok(Next::Line(()));
        }
        let (name, reader) = first.get_mut();
        let line = match reader.read().with_context(|| format!("in {name}"))? {
            Next::Line(line) => Some(line),
            Next::End | Next::Cut => None,
        };
        if let None | Some(Line::End { .. }) = line {
            let (name, mut reader) = first.remove();
            self.unknown_lines += reader.unknown_lines;
            match line {
                Some(_) => reader.expect_end().with_context(|| format!("in {name}"))?,
                None => self.warn(
                    format!("{name} is cut short or still being written, and is replayed up to {:.3}", self.now),
                    records,
                ),
            }
        }
        line.map_or(Ok(()), |line| self.play(line, records)).map(Next::Line)
    }

    fn finish(&mut self, _is_cut: bool, records: &mut VecDeque<Record>) {
        self.end_run(records);
    }

    fn time(&self) -> Timestamp {
        self.now
    }

    fn node(&self) -> SmolStr {
        self.node.clone()
    }

    fn unknown_lines(&self) -> usize {
        self.unknown_lines
    }
}
