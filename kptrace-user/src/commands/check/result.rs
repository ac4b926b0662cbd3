//! What `check` says.

use std::collections::BTreeSet;

use client::check::plugin::{self, noun};
use kubernetes::Trouble;
use model::{
    check::{Endpoint, State, Verdict},
    net::Address,
    report::{Pod, Service},
    text,
};
use smol_str::SmolStr;

use crate::commands::ports::{self, Note, Protocol, Survey};

#[derive(Debug)]
pub struct PortResult {
    pub protocol: Protocol,
    pub port: u16,
    pub service: Option<Service>,
    pub is_cluster_ip: bool,
    /// The worst of those of its paths and endpoints.
    pub verdict: Verdict,
    pub paths: Vec<Path>,
    pub endpoints: Vec<Tried>,
    pub notes: Vec<Note>,
}

#[derive(Debug)]
pub struct Tried {
    pub endpoint: Endpoint,
    pub verdict: Verdict,
}

/// What a check has left out.
pub struct Gaps {
    pub protocol: Protocol,
    /// How many ports have another.
    pub other_protocols: usize,
    /// Why nothing was traced.
    pub untraced: Option<String>,
    /// The endpoints past the bounds, in words.
    pub untried: Option<String>,
    /// Those whose MTU could not be tested, in words.
    pub untested: Option<String>,
}

/// A port on one address.
#[derive(Debug)]
pub struct Path {
    pub destination: Address,
    pub is_traced: bool,
    pub dnat: Option<Address>,
    pub pod: Option<Pod>,
    /// Of the connection from the node itself.
    pub local: Verdict,
    /// Of a SYN from outside; `None` with `--local-only`.
    pub outside: Option<Verdict>,
}

#[derive(Debug)]
pub struct Checkup {
    pub state: State,
    pub summary: String,
    pub node: SmolStr,
    /// What could not be read or done, and limits the rest.
    pub limits: Vec<String>,
    /// The worst first.
    pub results: Vec<PortResult>,
}

impl Checkup {
    pub fn new(
        survey: &Survey,
        mut results: Vec<PortResult>,
        Gaps { protocol, other_protocols: skipped, untraced, untried, untested }: Gaps,
        is_local_only: bool,
    ) -> Self {
        results.sort_by_key(|result| (std::cmp::Reverse(result.verdict.state), result.port));
        let mut limits = survey.gaps.clone();
        if survey.cluster.catalog.is_none() && survey.cluster.trouble.is_none() {
            limits.push("without the API server, only the NodePorts that kube-proxy's rules have are checked".into());
        }
        limits
            .extend(untraced.map(|why| format!("the connections were not traced, so causes are less specific: {why}")));
        limits.extend(plugin::other_protocols(protocol, skipped, "NodePort"));
        limits.extend(untried.into_iter().chain(untested));
        limits.extend(ports::general_notes(survey).into_iter().filter(|_| results.is_empty()).map(|note| note.summary));
        let worst = results.first().map_or(State::Ok, |result| result.verdict.state);
        let mut summary = headline(protocol, &results, worst, is_local_only);
        // A NodePort whose rules are missing is known only to the API server.
        let blindness = match &survey.cluster.trouble {
            Some(Trouble::WrongCluster { .. }) => Some("the kubeconfig is another cluster's"),
            Some(Trouble::Unusable { .. }) => Some("the API server cannot be used"),
            Some(Trouble::NoEndpoints { .. }) | None => None,
        };
        let blindness = blindness.filter(|_| survey.cluster.catalog.is_none());
        summary.extend(blindness.map(|why| format!("; {why}, so a NodePort with no rules would go unseen")));
        let state = worst.max(if blindness.is_some() { State::Warning } else { State::Ok });
        Self { state, summary, node: survey.node.clone(), limits, results }
    }
}

fn headline(protocol: Protocol, results: &[PortResult], worst: State, is_local_only: bool) -> String {
    let all = text::count(results.len(), &noun(protocol, results.iter().any(|result| result.is_cluster_ip)));
    let scope = if is_local_only { " (from this node only)" } else { "" };
    let named: Vec<_> = results.iter().filter(|result| result.verdict.state == worst).collect();
    let name = |result: &&PortResult| {
        let code = result.verdict.cause.as_ref().map(|cause| cause.code.to_string());
        let failing =
            || result.endpoints.iter().filter(|it| it.verdict.state == State::Critical && !it.endpoint.is_stale);
        let pods: BTreeSet<_> = failing().filter_map(|it| Some(&it.endpoint.pod.as_ref()?.name.name)).collect();
        let is_one_of_several = pods.len() == 1 && failing().count() < result.endpoints.len();
        let pod = pods.first().filter(|_| is_one_of_several).map(|pod| format!("pod {pod}"));
        match code.into_iter().chain(pod).collect::<Vec<_>>().join(", ") {
            words if words.is_empty() => result.port.to_string(),
            words => format!("{} ({words})", result.port),
        }
    };
    let (count, names) = (named.len(), text::list(named.iter().map(name)));
    match worst {
        State::Ok if results.is_empty() => format!("there is no {} to check", noun(protocol, false)),
        State::Ok => format!("{all} checked{scope}, none failing"),
        State::Warning => format!("{count} of {all} with a warning{scope}: {names}"),
        State::Unknown => format!("{count} of {all} not judged{scope}: {names}. {}", named[0].verdict.summary),
        State::Critical => format!("{count} of {all} failing{scope}: {names}"),
    }
}
