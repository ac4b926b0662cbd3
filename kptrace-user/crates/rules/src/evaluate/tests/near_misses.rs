use model::facts::evaluation::NearMiss;

use super::*;
use crate::owner::kube_proxy::near_miss;

fn miss(dump: &Ruleset, port: u16) -> Option<String> {
    Some(match near_miss(dump, &travel(dump, syn(port))[0])? {
        NearMiss::NotReached { jump } => format!("not reached {:?}", jump.map(place)),
        NearMiss::ComesAfter { jump } => format!("after, at {}", place(jump)),
        NearMiss::MarkNeverSet { accept, mark } => format!("{} needs {mark}", place(accept)),
        NearMiss::MarkOverwritten { mark, by, .. } => format!("{mark} lost at {:?}", by.map(place)),
        NearMiss::Empty => "empty".into(),
        NearMiss::MarkMissing { .. } => "mark missing".into(),
    })
}

#[test]
fn the_jump_is_missing() {
    assert_eq!(miss(&node_without("-j KUBE-FORWARD"), WEB).unwrap(), "not reached None");
}

#[test]
fn the_jump_is_there_but_not_taken() {
    let expected = r#"not reached Some("filter/FORWARD/2")"#;
    assert_eq!(miss(&parse(&NODE.replace("-j KUBE-FORWARD", "-i eth1 -j KUBE-FORWARD")), WEB).unwrap(), expected);
    assert_eq!(miss(&parse(&NODE.replace("-j DOCKER-USER", "-g DOCKER-USER")), WEB).unwrap(), expected);
}

#[test]
fn the_jump_comes_after_the_drop() {
    assert_eq!(miss(&node_with("-A FORWARD -j REJECT"), WEB).unwrap(), "after, at filter/FORWARD/3");
    assert_eq!(miss(&node_with("-A DOCKER-USER -i eth0 -j DROP"), WEB).unwrap(), "after, at filter/FORWARD/2");
}

#[test]
fn traffic_policy_local_sets_no_mark() {
    assert_eq!(miss(&parse(NODE), LOCAL).unwrap(), "filter/KUBE-FORWARD/2 needs 0x4000");
}

#[test]
fn a_rule_without_a_mask_overwrites_the_mark() {
    let dump = parse(&format!("{NODE}*mangle\n:FORWARD ACCEPT\n-A FORWARD -i eth0 -j MARK --set-mark 0x2\nCOMMIT\n"));
    assert_eq!(miss(&dump, WEB).unwrap(), r#"0x4000 lost at Some("mangle/FORWARD/1")"#);
}

#[test]
fn the_chain_was_flushed() {
    assert_eq!(miss(&node_without("-A KUBE-FORWARD"), WEB).unwrap(), "empty");
}

#[test]
fn there_is_none_unless_forward_stopped_the_packet() {
    assert_eq!(miss(&parse(NODE), WEB), None);
    assert_eq!(miss(&parse(NODE), 31002), None);
    assert_eq!(miss(&node_without("KUBE-FORWARD"), WEB), None);
}
