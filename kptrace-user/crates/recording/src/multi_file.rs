//! Plays several nodes' recordings into one merge, in the order of their corrected times.

use std::time::Duration;

use engine::merge::Merge;
use jiff::{SignedDuration, Timestamp};
use model::{report::Record, said::Said, time::Moment};

use super::{
    alignment::{self, Landmarks},
    player::Player,
};

const TICK: Duration = Duration::from_millis(100);
/// How far a corrected time may still be wrong.
const ERROR: Duration = Duration::from_millis(50);

pub struct MultiFileReplay {
    merge: Merge,
    shifts: Vec<SignedDuration>,
    last_tick: Option<Moment>,
    has_finished: bool,
}

impl MultiFileReplay {
    pub fn new(players: &mut [Player], landmarks: &[Landmarks]) -> Self {
        let (shifts, timings): (Vec<_>, Vec<_>) = alignment::shifts(landmarks).into_iter().unzip();
        let mut merge = Merge::new(players.iter().map(|player| player.source.node()).zip(timings));
        for (index, player) in players.iter_mut().enumerate() {
            if let Some(coverage) = player.source.take_coverage() {
                merge.hear(index, Moment(0), Said::Coverage(coverage));
            }
        }
        Self { merge, shifts, last_tick: None, has_finished: false }
    }

    /// Empty only at the end.
    pub fn next_records(&mut self, players: &mut [Player]) -> Vec<Record> {
        while self.merge.records.is_empty() && !self.has_finished {
            players.iter_mut().for_each(Player::advance);
            let playing = players.iter().enumerate().filter(|(_, player)| !player.ready.is_empty());
            let Some((now, index)) = playing.map(|(index, it)| (self.moment(index, it.source.time()), index)).min()
            else {
                self.merge.finish();
                self.has_finished = true;
                break;
            };
            if self.last_tick.is_none_or(|last| now >= last + TICK || now < last) {
                self.tick(players, now);
            }
            let said = match players[index].ready.pop_front() {
                Some(Record::Attempt(report)) => Said::Attempt { report, is_asked: true },
                Some(Record::Closed(report)) => Said::Closed { id: report.id.clone(), syns: report.syns },
                Some(Record::Status(status)) => Said::Status(status),
                // There is nothing to join counts by.
                repeats => return Vec::from_iter(repeats),
            };
            self.merge.hear(index, now, said);
        }
        std::mem::take(&mut self.merge.records)
    }

    /// No player that still has a record has one from before `now`.
    fn tick(&mut self, players: &[Player], now: Moment) {
        for (index, player) in players.iter().enumerate().filter(|(_, player)| !player.ready.is_empty()) {
            if let Some(stopped) =
                player.source.stopped_at().map(|time| self.moment(index, time)).filter(|at| *at <= now)
            {
                self.progress(index, stopped);
                self.merge.hear(index, stopped, Said::Stopped);
            }
            self.progress(index, now);
        }
        self.merge.tick(now);
        self.last_tick = Some(now);
    }

    fn progress(&mut self, index: usize, at: Moment) {
        let clock = Timestamp::from_nanosecond(i128::from(at.0) - self.shifts[index].as_nanos()).unwrap_or_default();
        self.merge.hear(index, at, Said::Progress { clock, from: at - ERROR, to: at + ERROR });
    }

    fn moment(&self, index: usize, time: Timestamp) -> Moment {
        Moment((time.as_nanosecond() + self.shifts[index].as_nanos()).clamp(0, u64::MAX.into()) as u64)
    }
}
