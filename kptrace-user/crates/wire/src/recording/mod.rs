//! Recordings: all that the engine was told, so that it can be told again anywhere.
//!
//! `docs/recordings.md` describes the format. A file made by any release must open in every later
//! one, so the serialised form of an input may gain a field with a default, and change in no other
//! way without a new [`VERSION`] and a reader for the old one.

mod changes;
pub mod encoder;
pub mod lines;
pub mod reader;

pub use changes::Base64;

use model::{
    coverage::Coverage,
    facts::Fact,
    report::{EvidenceChange, Loss},
    time::{Clock, Moment},
};
use serde::{Deserialize, Serialize};

use self::changes::{HitChanges, PacketChanges};

pub const FORMAT: &str = "kptrace-recording";
const VERSION: u32 = 1;
/// Room for the largest fact, which is the rules of a node with tens of thousands of endpoints.
const MAX_LINE: usize = 64 << 20;

/// The first line.
#[derive(Serialize, Deserialize)]
struct Header<Start> {
    format: String,
    version: u32,
    start: Start,
    /// What was looked for at the start, which a merge with other nodes' recordings needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    coverage: Option<Coverage>,
}

/// Every other line: an input, or the end. It is apart from `Input` so that the engine may change.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Line {
    Seen(PacketChanges),
    Hit(HitChanges),
    Fact(Fact),
    Lost {
        loss: Loss,
        from: Moment,
        to: Moment,
    },
    Evidence(EvidenceChange),
    ApiBack {},
    ApiLost {
        reason: String,
    },
    Clock(Clock),
    Tick(Moment),
    Stop {},
    /// Tells a whole file from one that was cut between two lines.
    End {},
}
