//! Everything that the engine is ever told. A recording is a list of these.

use smol_str::SmolStr;

use crate::{
    event::{FailedConnect, PacketEvent, RuleHit},
    facts::Fact,
    handshake::Handshake,
    incident::Incident,
    net::Namespace,
    pod_selection::SelectedPods,
    report::{EvidenceChange, Loss, Setup},
    time::{Clock, Moment},
};

#[derive(Clone, Debug)]
pub struct Start {
    pub node: SmolStr,
    /// Tells this run's attempts from those of any other.
    pub run: SmolStr,
    pub namespace: Namespace,
    pub clock: Clock,
    pub setup: Setup,
    /// The edition of the questions that its diagnosis asks.
    pub questions: u32,
}

#[derive(Clone, Debug)]
pub enum Input {
    Packet(PacketEvent),
    /// In place of its packet events.
    Handshake(Handshake),
    Hit(RuleHit),
    Connect(FailedConnect),
    Incident(Box<Incident>),
    Fact(Fact),
    /// Something was lost between these moments.
    Lost {
        loss: Loss,
        from: Moment,
        to: Moment,
    },
    /// The kernel skipped some runs of the tracepoints' programs between these moments, for any packets.
    Skipped {
        runs: u64,
        from: Moment,
        to: Moment,
    },
    Evidence(EvidenceChange),
    /// From now on, a new attempt is reported only if each of these has it.
    Pods(Vec<SelectedPods>),
    ApiBack,
    ApiLost(String),
    /// The wall clock has stepped.
    Clock(Clock),
    /// Every observation from before this moment has been given.
    Tick(Moment),
    /// No new attempt is wanted. Those that are open may still be decided.
    Stop,
}

impl Input {
    /// How many things that the kernel did it stands for.
    pub fn observations(&self) -> u64 {
        match self {
            Self::Handshake(handshake) => handshake.times.len() as u64,
            Self::Packet(_) | Self::Hit(_) | Self::Connect(_) | Self::Incident(_) => 1,
            _ => 0,
        }
    }
}
