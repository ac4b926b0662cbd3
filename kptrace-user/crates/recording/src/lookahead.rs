//! Reads ahead in another release's recording, to learn whether it holds the answer to a question.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use anyhow::Result;
use model::{
    facts::{Need, Query},
    input::Input,
    time::Moment,
};
use wire::recording::{lines::Next, reader::Reader};

/// An answer that takes longer than this finds its attempt closed.
const HORIZON: Duration = Duration::from_secs(15);
const MAX_INPUTS: usize = 100_000;

pub struct Lookahead {
    pub reader: Reader,
    ahead: VecDeque<Input>,
    /// What came after the last input, once it has been read.
    last: Option<Result<Next<Input>>>,
    /// When each question's latest answer among `ahead` was read.
    answers: HashMap<Query, Moment>,
    latest_tick: Moment,
}

impl Lookahead {
    pub fn new(reader: Reader) -> Self {
        Self { reader, ahead: VecDeque::new(), last: None, answers: HashMap::new(), latest_tick: Moment::default() }
    }

    pub fn read(&mut self) -> Result<Next<Input>> {
        let Some(input) = self.ahead.pop_front() else {
            return self.last.take().unwrap_or_else(|| self.reader.read());
        };
        if let Input::Fact(fact) = &input
            && self.answers.get(&fact.query) == Some(&fact.read_at)
        {
            self.answers.remove(&fact.query);
        }
        Ok(Next::Line(input))
    }

    pub fn lacks(&mut self, need: &Need, now: Moment) -> bool {
        while self.answers.get(&need.query) < Some(&need.not_before) {
            if let Some(last) = &self.last {
                // The answer may have been in the part that is cut off.
                return matches!(last, Ok(Next::End));
            }
            if self.latest_tick > now + HORIZON || self.ahead.len() == MAX_INPUTS {
                return true;
            }
            self.read_ahead();
        }
        false
    }

    fn read_ahead(&mut self) {
        match self.reader.read() {
            Ok(Next::Line(input)) => {
                match &input {
                    Input::Tick(now) => self.latest_tick = *now,
                    Input::Fact(fact) => _ = self.answers.insert(fact.query.clone(), fact.read_at),
                    _ => {}
                }
                self.ahead.push_back(input);
            }
            last => self.last = Some(last),
        }
    }
}
