//! `why` with no names: connections from a pod on each node, and `check --all-nodes` beside them.

pub(super) mod plan;

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use kubernetes::{api::describe, pods, policy::Policies};
use model::{
    check::{State, Verdict},
    culprit::Culprit,
    net::Protocol,
    report::CauseCode,
    text,
};
use remote::Agents;
use tokio::time::sleep;

use super::{
    Answer, Options,
    answer::{self, Blame},
    judge::Try,
    round,
};
use crate::check::{self, endpoints::CONTROLLER_LAG, grid::Grid};

pub async fn sweep(agents: &mut Agents, Options { timeout, request }: Options) -> Result<Answer> {
    let (roster, server) = (agents.roster(&[]).await?, &agents.server);
    let (catalog, pods, policies) = tokio::join!(
        server.catalog(None),
        pods::list(&server.client, None, None),
        Policies::read(&server.client, None)
    );
    let (catalog, pods, mut limits) = (catalog?, pods.map_err(|error| server.complaint(&error))?, Vec::new());
    let policies = policies.unwrap_or_else(|error| {
        limits.push(format!(
            "cannot read the NetworkPolicies, so one may pass for a fault: {}",
            describe(error.as_ref())
        ));
        Policies::new(Vec::new(), None)
    });
    let node = |post: &remote::Post| plan::Node {
        name: post.node.clone(),
        addresses: post.addresses.clone(),
        has_agent: post.host.is_ok(),
    };
    let nodes = Vec::from_iter(roster.posts.iter().map(node));
    let [mut sweep, dns] = Protocol::FOLLOWED.map(|protocol| plan::plan(protocol, &nodes, &pods, &catalog, &policies));
    limits.append(&mut sweep.limits);
    let run = async |sweep: plan::Sweep| {
        let mut traced = roster.clone();
        traced.posts.retain(|post| sweep.selection.contains_key(&post.node));
        match sweep.plans.is_empty() {
            true => Ok(None),
            false => round::run(traced, request.clone(), sweep.selection, sweep.plans, timeout).await.map(Some),
        }
    };
    let (from_pods, dns, grid) =
        tokio::join!(run(sweep), run(dns), check::run(roster.clone(), request.clone(), timeout));
    let (mut grid, mut tries) = (grid?, Vec::new());
    let mut absent = std::mem::take(&mut grid.absent);
    if let Some(outcome) = from_pods? {
        tries.extend(outcome.made.into_iter().map(Try::of));
        limits.extend(outcome.limits);
        let others: Vec<_> =
            outcome.absent.into_iter().filter(|it| absent.iter().all(|known| known.node != it.node)).collect();
        absent.extend(others);
    }
    // An older agent cannot ask, which does not spoil the rest.
    match dns {
        Ok(Some(outcome)) => {
            tries.extend(outcome.made.into_iter().filter(|made| made.probe.is_some()).map(Try::of));
            let others = outcome.absent.into_iter().filter(|it| absent.iter().all(|known| known.node != it.node));
            limits.extend(others.map(|it| format!("DNS was not tried from {}: {}", it.node, it.reason)));
        }
        Ok(None) => {}
        Err(error) => limits.push(format!("DNS was not tried: {error:#}")),
    }
    if tries.iter().any(Try::is_fault) {
        sleep(CONTROLLER_LAG).await;
        if let Ok(now) = server.catalog(None).await {
            let (before, now) = (plan::ready(&catalog), plan::ready(&now));
            tries.retain(|it| !it.is_fault() || !before.contains(&it.server().0) || now.contains(&it.server().0));
        }
    }
    limits.extend(excuse(&mut tries));
    limits.append(&mut grid.limits);
    let mut blames = answer::blames(&tries);
    add_node_ports(&mut blames, &grid);
    let states = tries.iter().map(|it| it.verdict.state).chain(absent.first().map(|_| State::Unknown));
    let state = states.fold(grid.state, State::max);
    let (summary, nodes) = (headline(state, &tries, &grid, &blames), grid.nodes.clone());
    Ok(Answer { state, summary, tries, blames, nodes, absent, limits, node_ports: Some(grid) })
}

/// Nobody asked for these connections, so a policy or a pod's own firewall may be meant to stop them. And one that
/// tells nothing does not spoil what another from its node has shown.
pub(super) fn excuse(tries: &mut Vec<Try>) -> Option<String> {
    let mut stopped = BTreeSet::new();
    for it in tries.iter_mut().filter(|it| it.is_fault()) {
        let is_in_client = it.report.as_ref().is_some_and(|report| report.has_failed_in_client());
        let is_firewall = matches!(it.code(), Some(CauseCode::FirewallDrop | CauseCode::FirewallReject));
        if it.code() == Some(CauseCode::NetworkPolicy) || is_in_client && is_firewall {
            stopped.insert(it.plan.source.to_string());
            it.verdict = Verdict::new(State::Ok, format!("Taken to be as designed. {}", it.verdict.summary));
        }
    }
    let told: HashSet<_> =
        tries.iter().filter(|it| it.verdict.state != State::Unknown).map(|it| it.plan.source.node.clone()).collect();
    tries.retain(|it| it.verdict.state != State::Unknown || !told.contains(&it.plan.source.node));
    (!stopped.is_empty())
        .then(|| format!("a policy, or the pod's own firewall, stopped connections from {}", text::list(stopped)))
}

/// The check has tried more ways between the nodes, so where both blame a way, its word stands.
fn add_node_ports(blames: &mut Vec<Blame>, grid: &Grid) {
    let is_part_of = |own: &Culprit, whole: &Culprit| match (own, whole) {
        (Culprit::Way { from, to, .. }, Culprit::Way { from: all_from, to: all_to, is_both_ways }) => {
            let has = |from: &Option<_>, to: &Option<_>| {
                (all_from.is_none() || all_from == from) && (all_to.is_none() || all_to == to)
            };
            has(from, to) || *is_both_ways && has(to, from)
        }
        (Culprit::Untraced(peer), Culprit::Node { node }) => peer.node.as_ref() == Some(node),
        (Culprit::Untraced(peer) | Culprit::Pod(peer), Culprit::Pod(pod)) => peer == pod && own != whole,
        _ => false,
    };
    for found in &grid.blames {
        blames.retain(|own| own.culprit.as_ref().is_none_or(|own| !is_part_of(own, &found.culprit)));
        if blames.iter().all(|own| own.culprit.as_ref() != Some(&found.culprit)) {
            let tries = found
                .cells
                .iter()
                .flat_map(|index| grid.cells[*index].tries.iter().chain(&grid.cells[*index].endpoints));
            let report =
                tries.filter(|it| it.verdict.summary == found.verdict.summary).find_map(|it| it.report.clone());
            let blame = Blame::untried(Some(found.culprit.clone()), found.verdict.clone(), found.fix.clone());
            blames.push(Blame { others: found.others.clone(), report, ..blame });
        }
    }
    blames.sort_by_key(|blame| std::cmp::Reverse(blame.verdict.state));
}

fn headline(state: State, tries: &[Try], grid: &Grid, blames: &[Blame]) -> String {
    let ports = |is_wanted: fn(State) -> bool| {
        grid.cells
            .iter()
            .filter(|cell| is_wanted(cell.verdict.state))
            .map(|cell| cell.port)
            .collect::<HashSet<_>>()
            .len()
    };
    let (connections, node_ports) = (text::count(tries.len(), "connection"), text::count(ports(|_| true), "NodePort"));
    let nodes = text::count(grid.nodes.len(), "node");
    match state {
        State::Ok => format!("no fault in {connections} from pods and {node_ports}, on {nodes}"),
        State::Unknown => {
            format!("no fault in {connections} from pods and {node_ports}, on {nodes}, but not all could be judged")
        }
        State::Warning | State::Critical => format!(
            "at fault: {}; {} of {connections} from pods and {} of {node_ports} failing",
            text::list(blames.iter().filter_map(Blame::name)),
            tries.iter().filter(|it| it.is_fault()).count(),
            ports(|state| state == State::Critical)
        ),
    }
}
