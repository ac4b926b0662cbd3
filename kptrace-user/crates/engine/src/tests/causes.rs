//! Each cause is given for its fault, and none for a connection that worked.

use model::report::{
    CauseCode::{self, *},
    Certainty::{self, *},
};
use strum::IntoEnumIterator;

use super::{Run, words};

/// A scenario or a recording, how sure its cause must be, and words that it must have.
const CAUSES: [(CauseCode, &str, Certainty, &str); 33] = [
    (AcceptQueueFull, "accept-queue-full-in-pod", Observed, "backlog"),
    (AddressNotServed, "address-not-served-by-flag", Observed, "nodePortAddresses"),
    (BadChecksum, "bad-checksum", Observed, "checksum"),
    (ConntrackFull, "conntrack-full/iptables-nft-linux-6.1/watch.kpt", Inferred, "at most"),
    (FirewallDrop, "silent-master", Observed, "KUBE-FORWARD"),
    (FirewallReject, "firewall-reject", Observed, "rejects"),
    (ForeignDnat, "foreign-dnat-docker", Observed, "Docker"),
    (ForwardingDisabled, "forwarding-disabled", Observed, "ip_forward"),
    (HairpinOff, "hairpin-off", Observed, "hairpin"),
    (KernelDrop, "kernel-drop", Observed, "kernel dropped"),
    (LoopbackBind, "loopback-bind", Observed, "127.0.0.1"),
    (NeighbourUnreachable, "neighbour-unreachable-pod", Observed, "ARP"),
    (NetworkPolicy, "network-policy-calico", Observed, "Calico"),
    (NoEndpoints, "no-endpoints-selector", Observed, "app=dashbaord"),
    (NoListener, "no-listener", Observed, "no socket listens"),
    (NoLocalEndpoints, "no-local-endpoints", Observed, "externalTrafficPolicy"),
    (NoReply, "no-reply", Observed, "nothing came back"),
    (NoRoute, "no-route-by-mark", Observed, "fwmark"),
    (PortTaken, "port-taken", Observed, "got it instead"),
    (ProxyNotVisible, "proxy-not-visible", Inferred, "Cilium"),
    (ReplyLost, "reply-lost", Observed, "SYN again"),
    (ReplyMisrouted, "reply-misrouted", Inferred, "routed out by"),
    (ReplyNotTranslated, "reply-not-translated", Observed, "bridge-nf-call-iptables is 0"),
    (ReversePathFilter, "reverse-path-filter", Observed, "rp_filter"),
    (RulesMissing, "rules-missing", Observed, "PREROUTING"),
    (SnatExhausted, "snat-exhausted", Observed, "source port"),
    (SourceRange, "source-range", Observed, "loadBalancerSourceRanges"),
    (StaleConntrack, "stale-conntrack", Observed, "older conntrack entry"),
    (StaleRule, "stale-rule-pod-replaced", Observed, "out of date"),
    (TargetPortClosed, "target-port-closed", Observed, "targetPort"),
    (TcDrop, "tc-drop-ingress", Observed, "ingress"),
    (Untracked, "untracked", Observed, "notrack"),
    (WrongServicePort, "wrong-service-port/nftables/default.kpt", Observed, "no port 8443"),
];

#[test]
fn each_fault_gets_its_cause() {
    for (code, name, certainty, expected) in CAUSES {
        let cause = if name.contains('/') { Run::of(name) } else { Run::scenario(name) }.cause();
        assert_eq!((cause.code, cause.certainty), (code, certainty), "{name}");
        assert!(words(&cause).contains(expected), "{name} does not say `{expected}`: {}", words(&cause));
    }
}

#[test]
fn every_cause_has_a_row() {
    // Only the merge of several nodes gives `lost-in-transit`, and its tests are there.
    let codes = CauseCode::iter().filter(|code| !matches!(code, LostInTransit | Other(_)));
    assert_eq!(codes.collect::<Vec<_>>(), CAUSES.map(|(code, ..)| code));
}

#[test]
fn a_connection_that_worked_has_no_cause() {
    let is_healthy =
        |name: &&String| (name.starts_with("healthy") || name.starts_with("look-alike")) && name.ends_with(".kpt");
    let names: Vec<_> = recording::sample::SCENARIOS.keys().filter(is_healthy).collect();
    assert!(names.len() > 100);
    for name in names {
        assert!(Run::of(name).report().cause.is_none(), "{name}");
    }
}
