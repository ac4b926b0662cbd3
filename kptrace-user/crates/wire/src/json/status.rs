//! The record of a status. Its doc comments become the descriptions in `docs/schema.json`.

use jiff::Timestamp;
use model::report;
use schemars::JsonSchema;
use smol_str::SmolStr;

use super::{Finding, schema};
use crate::net::{Protocol, tcp_alone};

frozen! {
    /// News about the tracing itself.
    #[derive(JsonSchema)]
    struct Status = report::Status {
        #[schemars(schema_with = "schema::time")]
        time: Timestamp,
        node: SmolStr,
        #[serde(flatten)]
        event: StatusEvent,
    }

    #[derive(JsonSchema)]
    #[serde(tag = "event")]
    enum StatusEvent = report::StatusEvent {
        Start(Setup),
        End { attempts: u64, failures: u64, lost: Loss },
        Lost { lost: Loss },
        /// The hooks or the rule trace have been given up or added, or could not be.
        Evidence(EvidenceChange),
        ApiBack,
        ApiLost { reason: String },
        /// A recording that is being written or replayed is not whole.
        RecordingLost {
            reason: String,
            /// At the end of a watch, how many packet events and rule hits were not given to the file.
            observations: Option<u64>,
        },
        /// The node is not being traced, or its reports have stopped coming.
        NodeLost { problem: NodeProblem, reason: String },
        /// A node that was slow or lost answers again.
        NodeBack,
        /// At the end of a cluster's trace.
        Culprit(Box<Finding>),
        /// No SYN or datagram has been seen since the start.
        Silence { summary: String, hints: Vec<String> },
    }

    #[derive(JsonSchema)]
    enum NodeProblem = report::NodeProblem { Down, Slow, Forbidden, Version, NoAgent, #[serde(other)] Failed, }

    /// What is being watched, and with which evidence.
    #[derive(JsonSchema)]
    struct Setup = report::Setup {
        version: String,
        kernel: String,
        #[serde(default = "tcp_alone")]
        #[schemars(skip_serializing_if = "Vec::is_empty")]
        protocols: Vec<Protocol>,
        /// In words.
        selection: String,
        /// The ports selected one by one, as opposed to by range or Service.
        ports: Vec<u16>,
        /// Where knowledge of Services comes from, in words.
        services: String,
        /// Whether netfilter programs bracket each hook.
        hooks: bool,
        /// Whether the kernel's nft trace is on.
        rule_trace: bool,
        /// The backend of kube-proxy's rules, or `ipvs`, if either was found.
        proxy_mode: Option<String>,
    }

    /// The evidence that there is from now on.
    #[derive(JsonSchema)]
    struct EvidenceChange = report::EvidenceChange {
        hooks: bool,
        rule_trace: bool,
        reason: String,
    }

    /// What could not be kept.
    #[derive(JsonSchema)]
    struct Loss = report::Loss {
        /// Packet events lost because the ring buffer was full, or because a probe was skipped.
        events: u64,
        /// Selected SYNs that came faster than they could be read, and were not followed at all.
        syns: u64,
        /// Times that the nft trace overflowed its socket.
        rule_traces: u64,
        /// Records that a slow reader of the output had no room for.
        records: u64,
        /// Packets that netfilter's programs saw and a tracepoint missed.
        #[serde(default)]
        // The schema must not require what the first release did not write.
        #[schemars(skip_serializing_if = "schema::is_zero")]
        skipped_tracepoints: u64,
        /// Attempts that were judged, or forgotten, before their time for lack of memory.
        #[serde(default)]
        #[schemars(skip_serializing_if = "schema::is_zero")]
        closed_early: u64,
        /// Established connections that the kernel side had no room for, or had to forget.
        #[serde(default)]
        #[schemars(skip_serializing_if = "schema::is_zero")]
        connections: u64,
    }
}
