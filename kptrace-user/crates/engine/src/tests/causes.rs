//! Each cause is given for its fault, and none for a connection that worked.

use model::report::{
    CauseCode::{self, *},
    Certainty::{self, *},
};
use strum::IntoEnumIterator;

use super::{Run, words};

/// A scenario or a recording, how sure its cause must be, and words that it must have.
const CAUSES: [(CauseCode, &str, Certainty, &str); 55] = [
    (AcceptQueueFull, "accept-queue-full-in-pod", Observed, "backlog"),
    (AddressNotServed, "address-not-served-by-flag", Observed, "nodePortAddresses"),
    (BadChecksum, "bad-checksum", Observed, "checksum"),
    (ConntrackFull, "conntrack-full/iptables-nft-linux-6.1/watch.kpt", Inferred, "at most"),
    (DuplicateAddress, "duplicate-address/iptables-nft/default.kpt", Observed, "veth3"),
    (EndpointTerminating, "endpoint-terminating/iptables-nft/default.kpt", Observed, "preStop"),
    (FirewallDrop, "silent-master", Observed, "KUBE-FORWARD"),
    (FirewallReject, "firewall-reject", Observed, "rejects"),
    (ForeignDnat, "foreign-dnat-docker", Observed, "Docker"),
    (ForwardingDisabled, "forwarding-disabled", Observed, "ip_forward"),
    (FragmentsLost, "udp-fragments-lost/iptables-nft/default.kpt", Inferred, "later fragments"),
    (HairpinOff, "hairpin-off", Observed, "hairpin"),
    (IpsecPolicy, "ipsec-policy/iptables-nft/default.kpt", Observed, "dir out"),
    (KernelDrop, "kernel-drop/iptables-nft/default.kpt", Observed, "TTL"),
    (LoopbackBind, "loopback-bind", Observed, "127.0.0.1"),
    (MartianSource, "martian-source/iptables-nft/default.kpt", Observed, "own addresses"),
    (Misrouted, "misrouted/iptables-nft/default.kpt", Observed, "docker0"),
    (NeighbourUnreachable, "neighbour-unreachable-pod", Observed, "ARP"),
    (NetworkPolicy, "network-policy-calico", Observed, "Calico"),
    (NoEndpoints, "no-endpoints-selector", Observed, "app=dashbaord"),
    (NoListener, "no-listener", Observed, "no socket listens"),
    (NoLocalEndpoints, "no-local-endpoints", Observed, "externalTrafficPolicy"),
    (NoReply, "no-reply", Observed, "nothing came back"),
    (NoRoute, "no-route-by-mark", Observed, "fwmark"),
    (NoSourcePort, "no-source-port/iptables-nft/default.kpt", Inferred, "ip_local_port_range"),
    (NotMasqueraded, "not-masqueraded/iptables-nft/default.kpt", Inferred, "clusterCIDR"),
    (PortReuse, "port-reuse/iptables-nft/default.kpt", Observed, "still has a connection"),
    (PortTaken, "port-taken", Observed, "got it instead"),
    (ProtocolMismatch, "udp-protocol-mismatch/iptables-nft/default.kpt", Observed, "for TCP only"),
    (ProxyNotVisible, "proxy-not-visible", Inferred, "Cilium"),
    (QueueDrop, "queue-drop/iptables-nft/default.kpt", Observed, "tc -s qdisc"),
    (ReceiveBufferFull, "udp-receive-buffer-full/iptables-nft/default.kpt", Observed, "SO_RCVBUF"),
    (RedirectedInPod, "redirected-in-pod/iptables-nft/default.kpt", Observed, "Istio"),
    (ReplyLost, "reply-lost", Observed, "SYN again"),
    (ReplyMisrouted, "reply-misrouted", Inferred, "routed out by"),
    (ReplyNotTranslated, "reply-not-translated", Observed, "bridge-nf-call-iptables is 0"),
    (ReplyRejected, "reply-rejected/iptables-nft/default.kpt", Inferred, "reset"),
    (ReplyWrongSource, "udp-reply-wrong-source/iptables-nft/default.kpt", Observed, "IP_PKTINFO"),
    (ReversePathFilter, "reverse-path-filter", Observed, "rp_filter"),
    (RoutingLoop, "routing-loop/iptables-nft/default.kpt", Observed, "TTL"),
    (RulesMissing, "rules-missing", Observed, "PREROUTING"),
    (ServerSilent, "udp-server-silent/iptables-nft/default.kpt", Inferred, "has read the query"),
    (SnatExhausted, "snat-exhausted", Observed, "source port"),
    (SocketFilter, "socket-filter/iptables-nft/default.kpt", Observed, "filter"),
    (SourceRange, "source-range", Observed, "loadBalancerSourceRanges"),
    (StaleConntrack, "stale-conntrack", Observed, "older conntrack entry"),
    (StaleRule, "stale-rule-pod-replaced", Observed, "out of date"),
    (SynQueueFull, "syn-queue-full/iptables-nft/default.kpt", Inferred, "SYN cookies"),
    (TargetPortClosed, "target-port-closed", Observed, "targetPort"),
    (TcDrop, "tc-drop-ingress", Observed, "ingress"),
    (Untracked, "untracked", Observed, "notrack"),
    (WrongFamilyBind, "wrong-family-bind/iptables-nft/default.kpt", Observed, "IPv6 alone"),
    (WrongMac, "wrong-mac/iptables-nft/default.kpt", Observed, "02:00:00:00:00:22"),
    (WrongServicePort, "wrong-service-port/nftables/default.kpt", Observed, "no port 8443"),
    (WrongTunnelPeer, "wrong-tunnel-peer/iptables-nft/default.kpt", Observed, "master3"),
];

#[test]
fn each_fault_gets_its_cause() {
    for (code, name, certainty, expected) in CAUSES {
        let cause = if name.contains('/') { Run::of(name) } else { Run::scenario(name) }.cause();
        assert_eq!((cause.code, cause.certainty), (code, certainty), "{name}");
        assert!(words(&cause).contains(expected), "{name} does not say `{expected}`: {}", words(&cause));
    }
}

/// The table is the whole machine's, so its scenario runs only in a virtual one, which keeps no recording.
#[test]
fn a_neighbour_that_cannot_be_made_is_put_down_to_a_full_table() {
    let mut run = Run::of("queue-drop/iptables-nft/default.kpt");
    for event in run.events() {
        if let model::event::Place::Dropped(drop) = &mut event.place {
            drop.reason = Some("NEIGH_CREATEFAIL".into());
        }
    }
    let cause = run.cause();
    assert_eq!((cause.code, cause.certainty), (NeighbourTableFull, Inferred));
    assert!(words(&cause).contains("gc_thresh3"));
}

#[test]
fn an_entry_that_is_refused_without_source_nat_has_clashed() {
    let mut run = Run::of("udp-snat-exhausted/iptables-nft/default.kpt");
    let client = run.events().next().unwrap().tuple.source;
    run.events().for_each(|event| event.tuple.source = client);
    let cause = run.cause();
    assert_eq!(cause.code, ConntrackClash);
    assert!(words(&cause).contains("single-request-reopen"));
}

#[test]
fn every_cause_has_a_row() {
    // Only the merge of several nodes gives `lost-in-transit`, and its tests are there.
    // Those that come only after a handshake have their rows in `established`.
    let is_late = |code: &CauseCode| {
        matches!(code, ConntrackInvalid | ConntrackLost | EndpointGone | MtuBlackHole | TooBigBlocked)
    };
    let codes = CauseCode::iter()
        .filter(|code| !matches!(code, ConntrackClash | LostInTransit | NeighbourTableFull | Other(_)));
    assert_eq!(codes.filter(|code| !is_late(code)).collect::<Vec<_>>(), CAUSES.map(|(code, ..)| code));
}

#[test]
fn a_connection_that_worked_has_no_cause() {
    let is_healthy = |name: &&String| {
        ["healthy", "look-alike", "udp-healthy"].iter().any(|start| name.starts_with(start)) && name.ends_with(".kpt")
    };
    let names: Vec<_> = recording::sample::SCENARIOS.keys().filter(is_healthy).collect();
    assert!(names.len() > 100);
    for name in names {
        assert!(Run::of(name).report().cause.is_none(), "{name}");
    }
}
