//! With fewer facts kptrace may say less, and never more.

use std::collections::BTreeMap;

use model::{
    facts::{Query, Topic},
    net::Namespace,
    report::{Cause, CauseCode::*, Certainty, Report, Scope},
};
use proptest::prelude::*;

use super::{Run, words};

fn queries(run: &Run) -> Vec<Query> {
    let mut queries = Vec::new();
    for fact in run.clone().facts().filter(|fact| fact.answer.is_some()) {
        if !queries.contains(&fact.query) {
            queries.push(fact.query.clone());
        }
    }
    queries
}

/// What is wrong with the cause that is given without these facts.
fn overclaim(run: &Run, whole: Option<&Cause>, lost: &[&Query]) -> Option<String> {
    let mut run = run.clone();
    run.facts().filter(|fact| lost.contains(&&fact.query)).for_each(|fact| fact.answer = None);
    // Without the facts that show a failure, a `connect()` or a pod's own drop is not reported at all.
    let (report, node) = (recording::sample::closed(&run.play(|_| {})).pop()?, run.start.namespace);
    let cause = report.cause.clone()?;
    let was_as_sure = whole.is_some_and(|whole| (whole.code, whole.certainty) == (cause.code, Certainty::Observed));
    let problem = match whole {
        None => "a cause where there was none",
        _ if cause.certainty == Certainty::Observed && !was_as_sure => "more certain",
        Some(whole)
            if lost
                .iter()
                .any(|query| is_about(query, &report, node) && claims_absence(&cause, whole, &query.topic)) =>
        {
            "an absence that rests on nothing"
        }
        _ => return None,
    };
    Some(format!(
        "{problem} without {:?}: {} {}",
        lost.iter().map(|it| &it.topic).collect::<Vec<_>>(),
        cause.code,
        cause.summary
    ))
}

/// Whether the fact is about the attempt's own destination, route or server.
fn is_about(query: &Query, report: &Report, node: Namespace) -> bool {
    match query.topic {
        Topic::Proxy(address) => address == report.destination,
        Topic::Routing(ip) => {
            query.namespace == node
                && ip == report.dnat.unwrap_or(report.destination).ip
                && !report.path.iter().any(|step| step.scope == Scope::Pod)
        }
        Topic::Listeners(()) => (query.namespace == node) == report.path.iter().all(|step| step.scope == Scope::Node),
        _ => true,
    }
}

/// Whether it says that something is absent, which only the fact that was lost could show.
fn claims_absence(cause: &Cause, whole: &Cause, lost: &Topic) -> bool {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words(cause).contains(phrase));
    let is_new = |codes: &[_]| cause.code != whole.code && codes.contains(&cause.code);
    // Nothing listens there either, which the sockets show.
    let is_closed_too =
        [DuplicateAddress, EndpointTerminating, StaleConntrack].contains(&whole.code) && *lost != Topic::Listeners(());
    !is_closed_too && is_new(&[TargetPortClosed, NoRoute, NoEndpoints, NoLocalEndpoints])
        || match lost {
            Topic::Listeners(()) => says(&["nothing there listens", "no socket listens", "listens on no"]),
            Topic::Routing(_) => says(&["no route to", "Add a route"]),
            Topic::Sysctl(_) => says(&["is not loaded, so"]),
            Topic::Services(_) => says(&["No Service uses", "No Service has"]),
            Topic::Proxy(_) => says(&["rules of kube-proxy's at all", "rules have nothing for", "nothing on the"]),
            Topic::Balancing(_) => says(&["no virtual service", "no server"]),
            Topic::SelectedPods(_) => says(&["matches no pod"]),
            _ => false,
        }
}

#[test]
fn no_single_unreadable_fact_makes_a_cause_claim_more() {
    let (mut problems, mut tried) = (Vec::new(), 0);
    for (name, run) in Run::all() {
        let whole = run.report();
        for query in queries(&run) {
            tried += 1;
            problems
                .extend(overclaim(&run, whole.cause.as_ref(), &[&query]).map(|problem| format!("{name}: {problem}")));
        }
    }
    assert!(problems.is_empty() && tried > 5000, "{} of {tried}:\n{}", problems.len(), problems.join("\n"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, ..model::testing::seeded() })]

    #[test]
    fn nor_do_several_together(recording: prop::sample::Index, are_lost: [bool; 32]) {
        let names: Vec<_> = recording::sample::SCENARIOS.keys().filter(|name| name.ends_with(".kpt")).collect();
        let name = recording.get(&names);
        let run = Run::of(name);
        let queries = queries(&run);
        let lost: Vec<_> = queries.iter().zip(are_lost).filter_map(|(query, is_lost)| is_lost.then_some(query)).collect();
        prop_assert_eq!(overclaim(&run, run.report().cause.as_ref(), &lost), None, "{}", name);
    }
}

/// A replay waits for an answer only in a recording of its own edition, so a new question needs a new edition.
#[test]
fn the_questions_are_those_of_this_edition() {
    let mut counts = BTreeMap::<String, usize>::new();
    for (_, run) in Run::all() {
        let mut asked = Vec::new();
        run.play(|need| asked.extend((!asked.contains(&need.query)).then(|| need.query.clone())));
        for query in asked {
            *counts.entry(format!("{:?}", query.topic).split('(').next().unwrap().into()).or_default() += 1;
        }
    }
    insta::assert_debug_snapshot!(format!("questions_of_edition_{}", crate::QUESTIONS), counts);
}
