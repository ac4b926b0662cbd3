//! Recordings. A node's holds all that the engine was told, so that it can be told again anywhere.
//! A cluster's holds what each agent said. A flight recording holds reports. `docs/recording-format.md` describes them.

mod changes;
pub mod cluster;
pub mod encoder;
mod events;
mod facts;
pub mod flight;
mod handshakes;
mod incident;
pub mod lines;
mod long_facts;
pub mod reader;
#[cfg(test)]
mod tests;

use model::input;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

pub(crate) use self::changes::Base64;
use self::{
    changes::{HitChanges, PacketChanges},
    events::FailedConnect,
    facts::Fact,
    handshakes::{HandshakeLine, TemplateLine},
    incident::Incident,
};
use crate::{
    json::{EvidenceChange, Loss, Setup},
    net::{Clock, Coverage, Moment, Namespace},
    pod_selection::SelectedPods,
};

pub const FORMAT: &str = "kptrace-recording";
const VERSION: u32 = 1;

/// Room for the largest fact, which is the rules of a node with tens of thousands of endpoints.
const MAX_LINE: usize = 64 << 20;

/// The first line.
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    start: Start,
    /// What was looked for at the start, which a merge with other nodes' recordings needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    coverage: Option<Coverage>,
}

frozen! {
    struct Start = input::Start {
        node: SmolStr,
        run: SmolStr,
        namespace: Namespace,
        clock: Clock,
        setup: Setup,
        #[serde(default)]
        questions: u32,
    }
}

/// Every other line: an input, or the end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Line {
    Seen(PacketChanges),
    Template(TemplateLine),
    Handshake(HandshakeLine),
    Hit(HitChanges),
    Connect(FailedConnect),
    Incident(Box<Incident>),
    Fact(Fact),
    /// About UDP's sockets, Service ports or rules. A release that follows only TCP passes over it.
    UdpFact(Fact),
    /// Stands for a line of either of those two kinds.
    FactChanges(long_facts::Changes),
    Lost {
        loss: Loss,
        from: Moment,
        to: Moment,
    },
    Skipped {
        runs: u64,
        from: Moment,
        to: Moment,
    },
    Evidence(EvidenceChange),
    Pods(Vec<SelectedPods>),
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
