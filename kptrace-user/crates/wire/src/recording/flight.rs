//! A flight recording: a watch's reports, so that any of them can be left out and any piece stands alone.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use model::{histogram::Histogram, report::Report};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::lines::{Lines, Next};
use crate::{
    Frozen,
    json::{Culprit, Hop, Status},
    line::{Keyed, append_json, is_unknown_value, parse_keyed},
    protocol::{MAX_MESSAGE, Packed},
};

pub const FORMAT: &str = "kptrace-flight-recording";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    /// The machine that the watch ran on.
    pub node: SmolStr,
    pub is_of_cluster: bool,
    /// When the watch began, which tells it from the node's others.
    pub run: Timestamp,
    /// Counted from 1 in each run.
    pub piece: u64,
    pub time: Timestamp,
    /// The `start` of each node that earlier pieces told of.
    pub starts: Vec<Status>,
}

#[derive(Serialize)]
struct FirstLine<'a> {
    format: &'static str,
    version: u32,
    #[serde(flatten)]
    header: &'a Header,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Line {
    Attempt(Box<Stored>),
    /// The id of an attempt that closed as this piece last had it.
    Closed(SmolStr),
    /// Any other attempt that closed.
    Last(Box<Stored>),
    Status(Status),
    /// What a number stands for in the counts that follow.
    Example(u16, Box<Stored>),
    Counts {
        time: Timestamp,
        attempts: Vec<(u16, i64)>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        times: Vec<(u16, Times)>,
    },
    End {
        time: Timestamp,
    },
}

/// A report, with what a merge of nodes has added to it.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    node: SmolStr,
    report: Packed,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    hops: Vec<Hop>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    step_nodes: Vec<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cause_node: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    culprit: Option<Culprit>,
}

impl Stored {
    pub fn new(report: &Report) -> Box<Self> {
        Box::new(Self {
            node: report.node.clone(),
            report: Packed::new(report, false, true),
            hops: Frozen::from_model(&report.hops),
            step_nodes: report.path.iter().filter_map(|step| step.node.clone()).collect(),
            cause_node: report.cause.as_ref().and_then(|cause| cause.node.clone()),
            culprit: report.cause.as_ref().and_then(|cause| Frozen::from_model(&cause.culprit)),
        })
    }

    /// `None` if its path is impossible.
    pub fn into_report(self) -> Option<Report> {
        let mut report = Report { hops: self.hops.into_model(), ..self.report.unpack(&self.node)? };
        report.path.iter_mut().zip(self.step_nodes).for_each(|(step, node)| step.node = Some(node));
        if let Some(cause) = &mut report.cause {
            (cause.node, cause.culprit) = (self.cause_node, self.culprit.into_model());
        }
        Some(report)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Times {
    longest_microseconds: u64,
    buckets: Vec<(u8, u64)>,
}

impl Frozen for Times {
    type Model = Histogram;

    fn from_model(times: &Histogram) -> Self {
        Self {
            longest_microseconds: times.longest.as_micros() as u64,
            buckets: times.buckets.clone().into_iter().collect(),
        }
    }

    fn into_model(self) -> Histogram {
        Histogram {
            longest: Duration::from_micros(self.longest_microseconds),
            buckets: self.buckets.into_iter().collect(),
        }
    }
}

// A report always has a JSON form, and writing to a `Vec` cannot fail.

impl Header {
    pub fn write(&self, out: &mut Vec<u8>) {
        let _ = append_json(&FirstLine { format: FORMAT, version: VERSION, header: self }, out);
    }
}

impl Line {
    pub fn write(&self, out: &mut Vec<u8>) {
        let _ = append_json(self, out);
    }
}

pub struct Reader {
    lines: Lines,
    pub header: Header,
    /// How many lines so far held something that this release does not know.
    pub unknown_lines: usize,
}

impl Reader {
    pub fn open(lines: Lines) -> Result<Self> {
        Ok(Self { header: lines.header(FORMAT, VERSION)?, lines, unknown_lines: 0 })
    }

    /// The caller stops at [`Line::End`].
    pub fn read(&mut self) -> Result<Next<Line>> {
        let parse = |text: &[u8]| match parse_keyed(text)? {
            Keyed::Known(line) => Ok(Some(line)),
            Keyed::Unreadable { error, .. } if !is_unknown_value(&error) => Err(error),
            Keyed::Unreadable { .. } | Keyed::UnknownKind => Ok(None),
        };
        loop {
            match self.lines.next(2 * MAX_MESSAGE, parse)? {
                Some(Some(line)) => return Ok(Next::Line(line)),
                Some(None) => self.unknown_lines += 1,
                None => return Ok(Next::Cut),
            }
        }
    }

    /// Fails unless the file ends here.
    pub fn expect_end(&mut self) -> Result<()> {
        self.lines.expect_end()
    }
}
