use model::net::{Hook, Mark};

use super::*;

#[test]
fn each_endpoint_is_a_branch_with_its_share() {
    let dump = parse(NODE);
    let branches = travel(&dump, syn(WEB));
    let endpoints: Vec<_> = branches.iter().map(|branch| branch.packet.destination.address().unwrap()).collect();
    assert_eq!(endpoints, ["10.244.0.5:8080", "10.244.1.5:8080", "10.244.2.5:8080"].map(address));
    for branch in &branches {
        assert_eq!((branch.outcome, branch.hook), (Outcome::Passed, Hook::Postrouting));
        assert_eq!((branch.packet.mark.exact(), branch.assumptions.len()), (Some(Mark(0)), 0));
        assert!((branch.probability - 1.0 / 3.0).abs() < 1e-6);
        assert!(matches!(branch.steps.last().unwrap().effect, Effect::Snat(_)));
    }
}

#[test]
fn a_branch_keeps_the_rules_that_matched_in_order() {
    let dump = parse(NODE);
    let [branch] = &travel(&dump, syn(LOCAL))[..] else { panic!("a rate limit on logging made branches") };
    let expected = [
        "nat/PREROUTING/1",
        "nat/KUBE-SERVICES/2",
        "nat/KUBE-NODEPORTS/3",
        "nat/KUBE-SEP-A/2",
        "filter/FORWARD/1",
        "filter/DOCKER-USER/1",
        "filter/FORWARD/2",
        "filter/FORWARD/6",
        "filter/FORWARD/policy",
    ];
    assert_eq!(branch.steps.iter().map(|step| place(step.rule)).collect::<Vec<_>>(), expected);
    assert_eq!((branch.outcome, branch.assumptions.len()), (Outcome::Dropped, 0));
}

#[test]
fn an_untranslated_syn_goes_to_input() {
    let dump = parse(NODE);
    assert_eq!(endings(&travel(&dump, syn(22))), ["Passed"]);
    assert_eq!(endings(&travel(&dump, syn(31002))), ["Rejected filter/KUBE-EXTERNAL-SERVICES/1"]);
    assert_eq!(endings(&travel(&dump, syn(31003))), ["Dropped filter/KUBE-FIREWALL/2"]);
}

#[test]
fn a_port_may_follow_the_target() {
    let dump = node_with("-A INPUT -p tcp -j DROP --dport 23");
    assert_eq!([22, 23].map(|port| endings(&travel(&dump, syn(port))).concat()), ["Passed", "Dropped filter/INPUT/1"]);
}

#[test]
fn an_undecided_match_gives_both_ways_and_says_what_each_assumes() {
    let dump = node_with("-A INPUT -p tcp -m geoip --source-country AQ -j DROP");
    let branches = travel(&dump, syn(22));
    assert_eq!(endings(&branches), ["Dropped filter/INPUT/1", "Passed"]);
    for (branch, expected) in branches.iter().zip([true, false]) {
        let [Assumption::Rule { questions, matches, .. }] = &branch.assumptions[..] else { panic!("{branch:?}") };
        assert_eq!((questions[0].to_string().as_str(), *matches), ("-m geoip", expected));
    }
}

#[test]
fn a_branch_never_assumes_two_answers_to_one_question() {
    let dump = node_with("-A INPUT -i eth1 -j ACCEPT\n-A INPUT ! -i eth1 -j ACCEPT\n-A INPUT -j DROP");
    assert_eq!(endings(&travel(&dump, Packet { input: Device::UNKNOWN, ..syn(22) })), ["Passed", "Passed"]);
}

#[test]
fn an_unknown_device_may_still_be_unlike_some() {
    let dump = node_with("-A INPUT -i cali+ -j DROP\n-A INPUT -i lo -j DROP");
    let packet = Packet { input: Device::unlike(&["lo", "cali"]), ..syn(22) };
    assert_eq!(endings(&travel(&dump, packet)), ["Passed"]);
}

#[test]
fn an_unknown_route_gives_both_input_and_forward() {
    let dump = parse(NODE);
    let branches = traverse(&dump, syn(LOCAL), |_| Route::Unknown(Device::Named("cni0".into())));
    let ways: Vec<_> = branches.iter().map(|branch| (branch.hook, &branch.assumptions[..])).collect();
    assert_eq!(ways, [(Hook::Forward, &[Assumption::Local(false)][..]), (Hook::Input, &[Assumption::Local(true)])]);
}

#[test]
fn a_target_that_a_program_decides_ends_the_branch() {
    let dump = node_with("-A INPUT -j NFQUEUE --queue-num 1");
    assert_eq!(endings(&travel(&dump, syn(22))), ["Unknown(Target) filter/INPUT/1"]);
}

#[test]
fn rules_that_are_not_shown_are_not_taken_to_be_absent() {
    let missing = |text: &str| {
        let dump = parse(text);
        let [branch] = &travel(&dump, syn(WEB))[..] else { panic!("not one branch") };
        assert_eq!(branch.outcome, Outcome::Unknown(Obstacle::MissingRules));
        branch.table.to_owned()
    };
    for cut in ["-A DOCKER-USER", "-A KUBE-SEP-B"] {
        assert_eq!(missing(&NODE[..NODE.find(cut).unwrap()]), "nat");
    }
    assert_eq!(missing("-A PREROUTING -j KUBE-MARK-MASQ"), "nat");
    assert_eq!(missing("# Table `filter' is incompatible, use 'nft' tool."), "filter");
}

#[test]
fn a_loop_ends_at_the_limit() {
    let dump = node_with("-A KUBE-FIREWALL -g KUBE-FIREWALL");
    assert_eq!(endings(&travel(&dump, syn(22))), ["Unknown(Limit)"]);
}

#[test]
fn branches_are_bounded() {
    let rule = |bit| format!("-A INPUT -m statistic --mode random --probability 0.5 -j MARK --or-mark {}", 1 << bit);
    let dump = node_with(&(0..14).map(rule).collect::<Vec<_>>().join("\n"));
    let branches = travel(&dump, syn(22));
    assert_eq!(branches.len(), walk::MAX_BRANCHES);
    assert!(branches.iter().any(|branch| branch.outcome == Outcome::Unknown(Obstacle::Limit)));
    assert!((branches.iter().map(|branch| branch.probability).sum::<f64>() - 1.0).abs() < 1e-9);
}
