//! Rules in the manner of the programs that write a node's firewall.

use super::*;

const PASSED: &str = "Passed nat/PREROUTING/1";

/// The endings of a translated SYN in a FORWARD chain that accepts by policy.
fn forward(rules: &str, sets: &str) -> Vec<String> {
    let nat = "*nat\n-A PREROUTING -p tcp -j DNAT --to-destination 10.244.0.5:8080\nCOMMIT";
    let dump = parse(&format!("{nat}\n*filter\n:FORWARD ACCEPT\n{rules}\nCOMMIT\n{sets}"));
    endings(&travel(&dump, syn(WEB)))
}

#[test]
fn calico_decides_by_marks_and_sets() {
    let rules = "-A FORWARD -j MARK --set-xmark 0x0/0xe0000
        -A FORWARD -o cni+ -g cali-tw-pod
        -A cali-tw-pod -m conntrack --ctstate INVALID -j DROP
        -A cali-tw-pod -m mark --mark 0x0/0x20000 -j cali-pi-policy
        -A cali-tw-pod -m mark --mark 0x10000/0x10000 -j RETURN
        -A cali-tw-pod -m mark --mark 0x0/0x20000 -j DROP
        -A cali-pi-policy -m set --match-set cali40s:web src -j MARK --set-xmark 0x10000/0x10000";
    let sets = "create cali40s:web hash:net family inet\nadd cali40s:web 203.0.113.0/24\n";
    assert_eq!(forward(rules, sets), [PASSED]);
    let narrower = format!("{sets}add cali40s:web 203.0.113.8/29 nomatch");
    assert_eq!(forward(rules, &narrower), ["Dropped filter/cali-tw-pod/4"]);
    assert_eq!(forward(rules, ""), ["Dropped filter/cali-tw-pod/4", PASSED]);
}

#[test]
fn kube_router_rejects_what_no_policy_marked() {
    let rules = r#"-A FORWARD -d 10.244.0.5/32 -m physdev --physdev-is-bridged -j DROP
        -A FORWARD -d 10.244.0.5/32 -j KUBE-POD-FW-X
        -A KUBE-POD-FW-X -m addrtype --src-type LOCAL -j ACCEPT
        -A KUBE-POD-FW-X -m mark ! --mark 0x10000/0x10000 -m limit --limit 10/min -j NFLOG --nflog-group 100
        -A KUBE-POD-FW-X -m mark ! --mark 0x10000/0x10000 -j REJECT --reject-with icmp-port-unreachable"#;
    assert_eq!(forward(rules, ""), ["Rejected filter/KUBE-POD-FW-X/3"]);
}

#[test]
fn weave_looks_in_lists_of_sets() {
    let rules = "-A FORWARD -m state --state NEW -m set --match-set weave-all dst -j ACCEPT\n-A FORWARD -j DROP";
    let sets =
        "create weave-a;b hash:ip family inet comment\ncreate weave-all list:set size 8\nadd weave-all weave-a;b\n";
    assert_eq!(forward(rules, sets), ["Dropped filter/FORWARD/2"]);
    assert_eq!(forward(rules, &format!(r#"{sets}add weave-a;b 10.244.0.5 comment "pod: web""#)), [PASSED]);
}

#[test]
fn firewalld_lets_translated_packets_by_its_zones() {
    let zones = ":FWD_public -\n-A FORWARD -i eth0 -g FWD_public\n-A FWD_public -j REJECT";
    assert_eq!(forward(zones, ""), ["Rejected filter/FWD_public/1"]);
    let rules = format!("-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT\n{zones}");
    assert_eq!(forward(&rules, ""), [PASSED]);
}

#[test]
fn a_docker_user_rule_sees_the_node_port_only_through_conntrack() {
    let rules = "-A FORWARD -p tcp --dport 31000 -j DROP\n-A FORWARD -m conntrack --ctorigdstport 31000 -j DROP";
    assert_eq!(forward(rules, ""), ["Dropped filter/FORWARD/2"]);
}

#[test]
fn tailscale_drops_its_own_range_from_other_devices() {
    let dump = node_with("-A INPUT -s 100.64.0.0/10 ! -i tailscale0 -j DROP");
    let source = End::new(address("100.96.1.2:50000"), Some(AddressType::Remote));
    assert_eq!(endings(&travel(&dump, Packet { source, ..syn(22) })), ["Dropped filter/INPUT/1"]);
}

#[test]
fn ipvs_mode_marks_node_ports_that_are_in_its_set() {
    let dump = parse(
        "*nat\n-A PREROUTING -p tcp -m set --match-set NODE-PORTS dst -j MARK --or-mark 0x4000\nCOMMIT
         create NODE-PORTS bitmap:port range 0-65535\nadd NODE-PORTS 31000",
    );
    let mark = |port| travel(&dump, syn(port))[0].packet.mark.exact().unwrap().0;
    assert_eq!((mark(WEB), mark(LOCAL)), (0x4000, 0));
}

#[test]
fn a_set_that_a_rule_has_just_changed_is_unknown() {
    let rules = "-A FORWARD -j SET --add-set seen src\n-A FORWARD -m set --match-set seen src -j DROP";
    assert_eq!(forward(rules, "create seen hash:ip family inet"), ["Dropped filter/FORWARD/2", PASSED]);
}
