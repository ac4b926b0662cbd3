//! The record of an attempt. Its doc comments become the descriptions in `docs/schema.json`.

use jiff::Timestamp;
use model::report;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Culprit, schema};
use crate::{
    Frozen,
    net::{Address, Backend, Hook, Mark, ObjectName, Process, Protocol, Source, TableFamily, TunnelKind},
};

/// One connection attempt, or one UDP flow.
#[derive(Serialize, JsonSchema)]
pub struct Report {
    id: SmolStr,
    /// When its first SYN or datagram was seen.
    #[schemars(schema_with = "schema::time")]
    time: Timestamp,
    node: SmolStr,
    protocol: Protocol,
    syns: u32,
    /// The SYN's sequence number, which every node on its way sees.
    sequence: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    udp: Option<UdpFlow>,
    client: Address,
    destination: Address,
    dnat: Option<Address>,
    snat: Option<Address>,
    handled_by: HandledBy,
    outcome: Outcome,
    /// From the last SYN's arrival until its reply left.
    reply_microseconds: Option<u64>,
    service: Option<Service>,
    pod: Option<Pod>,
    /// The client, if it is a pod of the node that first saw the attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    client_pod: Option<Pod>,
    listener: Option<Process>,
    cause: Option<Cause>,
    rule: Option<Rule>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ipvs: Option<Ipvs>,
    notes: Vec<Note>,
    path: Vec<Step>,
    /// Where several nodes saw it, what each did, in the order in which the SYN reached them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hops: Vec<Hop>,
}

impl From<&report::Report> for Report {
    fn from(report: &report::Report) -> Self {
        Self {
            id: report.id.clone(),
            time: report.time,
            node: report.node.clone(),
            protocol: Frozen::from_model(&report.protocol),
            udp: report.udp.as_ref().map(UdpFlow::from),
            syns: report.syns,
            sequence: report.sequence,
            reply_microseconds: report.reply_microseconds,
            client: Frozen::from_model(&report.client),
            destination: Frozen::from_model(&report.destination),
            dnat: Frozen::from_model(&report.dnat),
            snat: Frozen::from_model(&report.snat),
            handled_by: Frozen::from_model(&report.handled_by),
            outcome: Frozen::from_model(&report.outcome),
            service: Frozen::from_model(&report.service),
            pod: Frozen::from_model(&report.pod),
            client_pod: Frozen::from_model(&report.client_pod),
            listener: Frozen::from_model(&report.listener),
            cause: Frozen::from_model(&report.cause),
            rule: Frozen::from_model(&report.rule),
            ipvs: Frozen::from_model(&report.ipvs),
            notes: Frozen::from_model(&report.notes),
            path: Frozen::from_model(&report.path),
            hops: Frozen::from_model(&report.hops),
        }
    }
}

/// What only a UDP flow has.
#[derive(Serialize, JsonSchema)]
pub struct UdpFlow {
    /// From its client, up to the latest that was followed.
    datagrams: u32,
    /// Null if silence is no fault.
    expects_reply: Option<ExpectsReply>,
    /// Such as `NOERROR` or `SERVFAIL`.
    dns_response: Option<String>,
}

impl From<&report::UdpFlow> for UdpFlow {
    fn from(flow: &report::UdpFlow) -> Self {
        let dns_response = flow.dns_response.map(|code| code.to_string());
        Self { datagrams: flow.datagrams, expects_reply: Frozen::from_model(&flow.expects_reply), dns_response }
    }
}

frozen! {
    /// Why a datagram should have a reply.
    #[derive(JsonSchema)]
    enum ExpectsReply = report::ExpectsReply { Dns, #[serde(other)] EarlierReply, }

    /// One node's share of an attempt, as that node alone would tell it.
    #[derive(JsonSchema)]
    struct Hop = report::Hop {
        node: SmolStr,
        client: Address,
        destination: Address,
        dnat: Option<Address>,
        snat: Option<Address>,
        outcome: Outcome,
    }

    #[derive(JsonSchema)]
    enum HandledBy = report::HandledBy { Dnat, Listener, #[serde(other)] None, }

    #[derive(JsonSchema)]
    enum Outcome = report::Outcome { Answered, Refused, Dropped, Unanswered, #[serde(other)] Unknown, }

    #[derive(JsonSchema)]
    struct Service = report::Service {
        #[serde(flatten)]
        name: ObjectName,
        port_name: Option<SmolStr>,
        source: Source,
    }

    #[derive(JsonSchema)]
    struct Pod = report::Pod {
        #[serde(flatten)]
        name: ObjectName,
        node: Option<SmolStr>,
    }

    #[derive(JsonSchema)]
    struct Cause = report::Cause {
        #[schemars(schema_with = "schema::code")]
        code: CauseCode,
        certainty: Certainty,
        #[serde(default)]
        // The schema must not require what the first release did not write.
        #[schemars(skip_serializing_if = "Phase::is_handshake")]
        phase: Phase,
        direction: Direction,
        /// In a cluster's trace, the node that found the cause.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        node: Option<SmolStr>,
        /// In a cluster's trace, what this attempt alone shows to be at fault.
        #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
        culprit: Option<Culprit>,
        /// The hook inside which the packet was dropped.
        hook: Option<Hook>,
        summary: String,
        evidence: Vec<String>,
        fix: Fix,
    }

    #[derive(JsonSchema)]
    enum Certainty = report::Certainty { Observed, #[serde(other)] Inferred, }

    #[derive(JsonSchema)]
    enum Direction = report::Direction { Reply, #[serde(other)] Request, }

    /// When in a connection's life it failed.
    #[derive(Default, JsonSchema)]
    enum Phase = report::Phase { Established, #[default] #[serde(other)] Handshake, }

    #[derive(JsonSchema)]
    struct Fix = report::Fix {
        summary: String,
        /// For a shell. kptrace never runs it.
        command: Option<String>,
        undo: Option<String>,
        /// Whether the command's effect survives a reboot or a kube-proxy sync.
        persistence: Option<String>,
    }

    #[derive(JsonSchema)]
    struct Rule = report::Rule {
        backend: Backend,
        family: TableFamily,
        table: SmolStr,
        chain: SmolStr,
        policy: bool,
        position: Option<usize>,
        handle: Option<u64>,
        comment: Option<String>,
        text: Option<String>,
        ;
        is_translation: false,
        neighbours: Vec::new(),
    }

    /// What IPVS did with the SYN, where it translates in place of a rule.
    #[derive(JsonSchema)]
    struct Ipvs = report::Ipvs {
        virtual_service: Address,
        scheduler: String,
        server: Option<Address>,
    }

    #[derive(JsonSchema)]
    struct Note = report::Note {
        #[schemars(schema_with = "schema::code")]
        code: NoteCode,
        summary: String,
    }

    /// A packet at one place on its path, as it was when it left that place.
    #[derive(JsonSchema)]
    struct Step = report::Step {
        #[schemars(schema_with = "schema::time")]
        time: Timestamp,
        /// In an attempt that several nodes saw, the one that saw this step, by whose clock it is timed.
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<SmolStr>,
        scope: Scope,
        place: StepPlace,
        packet: StepPacket,
        verdict: StepVerdict,
        in_device: Option<SmolStr>,
        out_device: Option<SmolStr>,
        /// For an ICMP error, the source and destination of the SYN that it quotes.
        source: Address,
        destination: Address,
        mark: Mark,
        #[serde(skip_serializing_if = "Option::is_none")]
        tunnel: Option<StepTunnel>,
        #[serde(skip_serializing_if = "Option::is_none")]
        icmp: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        drop_reason: Option<SmolStr>,
        ;
        headers: Default::default(),
    }

    /// Whose network namespace a step is in.
    #[derive(JsonSchema)]
    enum Scope = report::Scope { Node, Pod, ClientPod, }

    #[derive(JsonSchema)]
    enum StepPlace = report::StepPlace {
        Received,
        Sent,
        /// A drop outside any hook that kptrace can see.
        Kernel,
        #[serde(untagged)]
        Hook(Hook),
    }

    #[derive(JsonSchema)]
    enum StepPacket = report::StepPacket { Syn, SynAck, Reset, IcmpError, Datagram, Reply, Segment, ServerSegment, }

    #[derive(JsonSchema)]
    enum StepVerdict = report::StepVerdict {
        Passed,
        Dropped,
        /// It entered the hook and neither came out nor was dropped, as with IPVS, NFQUEUE or a bridge.
        Taken,
    }

    #[derive(JsonSchema)]
    struct StepTunnel = report::StepTunnel {
        kind: TunnelKind,
        source: Address,
        destination: Address,
    }
}

impl Phase {
    fn is_handshake(&self) -> bool {
        matches!(self, Self::Handshake)
    }
}

/// Codes are text, so that a later release's are kept.
macro_rules! codes {
    ($($name:ident),*) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub struct $name(SmolStr);

        impl Frozen for $name {
            type Model = report::$name;

            fn from_model(code: &report::$name) -> Self {
                Self(SmolStr::new(code))
            }

            fn into_model(self) -> report::$name {
                self.0.as_str().into()
            }
        }
    )*};
}

codes!(CauseCode, NoteCode);
