//! Which of two faults is the cause.

use std::{sync::Arc, time::Duration};

use model::{
    event::Conntrack,
    facts::{
        Answer, Fact,
        cluster::{Role, ServicePort},
    },
    input::Input,
    report::{CauseCode, NoteCode, Report},
};

use super::Run;

fn change_service(run: &mut Run, change: impl Fn(&mut ServicePort)) {
    for answer in run.answers() {
        if let Answer::Services(lookup) = answer {
            Arc::make_mut(lookup).matches.iter_mut().for_each(&change);
        }
    }
}

/// The Service no longer lists the endpoint that the rules chose, and is read again a second later.
fn with_stale_rule(name: &str) -> Run {
    let mut run = Run::scenario(name);
    change_service(&mut run, |port| port.endpoints.iter_mut().flatten().for_each(|it| it.address.port += 1));
    let services = run.facts().find(|fact| matches!(fact.answer, Some(Answer::Services(_)))).unwrap().clone();
    let read_at = services.read_at + Duration::from_secs(1);
    run.inputs.extend([Input::Fact(Fact { read_at, ..services }), Input::Tick(read_at)]);
    run
}

fn other_fault(report: &Report) -> Option<&str> {
    report.notes.iter().find(|note| note.code == NoteCode::OtherFault).map(|note| note.summary.as_str())
}

#[test]
fn a_wrong_endpoint_is_no_cause_of_a_drop_that_any_endpoint_would_meet() {
    let report = with_stale_rule("silent-master").report();
    assert_eq!(report.cause.as_ref().unwrap().code, CauseCode::FirewallDrop);
    assert!(other_fault(&report).unwrap().contains("stale-rule"));
}

#[test]
fn a_wrong_endpoint_is_the_cause_of_what_follows_from_it() {
    for name in ["no-reply", "target-port-closed", "healthy"] {
        let report = with_stale_rule(name).report();
        assert_eq!((report.cause.as_ref().unwrap().code, other_fault(&report)), (CauseCode::StaleRule, None), "{name}");
    }
}

#[test]
fn an_endpoint_that_went_after_the_packet_is_no_fault() {
    let mut run = with_stale_rule("healthy");
    let last_event = run.events().last().unwrap().time;
    change_service(&mut run, |port| port.changed_at = Some(last_event + Duration::from_millis(1)));
    let report = run.report();
    assert!(report.cause.is_none() && other_fault(&report).is_none(), "{report:?}");
}

/// As a node-local DNS cache does: it takes the ClusterIP for itself, and exempts it from conntrack.
#[test]
fn an_oddity_on_the_way_to_the_right_server_is_a_note() {
    let mut run = Run::scenario("port-taken");
    run.events().for_each(|event| event.conntrack = Conntrack::Untracked);
    assert_eq!(run.cause().code, CauseCode::Untracked);
    change_service(&mut run, |port| port.role = Role::ClusterIp);
    let report = run.report();
    assert!(report.cause.is_none() && other_fault(&report).unwrap().contains("untracked"), "{report:?}");
}
