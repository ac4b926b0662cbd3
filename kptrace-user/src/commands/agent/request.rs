//! Turns a request into what a session takes.

use host::evidence::Evidence;
use linux::probes::Networks;
use wire::protocol::Request;

use crate::commands::watch::Selection;

pub fn selection(request: &Request) -> Selection {
    let Request { protocols, ports, services, namespace, addresses, pods, from, not_from, to, .. } = request.clone();
    let networks = Networks { from, not_from, to, has_ends: !pods.is_empty() };
    // Each node picks the selected pods' connections by itself, whichever node has translated them.
    let among_others = (request.is_among_others && pods.is_empty()).then(|| request.node.clone());
    Selection {
        awaits_services: !addresses.is_empty(),
        protocols,
        ports,
        services,
        namespace,
        addresses,
        pods,
        networks,
        among_others,
    }
}

pub fn evidence(request: &Request) -> Evidence {
    let &Request { trace_rules, no_hooks, force_hooks, force_rule_trace, .. } = request;
    Evidence { trace_rules, read_only: false, no_hooks, force_hooks, force_rule_trace }
}
