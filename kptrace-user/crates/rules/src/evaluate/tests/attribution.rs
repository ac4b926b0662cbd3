use model::net::{Hook, Mark, Tuple};

use super::*;

const DROPPED: Observed = Observed { fate: Fate::Dropped, tuple: None, mark: None };

fn named(dump: &Ruleset, hook: Hook, packet: Packet, observed: Observed) -> String {
    let branches = hook::through(dump, hook, Branch::start(hook, packet.clone()), &mut walk::Budget::new());
    match &attribute::attribute(branches, &packet, observed)[..] {
        [] => "nothing".into(),
        named @ [only] if !matches!(only.outcome, Outcome::Unknown(_)) => endings(named).concat(),
        candidates => format!("one of {}", endings(candidates).join(", ")),
    }
}

fn passed(source: &str, destination: &str, mark: u32) -> Observed {
    let tuple = Tuple { source: address(source), destination: address(destination) };
    Observed { fate: Fate::Passed, tuple: Some(tuple), mark: Some(Mark(mark)) }
}

#[test]
fn the_endpoint_that_the_kernel_chose_names_its_rule() {
    let dump = parse(NODE);
    let to = |endpoint, mark| named(&dump, Hook::Prerouting, syn(WEB), passed("203.0.113.9:50000", endpoint, mark));
    assert_eq!(to("10.244.1.5:8080", 0x4000), "Passed nat/KUBE-SEP-B/1");
    assert_eq!(to("10.244.9.9:8080", 0x4000), "nothing");
    assert_eq!(to("10.244.1.5:8080", 0), "nothing");
}

#[test]
fn session_affinity_is_two_ways_to_one_rule() {
    let dump = node_with("-A KUBE-SVC-WEB -m recent --rcheck --seconds 10800 --reap --name B --rsource -j KUBE-SEP-B");
    let observed = passed("203.0.113.9:50000", "10.244.1.5:8080", 0x4000);
    assert_eq!(named(&dump, Hook::Prerouting, syn(WEB), observed), "Passed nat/KUBE-SEP-B/1");
}

#[test]
fn a_drop_settles_an_undecided_match_only_if_nothing_else_could_drop() {
    let limit = "-A INPUT -m hashlimit --hashlimit-above 5/sec --hashlimit-name syns -j DROP";
    assert_eq!(named(&node_with(limit), Hook::Input, syn(22), DROPPED), "Dropped filter/INPUT/1");
    assert_eq!(
        named(&node_with(&format!("{limit}\n-A INPUT -p tcp -j DROP")), Hook::Input, syn(22), DROPPED),
        "one of Dropped filter/INPUT/1, Dropped filter/INPUT/2"
    );
    assert_eq!(named(&parse(NODE), Hook::Input, syn(22), DROPPED), "nothing");
}

#[test]
fn an_answer_rules_out_a_drop_but_silence_does_not_rule_out_a_reject() {
    let dump = node_with("-A INPUT -m time --timestart 22:00 -j DROP\n-A INPUT -j REJECT");
    let rejected = Observed { fate: Fate::Rejected, ..DROPPED };
    assert_eq!(named(&dump, Hook::Input, syn(22), rejected), "Rejected filter/INPUT/2");
    assert_eq!(named(&dump, Hook::Input, syn(22), DROPPED), "one of Dropped filter/INPUT/1, Rejected filter/INPUT/2");
}

#[test]
fn a_branch_that_cannot_be_followed_is_never_ruled_out_or_named() {
    let dump = node_with("-A INPUT -j NFQUEUE --queue-bypass");
    assert_eq!(named(&dump, Hook::Input, syn(22), DROPPED), "one of Unknown(Target) filter/INPUT/1");
}

#[test]
fn an_unchanged_source_rules_out_masquerade() {
    let dump = parse(NODE);
    let from = |source| {
        let packet = Packet { mark: MarkBits::UNKNOWN, ..syn(80) };
        named(&dump, Hook::Postrouting, packet, passed(source, "10.244.1.5:80", 0))
    };
    assert_eq!(from("10.244.0.1:1234"), "Passed nat/KUBE-POSTROUTING/3");
    assert_eq!(from("203.0.113.9:50000"), "Passed");
}

#[test]
fn a_tunnels_outer_packet_is_matched_by_its_own_header() {
    let dump = node_with("-A INPUT -p tcp --dport 8472 -j DROP\n-A INPUT -p udp --dport 8472 -j DROP");
    let end = |text| End::new(address(text), None);
    let packet = Packet::new(Family::Ipv4, Kind::Udp, end("192.0.2.2:41000"), end("192.0.2.1:8472"));
    assert_eq!(named(&dump, Hook::Input, packet, DROPPED), "Dropped filter/INPUT/2");
}

#[test]
fn nat_chains_do_not_run_again_for_a_known_connection() {
    let dump = parse(NODE);
    let mut packet = syn(LOCAL);
    let connection = Connection::first(packet.source, packet.destination);
    packet.tracking = Tracking::Tracked(Connection { dnat: Translation::Changed, ..connection });
    let observed = passed("203.0.113.9:50000", "10.244.0.5:8080", 0);
    assert_eq!(named(&dump, Hook::Prerouting, packet.clone(), observed), "Passed");
    packet.tracking = Tracking::Unknown;
    assert_eq!(named(&dump, Hook::Prerouting, packet, observed), "one of Passed nat/KUBE-SEP-A/2, Passed");
}
