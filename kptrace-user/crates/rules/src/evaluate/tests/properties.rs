use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

const MATCHES: &[&str] = &[
    "",
    "-i eth0",
    "! -i eth+",
    "! -s 203.0.113.0/24",
    "-s 203.0.113.9 -i eth0",
    "-p tcp ! --sport 1:1023",
    "-m mark --mark 0x1/0x1",
    "-m mark ! --mark 0x0",
    "-m connmark --mark 0x1/0x1",
    "-m conntrack --ctstate NEW",
    "-m addrtype --src-type LOCAL",
    "-m physdev ! --physdev-is-in",
];
const CHANCES: &[&str] = &["", "-m statistic --probability 0.3", "-m statistic ! --every 4"];
const TARGETS: &[&str] = &[
    "-j ACCEPT",
    "-j DROP",
    "-j RETURN",
    "-j inner",
    "-g inner",
    "-j MARK --xor-mark 0x1",
    "-j CONNMARK --save-mark",
    "-j CONNMARK --restore-mark",
];

/// The inner chain does not jump, so there are no loops.
fn rules(matches: impl Strategy<Value = &'static str>) -> impl Strategy<Value = String> {
    vec((any::<bool>(), matches, select(TARGETS)), 0..12).prop_map(|rules| {
        let lines = rules.into_iter().map(|(is_inner, matches, target)| {
            format!(
                "-A {} {matches} {target}\n",
                if is_inner && !target.ends_with("inner") { "inner" } else { "INPUT" }
            )
        });
        format!("*filter\n:INPUT DROP\n:inner -\n{}COMMIT\n", lines.collect::<String>())
    })
}

proptest! {
    #![proptest_config(model::testing::seeded())]

    #[test]
    fn knowing_less_never_loses_the_true_ending(text in rules(select(MATCHES))) {
        let dump = parse(&text);
        let known = endings(&travel(&dump, syn(22)));
        let vague = Packet::new(Family::Ipv4, Kind::Syn, End::UNKNOWN, syn(22).destination);
        prop_assert_eq!(known.len(), 1);
        prop_assert!(endings(&travel(&dump, vague)).contains(&known[0]));
    }

    #[test]
    fn chances_add_up_to_one(text in rules(select(CHANCES))) {
        let total: f64 = travel(&parse(&text), syn(22)).iter().map(|branch| branch.probability).sum();
        prop_assert!((total - 1.0).abs() < 1e-9);
    }

    #[test]
    fn a_garbled_rule_still_gives_a_branch(
        words in vec((select(NODE.split_whitespace().collect::<Vec<_>>()), "[ !,:/é-]{0,2}"), 0..10),
    ) {
        let rule: String = words.iter().map(|(word, noise)| format!("{}{noise} ", word.replace('"', ""))).collect();
        prop_assert!(!travel(&node_with(&format!("-A KUBE-SVC-WEB {rule}")), syn(WEB)).is_empty(), "{}", rule);
    }
}
