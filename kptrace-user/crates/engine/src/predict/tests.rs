//! Predictions from the rule dumps of real scenarios.

mod owners;

use std::net::IpAddr;

use model::{
    facts::{Answer, Topic},
    input::Input,
    net::Family,
    net::Protocol,
    report::{Cause, CauseCode, Certainty, Report},
    time::{Clock, Moment},
};
use recording::sample::{self, SCENARIOS};

use super::{Doubt, Node, NodeRules, Outside, Prediction, Syn};

const NODE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 168, 50, 11));
const SYN: Syn = Syn { port: 30465, family: Family::Ipv4, from: None, to: Some(NODE) };

fn dump(scenario: &str) -> &'static str {
    &SCENARIOS[&format!("{scenario}/iptables-nft/default.save")]
}

/// `facts` is a scenario whose recording gives the facts of a live node. Without one, the rules are a mere dump.
fn predict(rules: &str, syn: Syn, facts: Option<&str>) -> Prediction {
    let inputs =
        facts.map(|name| sample::inputs(&SCENARIOS[&format!("{name}/iptables-nft/default.kpt")]).1).unwrap_or_default();
    let look_up = move |topic: &Topic| -> Option<Answer> {
        inputs.iter().rev().find_map(|input| match input {
            Input::Fact(fact) if fact.query.topic == *topic => fact.answer.clone(),
            _ => None,
        })
    };
    let (dump, clock) = (rules::parse(rules).unwrap(), Clock { moment: Moment(1 << 60), wall: Default::default() });
    let Some(Answer::Links(links)) = look_up(&Topic::Links(())) else {
        return Outside::saved(Protocol::Tcp, dump, clock, Box::new(move |query| look_up(&query.topic)))
            .predict_syn(syn);
    };
    let (dump, links) = (dump.into(), links.to_vec());
    let node = Node { name: "master1".into(), links, listeners: Vec::new(), virtual_services: Vec::new() };
    Outside::live(
        Protocol::Tcp,
        Family::BOTH.map(|family| NodeRules::saved(&dump, Protocol::Tcp, family)),
        node,
        clock,
        Box::new(move |query| look_up(&query.topic)),
    )
    .predict_syn(syn)
}

fn only_cause(prediction: Prediction) -> Option<Cause> {
    let paths = match prediction {
        Prediction::Judged(paths) => paths,
        Prediction::CannotJudge { reason, possible } => panic!("{reason}: {:?}", possible[0].assumptions),
    };
    let [only] = &paths[..] else { panic!("{paths:?}") };
    only.report.cause.clone()
}

fn traced(scenario: &str) -> Report {
    let records = sample::replay(SCENARIOS[&format!("{scenario}/iptables-nft/default.kpt")].as_str()).unwrap();
    Report::clone(&sample::closed(&records)[0])
}

#[test]
fn a_prediction_has_the_cause_and_the_fix_of_the_trace() {
    let scenarios = "silent-master firewall-drop-before-dnat firewall-reject \
                     firewall-drop-in-sub-chain foreign-dnat-docker near-miss-jump-comes-later near-miss-chain-flushed near-miss-mark-overwritten \
                     network-policy-kube-router no-endpoints-not-ready no-endpoints-selector no-local-endpoints \
                     no-local-endpoints-wrong-node-name rules-missing rules-missing-for-new-service stale-rule-pod-replaced untracked";
    for scenario in scenarios.split(' ') {
        let Report { client, destination, cause, .. } = traced(scenario);
        let syn = Syn { port: destination.port, from: Some(client.ip), to: Some(destination.ip), ..SYN };
        let (predicted, traced) =
            (only_cause(predict(dump(scenario), syn, Some(scenario))).expect(scenario), cause.unwrap());
        assert_eq!(
            (predicted.code, format!("{:?}", predicted.fix)),
            (traced.code, format!("{:?}", traced.fix)),
            "{scenario}"
        );
        assert_eq!(predicted.certainty, Certainty::Inferred);
    }
}

#[test]
fn a_healthy_node_gets_no_cause() {
    for scenario in ["healthy", "look-alike-drop-of-node-port", "look-alike-forward-policy"] {
        assert!(only_cause(predict(dump(scenario), SYN, Some(scenario))).is_none(), "{scenario}");
    }
}

#[test]
fn notrack_comes_before_the_lack_of_endpoints_and_both_are_told() {
    let raw = "*raw\n:PREROUTING ACCEPT [0:0]\n-A PREROUTING -p tcp --dport 30465 -j CT --notrack\nCOMMIT\n";
    let cause = only_cause(predict(&format!("{raw}{}", dump("no-endpoints-selector")), SYN, None)).unwrap();
    assert_eq!(cause.code, CauseCode::Untracked);
    assert!(cause.evidence.concat().contains("no ready endpoint"));
}

#[test]
fn a_suggested_accept_is_for_this_service_alone() {
    let command =
        |to| only_cause(predict(dump("firewall-reject"), Syn { to, ..SYN }, None)).unwrap().fix.command.unwrap();
    assert!(command(Some(NODE)).contains("--ctorigdst 192.168.50.11 --ctorigdstport 30465"));
    assert!(command(None).contains("--ctstate DNAT --ctorigdstport 30465"));
}

#[test]
fn a_prediction_claims_to_have_seen_nothing_and_shows_no_unknown_address() {
    let mut causes = 0;
    for (name, rules) in SCENARIOS.iter().filter(|(name, _)| name.ends_with("iptables-legacy/iptables.save")) {
        let (Prediction::Judged(paths) | Prediction::CannotJudge { possible: paths, .. }) =
            predict(rules, Syn { to: None, ..SYN }, None);
        for cause in paths.into_iter().filter_map(|path| path.report.cause) {
            causes += 1;
            let words = format!("{cause:?}");
            assert!(
                !["0.0.0.0", "The kernel freed", "was seen", "counter"].iter().any(|it| words.contains(it)),
                "{name}: {words}"
            );
        }
    }
    assert!(causes > 20);
}

#[test]
fn a_match_that_cannot_be_decided_is_a_doubt() {
    let prediction = predict(dump("firewall-drop-by-source"), SYN, None);
    assert!(
        matches!(prediction, Prediction::CannotJudge { reason: Doubt::Undecided(_), possible } if possible.len() > 1)
    );
}
