//! Feeds a cluster's recording to a merge.

use std::collections::VecDeque;

use anyhow::Result;
use engine::merge::{Merge, Timing};
use jiff::Timestamp;
use model::{report::Record, time::Moment};
use smol_str::SmolStr;
use wire::recording::{
    cluster::{Line, Reader},
    lines::Next,
};

use crate::player::Source;

pub struct ClusterSource {
    reader: Reader,
    merge: Merge,
    now: Moment,
}

impl ClusterSource {
    pub fn new(reader: Reader) -> Self {
        let merge = Merge::new(reader.nodes.iter().map(|node| (node.clone(), Timing::Measured)));
        Self { now: reader.clock.moment, reader, merge }
    }
}

impl Source for ClusterSource {
    fn play_line(&mut self, records: &mut VecDeque<Record>) -> Result<Next<()>> {
        let Line { at, node, said, joined, .. } = match self.reader.read()? {
            Next::Line(line) => line,
            Next::End => return Ok(Next::End),
            Next::Cut => return Ok(Next::Cut),
        };
        self.now = at;
        match (said, joined) {
            (_, Some(name)) => self.merge.add_node(name),
            (Some(message), None) => {
                message.tell(&self.reader.nodes[node], at).into_iter().for_each(|said| self.merge.hear(node, at, said))
            }
            (None, None) => self.merge.tick(at),
        }
        records.extend(self.merge.records.drain(..));
        Ok(Next::Line(()))
    }

    fn finish(&mut self, _is_cut: bool, records: &mut VecDeque<Record>) {
        self.merge.finish();
        records.extend(self.merge.records.drain(..));
    }

    fn time(&self) -> Timestamp {
        self.reader.clock.timestamp(self.now)
    }

    fn node(&self) -> SmolStr {
        self.reader.nodes.first().cloned().unwrap_or_default()
    }

    fn unknown_lines(&self) -> usize {
        self.reader.unknown_lines
    }
}
