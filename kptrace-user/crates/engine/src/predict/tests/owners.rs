//! What a drop means, and how it is fixed, under firewalls that the lab does not run.

use super::*;

/// Of the healthy node, with more rules in iptables' filter table, and more tables.
fn cause(chains: &[&str], rules: &str, tables: &str) -> Cause {
    let chains: String = chains.iter().map(|chain| format!(":{chain} - [0:0]\n")).collect();
    let dump = dump("healthy");
    let (head, tail) = dump.split_at(dump.find("*filter").unwrap());
    let first = tail.find("\n[").or(tail.find("\n-A")).unwrap() + 1;
    let text = format!("{head}{}{chains}{rules}\n{}{tables}", &tail[..first], &tail[first..]);
    only_cause(predict(&text, Syn { from: Some([192, 168, 50, 100].into()), ..SYN }, None)).unwrap()
}

#[test]
fn only_a_policys_drop_in_calicos_chains_is_a_network_policy() {
    for (chain, comment, is_policy, advice) in [
        ("cali-pi-_U7WUiLyTu5Vc3j6v19t", "cali:Ab3", true, "networkpolicies"),
        ("cali-pri-kns.shop", "cali:Ab3", true, "networkpolicies"),
        ("cali-tw-cali4f2a91c07be", "Drop if no profiles matched", true, "networkpolicies"),
        ("cali-tw-cali4f2a91c07be", "Endpoint admin disabled", false, "calico-node"),
        ("cali-to-wl-dispatch", "Unknown interface", false, "calico-node"),
        ("cali-FORWARD", "cali:Ab3", false, "Calico rewrites its chains"),
    ] {
        let rules = format!("-A FORWARD -j {chain}\n-A {chain} -m comment --comment \"{comment}\" -j DROP");
        let cause = cause(&[chain], &rules, "");
        assert_eq!(cause.code == CauseCode::NetworkPolicy, is_policy, "{chain}: {cause:?}");
        assert!(cause.fix.summary.contains(advice) && cause.fix.command.is_none(), "{chain}: {cause:?}");
    }
}

/// From 2.0, one chain dispatches to zones and policies. From 2.2, nft may not change the table.
#[test]
fn a_newer_firewalld_is_told_the_zone_or_policy_that_decided() {
    let table = |policy: &str| {
        format!(
            r#"table inet firewalld {{ # progname firewalld
                flags owner,persist
                chain filter_FORWARD {{
                    type filter hook forward priority filter + 10; policy accept;
                    jump filter_FORWARD_POLICIES
                    reject with icmpx admin-prohibited
                }}
                chain filter_FORWARD_POLICIES {{
                    jump filter_FWD_policy_edge
                    jump filter_FWD_external
                    reject with icmpx admin-prohibited
                }}
                chain filter_FWD_policy_edge {{
                    {policy}
                }}
                chain filter_FWD_external {{
                }}
            }}
            "#
        )
    };
    for (policy, decider, flag) in [("", "zone external", "--new-policy"), ("drop", "policy edge", "--policy=edge")] {
        let fix = cause(&[], "", &table(policy)).fix;
        let command = fix.command.as_deref().unwrap_or_default();
        assert!(
            fix.summary.contains(decider) && command.starts_with("firewall-cmd") && command.contains(flag),
            "{fix:?}"
        );
    }
}

#[test]
fn no_accept_goes_into_docker_user_ahead_of_network_policies() {
    let chains = ["DOCKER-USER", "DOCKER", "KUBE-ROUTER-FORWARD"];
    for (later, is_in_user_chain) in [("", true), ("-A FORWARD -j KUBE-ROUTER-FORWARD\n", false)] {
        let rules = format!("-A FORWARD -j DOCKER-USER\n{later}-A FORWARD -j DOCKER\n-A DOCKER -j DROP");
        let fix = cause(&chains, &rules, "").fix;
        assert_eq!(fix.command.as_deref().is_some_and(|it| it.contains("DOCKER-USER")), is_in_user_chain, "{fix:?}");
    }
}
