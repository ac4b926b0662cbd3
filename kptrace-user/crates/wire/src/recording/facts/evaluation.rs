//! Questions for the evaluator, and its answers.

use std::net::IpAddr;

use model::facts::{evaluation, hook_query};
use smol_str::SmolStr;

use super::rules::{Action, ChainId, Excerpt, Rule};
use crate::net::{Family, Hook, Mark};

frozen! {
    struct HookQuery = hook_query::HookQuery {
        hook: Hook,
        family: Family,
        kind: Kind,
        entered: State,
        ended: State,
        input: Port,
        output: Port,
        entry: Entry,
        may_be_from_ipvs: bool,
        fate: Fate,
    }

    enum Kind = hook_query::Kind { Syn, SynAck, Udp, UdpReply, Ipip, Segment, ServerSegment, TooBig, }

    enum Fate = hook_query::Fate { Passed, Accepted, Dropped, Rejected, Queued, }

    struct State = hook_query::State {
        source: Party,
        destination: Party,
        mark: Option<Mark>,
    }

    struct Party = hook_query::Party {
        ip: Option<IpAddr>,
        port: Option<u16>,
        is_local: Option<bool>,
    }

    enum Port = hook_query::Port { Plain(SmolStr), Bridge(SmolStr), Absent, Unknown, }

    enum Entry = hook_query::Entry {
        Tracked {
            is_new: bool,
            client: Party,
            server: Party,
            has_dnat: Option<bool>,
            has_snat: Option<bool>,
        },
        Untracked,
        Invalid,
        Unknown,
    }

    struct Evaluation = evaluation::Evaluation {
        findings: Vec<Finding>,
        gaps: Vec<String>,
        turns_on_client: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_sure_to_stop: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        exemptions: Vec<Finding>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        nat_chains: Vec<SmolStr>,
    }

    struct Finding = evaluation::Finding {
        excerpt: Excerpt,
        texts: Vec<(usize, String)>,
        trail: Vec<SmolStr>,
        near_miss: Option<NearMiss>,
        #[serde(skip_serializing_if = "Option::is_none")]
        limit: Option<Limit>,
    }

    struct Limit = evaluation::Limit {
        rule: Quote,
        words: String,
    }

    struct Hazard = evaluation::Hazard {
        finding: Finding,
        action: Action,
        conditions: Vec<Rule>,
    }

    enum NearMiss = evaluation::NearMiss<evaluation::Quote> {
        NotReached { jump: Option<Quote> },
        ComesAfter { jump: Quote },
        MarkNeverSet { accept: Quote, mark: Mark },
        MarkMissing { accept: Quote, mark: Mark },
        MarkOverwritten { mark: Mark, by: Option<Quote> },
        Empty,
    }

    struct Quote = evaluation::Quote {
        #[serde(flatten)]
        chain: ChainId,
        position: Option<usize>,
        text: Option<String>,
    }
}
