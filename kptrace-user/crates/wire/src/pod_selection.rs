//! Selected pods, in a request to an agent and in a recording.

use std::net::IpAddr;

use model::pod_selection;
use smol_str::SmolStr;

use crate::{frozen::Set, net::ObjectName};

frozen! {
    enum End = pod_selection::End { Client, Server, Either, }

    struct PodQuery = pod_selection::PodQuery {
        end: End,
        namespace: Option<SmolStr>,
        name: Option<SmolStr>,
        labels: Option<String>,
    }

    struct SelectedPods = pod_selection::SelectedPods {
        end: End,
        addresses: Set<IpAddr>,
        services: Set<ObjectName>,
    }
}
