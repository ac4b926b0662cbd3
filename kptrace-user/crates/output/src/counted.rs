//! When an attempt is counted by an output that cannot take it back, such as a metric or a SIEM's event.

use foldhash::HashMap;
use model::report::{CauseCode, Record, Report};
use smol_str::SmolStr;

/// More than the nodes keep open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

/// An attempt is counted when it closes. A UDP flow may never close, so it is counted as soon as it fails instead, and
/// again only if it fails with another cause.
#[derive(Default)]
pub struct Counted {
    failed: HashMap<SmolStr, CauseCode>,
}

impl Counted {
    /// The report to count now, if any.
    pub fn take<'a>(&mut self, record: &'a Record) -> Option<&'a Report> {
        match record {
            Record::Attempt(report) if report.udp.is_some() => {
                let code = report.cause.as_ref()?.code;
                if self.failed.len() == MAX_OPEN {
                    self.failed.clear();
                }
                (self.failed.insert(report.id.clone(), code) != Some(code)).then_some(report)
            }
            Record::Closed(report) => {
                (report.udp.is_none() || self.failed.remove(&report.id).is_none()).then_some(report)
            }
            Record::Attempt(_) | Record::Status(_) => None,
        }
    }
}
