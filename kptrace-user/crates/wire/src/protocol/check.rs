//! What a client and its agents exchange for `check --all-nodes`.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;
use model::check;
use smol_str::SmolStr;

use crate::{
    json::{Pod, Service, check::Verdict},
    net::{Address, Family, Hook, ResponseCode},
};

frozen! {
    struct Offers = check::Offers {
        ports: Vec<Offer>,
        limits: Vec<String>,
    }

    struct Offer = check::Offer {
        port: u16,
        service: Option<Service>,
        destinations: Vec<Address>,
        verdict: Option<Verdict>,
        has_listener: bool,
        #[serde(default)]
        is_cluster_ip: bool,
        #[serde(default)]
        families: Vec<Family>,
        served_on: Option<Vec<SmolStr>>,
        #[serde(default)]
        endpoints: Vec<Endpoint>,
        #[serde(default)]
        ready_endpoints: usize,
        targets: Option<Vec<Address>>,
        stale: Option<Verdict>,
    }

    struct Endpoint = check::Endpoint {
        address: Address,
        pod: Option<Pod>,
        is_stale: bool,
    }

    struct Probe = check::Probe {
        source_port: u16,
        destination: Address,
        failure: Option<String>,
        is_undecided: bool,
        is_unrouted: bool,
        #[serde(default)]
        has_departed: bool,
        #[serde(default)]
        has_service_changed: bool,
        from_pod: Option<IpAddr>,
        started_at: Option<Timestamp>,
        handshake: Option<Duration>,
        accepted_at: Option<Address>,
        dns_response: Option<ResponseCode>,
        mtu: Option<PathMtu>,
    }

    struct PathMtu = check::PathMtu {
        passed: u16,
        expected: u16,
    }

    struct Question = check::Question {
        family: Family,
        hook: Option<Hook>,
        device: Option<SmolStr>,
        route_to: Option<IpAddr>,
    }

    struct Aspect = check::Aspect {
        kind: Kind,
        subject: String,
        lines: Option<Vec<String>>,
    }

    enum Kind = check::Kind { BaseChain, Chain, Routes, #[serde(other)] Setting, }
}
