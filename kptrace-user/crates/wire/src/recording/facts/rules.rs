//! Facts about rules and their counters.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use model::facts::{counter, rules};
use smol_str::SmolStr;

use crate::net::{Address, Backend, Hook, Moment, ObjectName, TableFamily};

frozen! {
    struct TableId = rules::TableId {
        backend: Backend,
        family: TableFamily,
        name: SmolStr,
    }

    struct ChainId = rules::ChainId {
        table: TableId,
        name: SmolStr,
    }

    struct RuleId = rules::RuleId {
        chain: ChainId,
        handle: Option<u64>,
    }

    struct Chain = rules::Chain {
        drops_by_policy: bool,
        rules: Vec<Rule>,
    }

    struct Rule = rules::Rule {
        handle: Option<u64>,
        comment: Option<String>,
        protocol: Option<u8>,
        destination: Option<IpNet>,
        #[serde(skip_serializing_if = "Option::is_none")]
        excluded_destination: Option<IpNet>,
        ports: Vec<RangeInclusive<u16>>,
        action: Action,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        verdict_map: Option<SmolStr>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_unconditional: bool,
    }

    enum Action = rules::Action { Accept, Drop, Reject, Return, Jump(SmolStr), Dnat(Option<Address>), Snat, NoTrack, SetMark, Divert, Other, }

    struct Excerpt = rules::Excerpt {
        chain: ChainId,
        position: usize,
        rules: Vec<(usize, Rule)>,
        #[serde(skip_serializing_if = "Option::is_none")]
        since: Option<Moment>,
    }

    struct ProxyRules = rules::ProxyRules {
        backend: Backend,
        hooked: Vec<Hook>,
        node_port_addresses: Option<Vec<IpNet>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        excluded_addresses: Option<IpNet>,
        entries: Vec<ProxyEntry>,
    }

    struct ProxyEntry = rules::ProxyEntry {
        service: ObjectName,
        port_name: Option<SmolStr>,
        ip: Option<IpAddr>,
        port: u16,
        treatment: Treatment,
    }

    enum Treatment = rules::Treatment { Translate, NoEndpoints, NoLocalEndpoints, }

    struct RulePlace = counter::RulePlace {
        chain: ChainId,
        position: Option<usize>,
    }

    struct Counter = counter::Counter {
        since: Moment,
        until: Moment,
        rises: Vec<(Moment, Moment)>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_absent: bool,
    }
}
