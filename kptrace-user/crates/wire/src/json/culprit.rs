//! What is at fault in a cluster. Its doc comments become the descriptions in `docs/schema.json`.

use std::net::IpAddr;

use model::culprit;
use schemars::JsonSchema;
use smol_str::SmolStr;

use super::Cause;
use crate::net::ObjectName;

frozen! {
    /// The thing to go and mend.
    #[derive(JsonSchema)]
    #[serde(tag = "kind")]
    enum Culprit = culprit::Culprit {
        Node { node: SmolStr },
        Service { service: ObjectName },
        Pod(Peer),
        /// Whatever lies between nodes. An end that is null stands for many.
        Way { from: Option<SmolStr>, to: Option<SmolStr>, is_both_ways: bool },
        /// The SYN left the traced nodes for this peer, so the fault is there or on the way.
        Untraced(Peer),
    }

    #[derive(JsonSchema)]
    struct Peer = culprit::Peer {
        pod: Option<ObjectName>,
        /// Only where no pod is known.
        ip: Option<IpAddr>,
        node: Option<SmolStr>,
    }

    /// All the attempts of a watch that failed through one culprit.
    #[derive(JsonSchema)]
    struct Finding = culprit::Finding {
        culprit: Culprit,
        attempts: u64,
        services: Vec<ObjectName>,
        /// The commonest.
        cause: Cause,
    }
}
