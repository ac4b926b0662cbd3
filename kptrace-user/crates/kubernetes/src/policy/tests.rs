use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn pod(name: &str) -> Pod {
    let name: ObjectName = name.parse().unwrap();
    let labels = [("app", name.name.as_str()), ("pod-template-hash", "1")].map(|(key, it)| (key.into(), it.into()));
    Pod { name, labels: labels.into(), ports: vec![(Some("sql".into()), 5432)], ..Pod::default() }
}

/// Each selects the pods with its `app`, in the namespace shop.
fn policies(specs: &[(&str, &str, Value)]) -> Policies {
    let policy = |(number, (app, kind, rules)): (usize, &(&str, &str, Value))| {
        let spec =
            json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": [kind], kind.to_lowercase(): rules});
        serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": format!("p{number}")}, "spec": spec}))
    };
    let namespaces = ["shop", "other"].map(|name| (name.into(), [("team".into(), name.into())].into()));
    Policies::new(specs.iter().enumerate().map(policy).collect::<Result<_, _>>().unwrap(), Some(namespaces.into()))
}

/// From 10.0.1.2 to port 5432 of shop/db, at 10.0.2.2.
fn with_connection<T>(client: &str, work: impl FnOnce(&Connection) -> T) -> T {
    let (client, server) = (pod(client), pod("shop/db"));
    let party = |pod, node| Party { ip: [10, 0, node, 2].into(), pod: Some(pod) };
    work(&Connection { protocol: Protocol::Tcp, client: party(&client, 1), server: party(&server, 2), port: 5432 })
}

fn ingress_rules() -> Vec<(Value, &'static str, &'static str)> {
    let (front, team) = (json!({"matchLabels": {"app": "front"}}), json!({"matchLabels": {"team": "other"}}));
    let allows = "allows this connection";
    vec![
        (json!([]), "shop/front", "has no ingress rule"),
        (json!([{}]), "other/front", allows),
        (json!([{"from": [{"podSelector": front}]}]), "shop/front", allows),
        (json!([{"from": [{"podSelector": front}]}]), "other/front", "only from pods with app=front in shop"),
        (json!([{"from": [{"podSelector": front, "namespaceSelector": team}]}]), "other/front", allows),
        (json!([{"from": [{"podSelector": front, "namespaceSelector": team}]}]), "other/api", "which has app=api"),
        (json!([{"from": [{"podSelector": front}, {"namespaceSelector": team}]}]), "other/api", allows),
        (json!([{"ports": [{"port": 80}]}]), "shop/front", "only on TCP 80, not on TCP 5432"),
        (json!([{"ports": [{"port": 5432, "protocol": "UDP"}]}]), "shop/front", "only on UDP 5432"),
        (json!([{"ports": [{"port": 5000, "endPort": 5432}]}]), "shop/front", allows),
        (json!([{"ports": [{"port": "sql"}]}]), "shop/front", allows),
        (json!([{"ports": [{"port": "web"}]}]), "shop/front", "port named web"),
        (json!([{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}]), "shop/front", allows),
        (
            json!([{"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.1.0/24"]}}]}]),
            "shop/front",
            "but 10.0.1.0/24",
        ),
        (
            json!([{"from": [{"podSelector": front}], "ports": [{"port": 80}]}]),
            "shop/api",
            "no rule for TCP 5432, nor from",
        ),
    ]
}

#[test]
fn each_policy_says_what_it_lacks() {
    for (rules, client, expected) in ingress_rules() {
        let policies = policies(&[("db", "Ingress", rules.clone()), ("cache", "Ingress", json!([]))]);
        with_connection(client, |connection| {
            let said = policies.explain(connection);
            assert!(said.len() == 2 && said[1].contains(expected), "{rules}: {said:?}");
            assert_eq!(policies.deny(connection), !expected.starts_with("allows"), "{rules}");
        });
    }
}

#[test]
fn the_fix_is_for_the_end_that_denies() {
    let policies =
        policies(&[("front", "Egress", json!([])), ("db", "Ingress", json!([])), ("db", "Ingress", json!([{}]))]);
    assert_eq!(
        with_connection("shop/front", |connection| policies.fix(connection)).unwrap(),
        "In a NetworkPolicy that selects pod front, add an egress rule for TCP 5432 to the pods with app=db in the namespace shop."
    );
}

#[test]
fn labels_that_could_not_be_read_neither_allow_nor_deny() {
    let rules = json!([{"from": [{"namespaceSelector": {"matchLabels": {"team": "other"}}}]}]);
    let policies = Policies { namespaces: None, ..policies(&[("db", "Ingress", rules)]) };
    with_connection("other/front", |connection| assert!(!policies.allow(connection) && !policies.deny(connection)));
}

proptest! {
    #![proptest_config(model::testing::seeded())]

    #[test]
    fn policies_only_add_to_each_other(chosen in prop::sample::subsequence(ingress_rules(), 1..4)) {
        let specs: Vec<_> = chosen.iter().map(|(rules, ..)| ("db", "Ingress", rules.clone())).collect();
        let allows = |specs: &[_]| with_connection(chosen[0].1, |connection| policies(specs).allow(connection));
        prop_assert_eq!(allows(&specs), specs.chunks(1).any(allows));
    }
}
