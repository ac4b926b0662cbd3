//! When an attempt is counted by an output that cannot take it back, such as a metric or a SIEM's event.

use std::borrow::Cow;

use foldhash::HashMap;
use model::report::{CauseCode, Record, Report};
use smol_str::{SmolStr, format_smolstr};

/// More than the nodes keep open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

/// An attempt is counted when it closes. A UDP flow may never close, so it is counted as soon as it fails instead, and
/// again only if it fails with another cause. So is a failure after the handshake, which counts apart from that handshake.
#[derive(Default)]
pub struct Counted {
    failed: HashMap<SmolStr, CauseCode>,
}

impl Counted {
    /// The report to count now, if any.
    pub fn take<'a>(&mut self, record: &'a Record) -> Option<Cow<'a, Report>> {
        match record {
            Record::Attempt(report) if report.udp.is_some() || report.late_cause().is_some() => {
                let code = report.cause.as_ref()?.code;
                if self.failed.len() == MAX_OPEN {
                    self.failed.clear();
                }
                let is_news = self.failed.insert(report.id.clone(), code) != Some(code);
                is_news.then(|| {
                    if report.udp.is_some() { Cow::Borrowed(&**report) } else { Cow::Owned(late_failure(report)) }
                })
            }
            Record::Closed(report) if report.late_cause().is_some() => {
                self.failed.remove(&report.id);
                (!report.is_without_handshake())
                    .then(|| Cow::Owned(Report { cause: None, rule: None, ..Report::clone(report) }))
            }
            Record::Closed(report) => {
                let is_counted =
                    report.is_without_handshake() || report.udp.is_some() && self.failed.remove(&report.id).is_some();
                (!is_counted).then_some(Cow::Borrowed(report))
            }
            _ => None,
        }
    }
}

/// It has an id and a time of its own.
fn late_failure(report: &Report) -> Report {
    let path = report.path[report.handshake_steps()..].to_vec();
    Report {
        id: if report.is_without_handshake() { report.id.clone() } else { format_smolstr!("{}-late", report.id) },
        time: path.last().map_or(report.time, |last| last.time),
        syns: 0,
        reply_microseconds: None,
        path,
        ..report.clone()
    }
}
