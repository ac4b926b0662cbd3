//! What a node tells the merge of a cluster's trace.

use std::sync::Arc;

use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{
    coverage::Coverage,
    report::{Report, Status},
    time::Moment,
};

/// What one node has to say.
#[derive(Debug)]
pub enum Said {
    /// `is_asked` is false for a SYN that was followed only in case another node's attempt leads to it.
    Attempt {
        report: Arc<Report>,
        is_asked: bool,
    },
    Closed {
        id: SmolStr,
        syns: u32,
    },
    Status(Status),
    Coverage(Coverage),
    /// All that the node said before the merge's moment `from` has been heard, and between `from` and
    /// `to` its clock read `clock`.
    Progress {
        clock: Timestamp,
        from: Moment,
        to: Moment,
    },
    /// It has taken no new attempt since its last progress.
    Stopped,
}
