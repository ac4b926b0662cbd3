//! Turns a command's flags into what an agent is asked for, and back.

use linux::{evidence::Evidence, probes::Networks};
use wire::protocol::Request;

use crate::commands::watch::Selection;

pub fn new(selection: Selection, evidence: &Evidence) -> Request {
    let Selection { ports, services, networks: Networks { from, not_from, to }, .. } = selection;
    let &Evidence { no_hooks, force_hooks, force_rule_trace, .. } = evidence;
    Request {
        ports,
        services,
        from,
        not_from,
        to,
        trace_rules: evidence.wants_rule_trace(),
        read_only: !evidence.wants_rule_trace(),
        no_hooks,
        force_hooks,
        force_rule_trace,
        ..Request::new()
    }
}

pub fn selection(request: &Request) -> Selection {
    let Request { ports, services, from, not_from, to, .. } = request.clone();
    let among_others = request.is_among_others.then(|| request.node.clone());
    Selection { ports, services, networks: Networks { from, not_from, to }, among_others, ..Selection::default() }
}

pub fn evidence(request: &Request) -> Evidence {
    let &Request { trace_rules, no_hooks, force_hooks, force_rule_trace, .. } = request;
    Evidence { trace_rules, read_only: false, no_hooks, force_hooks, force_rule_trace }
}
