//! Which of a Service's endpoints to try, and what a connection straight to one of them shows.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use model::{
    check::{Endpoint, State, Verdict},
    dns::ResponseCode,
    net::Address,
    net::Hook,
    report::{Cause, CauseCode, Certainty, Fix, Report, Scope, StepVerdict},
    text,
};

/// After a pod has been told to end, its endpoint takes a moment to say so.
pub const CONTROLLER_LAG: Duration = Duration::from_millis(700);

/// How many endpoints one node tries, of one port and of all. Its own pods count apart from the others.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub of_port: usize,
    pub own: usize,
    pub others: usize,
}

/// What to try of one port.
#[derive(Default)]
pub struct Choice {
    pub endpoints: Vec<Endpoint>,
    /// How many there were to choose from.
    pub all: usize,
}

/// For each port. Past the bounds, each run takes other endpoints, and at least one on every node.
pub fn sample(ports: Vec<Vec<Endpoint>>, here: &str, mut left: Bounds) -> Vec<Choice> {
    let mut choices: Vec<_> = ports.iter().map(|all| Choice { endpoints: Vec::new(), all: all.len() }).collect();
    let (order, mut queue, mut ways) = (RandomState::new(), Vec::new(), HashSet::new());
    for (port, mut endpoints) in ports.into_iter().enumerate() {
        endpoints.sort_by_cached_key(|it| (!it.is_stale, order.hash_one(it.address)));
        for (turn, endpoint) in endpoints.into_iter().enumerate() {
            let is_new_way = ways.insert((endpoint.node().cloned(), endpoint.address.family()));
            queue.push(((!is_new_way, turn, order.hash_one(port)), port, endpoint));
        }
    }
    queue.sort_by_key(|(rank, ..)| *rank);
    let mut taken = HashMap::<(usize, bool), usize>::new();
    for (_, port, endpoint) in queue {
        let is_own = endpoint.node().is_some_and(|node| node == here);
        let (room, taken) =
            (if is_own { &mut left.own } else { &mut left.others }, taken.entry((port, is_own)).or_default());
        if *room > 0 && *taken < left.of_port {
            (*room, *taken) = (*room - 1, *taken + 1);
            choices[port].endpoints.push(endpoint);
        }
    }
    choices.iter_mut().for_each(|choice| choice.endpoints.sort_by_key(|it| it.address));
    choices
}

/// Of a connection straight to an endpoint. `failure` is how it ended, unless it connected.
pub fn verdict(endpoint: &Endpoint, failure: Option<&str>, report: Option<&Report>) -> Verdict {
    let Some(failure) = failure else { return Verdict::new(State::Ok, format!("Answered by {endpoint}.")) };
    if report.is_some_and(is_stopped_as_the_nodes_own) {
        let summary = format!("This node's firewall stops its own connections to {endpoint}, so that tells nothing.");
        return Verdict::new(State::Unknown, summary);
    }
    if endpoint.is_stale {
        let summary = format!(
            "kube-proxy's rules on this node are out of date: they send clients to {endpoint}, which is no longer a ready endpoint. A connection to it {failure}."
        );
        return stale(summary);
    }
    match report.and_then(|report| report.cause.clone()) {
        Some(cause) => Verdict::failure(cause),
        None => Verdict::new(State::Critical, format!("The connection to {endpoint} {failure}.")),
    }
}

pub fn stale(summary: String) -> Verdict {
    let fix = Fix::new("Restart kube-proxy on this node, and read its log for why it stopped syncing.");
    Verdict::failure(Cause::new(CauseCode::StaleRule, Certainty::Inferred, summary).fix(fix))
}

/// A client's packets are forwarded, and meet INPUT and OUTPUT only inside a tunnel's.
fn is_stopped_as_the_nodes_own(report: &Report) -> bool {
    let Some(cause) = report.cause.as_ref().filter(|_| *report.blamed_node() == report.node) else { return false };
    let dropped = report.path.iter().find(|step| step.verdict == StepVerdict::Dropped);
    matches!(cause.code, CauseCode::FirewallDrop | CauseCode::FirewallReject)
        && matches!(cause.hook, None | Some(Hook::Input | Hook::Output))
        && dropped.is_some_and(|step| step.scope == Scope::Node && step.tunnel.is_none())
}

/// For the limits of a check.
pub fn untried(count: usize, all: usize) -> Option<String> {
    let all = text::count(all, "endpoint");
    (count > 0)
        .then(|| format!("{count} of {all} went untried; each run takes others, and --service takes more of one"))
}

/// The question is one that the cluster's DNS answers by itself. Another server may well refuse it.
pub fn of_dns_response(server: Address, code: ResponseCode) -> Option<Verdict> {
    (code == ResponseCode::SERVFAIL).then(|| {
        let summary = format!(
            "{server} answered {code}. That is the server's answer, and no fault of the network. {}",
            code.advice()
        );
        Verdict::new(State::Warning, summary)
    })
}

#[cfg(test)]
mod tests {
    use model::{net::Address, report::Pod};

    use super::*;

    /// On nodes named "0" and up.
    fn pods(service: u8, count: u16, nodes: u16) -> Vec<Endpoint> {
        let pod = |number: u16| Endpoint {
            address: Address { ip: [10, service, (number >> 8) as u8, number as u8].into(), port: 80 },
            pod: Some(Pod { name: "shop/web".parse().unwrap(), node: Some((number % nodes).to_string().into()) }),
            is_stale: false,
        };
        (0..count).map(pod).collect()
    }

    #[test]
    fn a_large_service_is_bounded_and_crowds_out_no_other_service_or_node() {
        let bounds = Bounds { of_port: 120, own: 40, others: 110 };
        let choices = sample(vec![pods(1, 5000, 100), pods(2, 3, 3)], "0", bounds);
        assert_eq!(choices.iter().map(|it| (it.endpoints.len(), it.all)).collect::<Vec<_>>(), [(147, 5000), (3, 3)]);
        assert_eq!(choices[0].endpoints.iter().map(Endpoint::node).collect::<HashSet<_>>().len(), 100);
        let alone = sample(vec![pods(1, 5000, 100)], "none", Bounds { others: 4000, ..bounds });
        assert_eq!(alone[0].endpoints.len(), 120);
    }
}
