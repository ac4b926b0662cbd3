//! What `why` says, with the few things to mend behind the connections that failed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use model::{
    check::{State, Verdict},
    culprit::{self, Culprit, Failure},
    report::{Certainty, Fix, Report},
};
use smol_str::SmolStr;

use super::judge::Try;
use crate::check::grid::{Absent, Grid};

pub struct Answer {
    pub state: State,
    pub summary: String,
    pub tries: Vec<Try>,
    /// The worst first.
    pub blames: Vec<Blame>,
    /// Those that were traced.
    pub nodes: Vec<SmolStr>,
    pub absent: Vec<Absent>,
    pub limits: Vec<String>,
    /// A sweep's check of the NodePorts.
    pub node_ports: Option<Grid>,
}

pub struct Blame {
    /// `None` if no connection could be tried, as when a name does not resolve.
    pub culprit: Option<Culprit>,
    pub verdict: Verdict,
    pub fix: Fix,
    /// One for each of its other causes.
    pub others: Vec<Verdict>,
    /// The attempt that tells it best.
    pub report: Option<Arc<Report>>,
    pub policies: Vec<String>,
}

impl Answer {
    pub fn new(state: State, summary: String) -> Self {
        let (tries, blames, nodes, absent, limits, node_ports) = Default::default();
        Self { state, summary, tries, blames, nodes, absent, limits, node_ports }
    }
}

impl Blame {
    pub fn untried(culprit: Option<Culprit>, verdict: Verdict, fix: Fix) -> Self {
        Self { culprit, verdict, fix, others: Vec::new(), report: None, policies: Vec::new() }
    }

    /// "master3 (firewall-drop)".
    pub fn name(&self) -> Option<String> {
        let code = self.verdict.cause.as_ref().map(|cause| format!(" ({})", cause.code));
        Some(format!("{}{}", self.culprit.as_ref()?, code.unwrap_or_default()))
    }
}

/// The worst first.
pub fn blames(tries: &[Try]) -> Vec<Blame> {
    let service = |it: &Try| it.plan.service.as_ref().map(|service| service.name.clone());
    let failure = |it: &Try| {
        let culprit = it.verdict.cause.as_ref().and_then(|cause| cause.culprit.clone());
        Failure {
            culprit: culprit.unwrap_or_else(|| Culprit::Untraced(it.server_peer())),
            code: it.code(),
            service: service(it),
        }
    };
    let answered = tries.iter().filter(|it| it.verdict.state == State::Ok);
    let answers: Vec<_> =
        answered.map(|it| culprit::Answer { server: it.server_peer(), service: service(it) }).collect();
    let faults = || tries.iter().filter(|it| it.is_fault());
    // Several clients that fail in themselves say nothing of the Service that they asked for.
    let failure = |it: &Try| match failure(it) {
        Failure { culprit: Culprit::Pod(pod), code, .. } if pod != it.server_peer() => {
            Failure { culprit: Culprit::Pod(pod), code, service: None }
        }
        failure => failure,
    };
    let (shared, mut groups) = (culprit::shared(faults().map(failure), &answers), BTreeMap::<_, Vec<&Try>>::new());
    faults().for_each(|it| groups.entry(&shared[&failure(it)]).or_default().push(it));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, tries)| Reverse((tries.iter().map(|it| it.verdict.state).max(), tries.len())));
    groups.into_iter().filter_map(|(culprit, tries)| blame(culprit, tries)).collect()
}

fn blame(culprit: &Culprit, mut tries: Vec<&Try>) -> Option<Blame> {
    // What was seen at the culprit tells more than what only vanished on the way there.
    tries.sort_by_key(|it| {
        let cause = it.verdict.cause.as_ref();
        let told = cause.map(|cause| {
            (!matches!(cause.culprit, Some(Culprit::Untraced(_))), cause.certainty == Certainty::Observed)
        });
        Reverse((it.verdict.state, told, !it.policies.is_empty(), it.plan.endpoint.is_none()))
    });
    let mut codes = BTreeSet::new();
    tries.retain(|it| codes.insert(it.code()));
    let (best, others) = tries.split_first()?;
    let fix = best.verdict.cause.as_ref().map(|cause| culprit.fix(cause));
    Some(Blame {
        culprit: Some(culprit.clone()),
        verdict: best.verdict.clone(),
        fix: fix.unwrap_or_else(|| Fix::new("No trace shows why. Run this again, with an agent on every node.")),
        others: others.iter().filter(|it| it.code().is_some()).map(|it| it.verdict.clone()).collect(),
        report: best.report.clone().filter(|_| !best.is_stale()),
        policies: best.policies.clone(),
    })
}
