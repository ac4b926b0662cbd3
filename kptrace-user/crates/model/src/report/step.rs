//! The steps of a report's path.

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::schema;
use crate::{
    event::TunnelKind,
    net::{Address, Hook, Mark},
};

/// A packet at one place on its path, as it was when it left that place.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Step {
    #[schemars(schema_with = "schema::time")]
    pub time: Timestamp,
    /// In an attempt that several nodes saw, the one that saw this step, by whose clock it is timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub node: Option<SmolStr>,
    pub scope: Scope,
    pub place: StepPlace,
    pub packet: StepPacket,
    pub verdict: StepVerdict,
    #[schemars(with = "Option<String>")]
    pub in_device: Option<SmolStr>,
    #[schemars(with = "Option<String>")]
    pub out_device: Option<SmolStr>,
    /// For an ICMP error, the source and destination of the SYN that it quotes.
    pub source: Address,
    pub destination: Address,
    pub mark: Mark,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<StepTunnel>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub icmp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub drop_reason: Option<SmolStr>,
    /// The packet's headers, from its first IP header on.
    #[serde(skip)]
    pub headers: Bytes,
}

/// Whose network namespace a step is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Node,
    Pod,
    ClientPod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepPlace {
    Received,
    Sent,
    /// A drop outside any hook that kptrace can see.
    Kernel,
    #[serde(untagged)]
    Hook(Hook),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StepPacket {
    Syn,
    SynAck,
    Reset,
    IcmpError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepVerdict {
    Passed,
    Dropped,
    /// It entered the hook and neither came out nor was dropped, as with IPVS, NFQUEUE or a bridge.
    Taken,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepTunnel {
    pub kind: TunnelKind,
    pub source: Address,
    pub destination: Address,
}
