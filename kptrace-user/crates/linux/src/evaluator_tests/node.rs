//! A router in a network namespace of its own, with a client's device and a pod's.

use std::{
    collections::HashMap,
    io::Write,
    net::IpAddr,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use model::{
    event::{RuleHit, TracedPacket, Verdict},
    net::{Family, Hook, Tuple},
};
use rules::evaluate::Kind;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::wire;
use crate::trace::Listener;

/// Traces every packet, keeps conntrack on, shows how packets leave, and stops the node from answering.
const TRACE_RULES: &str = "
table inet kptrace-test {
    chain first { type filter hook prerouting priority -500; meta nftrace set 1; }
    chain mute { type filter hook output priority -500; policy drop; }
}
table netdev kptrace-test {
    chain first { type filter hook ingress device eth0 priority -500; meta nftrace set 1; }
}
table inet observer {
    chain delivered { type filter hook input priority 1000; policy drop; ct state new; }
    chain forwarded { type filter hook postrouting priority 1000; }
}";

pub struct Addresses {
    /// On `eth0` and on `cali1`.
    pub node: [&'static str; 2],
    /// Behind `eth0`.
    pub clients: [&'static str; 3],
    /// Behind `cali1`.
    pub pods: [&'static str; 3],
    /// Of several lengths, around those addresses.
    pub networks: [&'static str; 5],
}

impl Addresses {
    pub fn of(family: Family) -> &'static Self {
        match family {
            Family::Ipv4 => &Self {
                node: ["192.0.2.1", "10.7.0.1"],
                clients: ["192.0.2.9", "192.0.2.200", "198.51.100.4"],
                pods: ["10.7.0.5", "10.7.0.6", "10.7.3.2"],
                networks: ["192.0.2.0/24", "192.0.2.0/25", "10.7.0.0/16", "10.7.0.4/31", "192.0.0.0/5"],
            },
            Family::Ipv6 => &Self {
                node: ["2001:db8::1", "fd07::1"],
                clients: ["2001:db8::9", "2001:db8::c8", "2001:db8:5::4"],
                pods: ["fd07::5", "fd07::6", "fd07:0:3::2"],
                networks: ["2001:db8::/64", "2001:db8::/121", "fd07::/16", "fd07::4/127", "2001:db8::/32"],
            },
        }
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.node.contains(&ip.to_string().as_str())
    }

    pub fn device_toward(&self, ip: IpAddr) -> &'static str {
        if self.pods.contains(&ip.to_string().as_str()) { "cali1" } else { "eth0" }
    }
}

/// What the kernel did with one packet.
#[derive(Debug, Default)]
pub struct Trace {
    /// The table, chain and position of each rule that matched. A policy has none, and is here only if it drops.
    pub rules: Vec<(String, String, Option<usize>)>,
    /// The last hook, and the tuple after it.
    pub passed: Option<(Hook, Tuple)>,
    pub forwarded: Option<Tuple>,
}

pub struct Node {
    iptables: &'static str,
    listener: Listener,
    sets: String,
    /// By table and handle.
    positions: HashMap<(String, u64), usize>,
    sequence: u16,
}

impl Node {
    /// The namespace goes with the thread, and the programs that the thread runs are in it.
    pub fn on_this_thread(family: Family) -> Self {
        // SAFETY: only the network namespace is unshared, so no thread loses a file descriptor.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test makes network namespaces: run it as root");
        let settings = [
            ("ipv4/ip_forward", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/all/forwarding", "1"),
        ];
        for (name, value) in settings {
            std::fs::write(format!("/proc/sys/net/{name}"), value).unwrap();
        }
        let addresses = Addresses::of(family);
        let mut script = String::from("link set lo up\n");
        for (device, ip) in ["eth0", "cali1"].into_iter().zip(addresses.node) {
            script += &format!("link add {device} address {} arp off type veth peer name {device}-peer\n", wire::MAC);
            script += &format!("link set {device}-peer up\nlink set {device} up\naddress add {ip} dev {device}\n");
        }
        for ip in addresses.clients.iter().chain(&addresses.pods) {
            script += &format!("route add {ip} dev {}\n", addresses.device_toward(ip.parse().unwrap()));
        }
        run("ip", &["-batch", "-"], &script);
        run("nft", &["-f", "-"], TRACE_RULES);
        let iptables = if family == Family::Ipv4 { "iptables-nft" } else { "ip6tables-nft" };
        let listener = Listener::open().unwrap();
        Self { iptables, listener, sets: String::new(), positions: HashMap::new(), sequence: 0 }
    }

    pub fn load_sets(&mut self, sets: &str) {
        run("ipset", &["-exist", "restore"], sets);
        self.sets = run("ipset", &["save"], "");
    }

    /// Gives the rules and sets as `iptables-save` prints them, as `iptables -nvL` does, and as nft does.
    pub fn load_rules(&mut self, rules: &str) -> [String; 3] {
        run(&format!("{}-restore", self.iptables), &[], rules);
        let list =
            |table| format!("$ {} -t {table} -nvL\n{}", self.iptables, run(self.iptables, &["-t", table, "-nvL"], ""));
        let listed = ["raw", "mangle", "nat", "filter"].map(list).concat();
        [run(&format!("{}-save", self.iptables), &["--counters"], ""), listed, self.list(&[])]
            .map(|text| text + &self.sets)
    }

    /// Gives them as nft prints them, as text and as JSON.
    pub fn load_native_rules(&mut self, rules: &str) -> [String; 2] {
        run("nft", &["-f", "-"], rules);
        // In some versions of nft the JSON lacks a chain's device.
        let json = self.list(&["--json"]).replace(r#""hook": "ingress""#, r#""hook": "ingress", "dev": "eth0""#);
        [self.list(&["--handle"]), json]
    }

    /// Gives them as `iptables-save` prints them.
    pub fn load_legacy_rules(&self, rules: &str) -> String {
        let program = self.iptables.replace("nft", "legacy");
        run(&format!("{program}-restore"), &[], rules);
        run(&format!("{program}-save"), &[], "")
    }

    fn list(&mut self, options: &[&str]) -> String {
        self.positions.clear();
        let listing = run("nft", &["--handle", "--terse", "list", "ruleset"], "");
        let (mut table, mut position) = ("", 0);
        for line in listing.lines() {
            let Some((_, handle)) = line.rsplit_once("# handle ") else { continue };
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["table", _, name, ..] => table = name,
                ["chain" | "set" | "map", ..] => position = 0,
                _ => {
                    position += 1;
                    self.positions.insert((table.into(), handle.parse().unwrap()), position);
                }
            }
        }
        run("nft", &[options, &["list", "ruleset"]].concat(), "")
    }

    pub fn send(&mut self, kind: Kind, device: &str, tuple: Tuple) -> Trace {
        // A reply acknowledges the latest SYN.
        self.sequence += u16::from(kind != Kind::SynAck);
        wire::send(&format!("{device}-peer"), &wire::frame(kind, tuple, self.sequence));
        let mut trace = Trace::default();
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.listener.read().unwrap().iter().any(|hit| self.note(hit, &mut trace)) {
            assert!(Instant::now() < deadline, "{kind:?} {tuple:?} from {device} got no verdict: {trace:?}");
            std::thread::sleep(Duration::from_millis(1));
        }
        trace
    }

    /// True at the packet's last verdict.
    fn note(&self, hit: &RuleHit, trace: &mut Trace) -> bool {
        let table = hit.table.name.to_string();
        if table == "observer" {
            let tuple = match hit.packet {
                TracedPacket::Syn { tuple, .. } => tuple,
                TracedPacket::Reply { tuple, .. } => tuple.reversed(),
                TracedPacket::Outer(outer) => outer.tuple,
            };
            trace.forwarded = (hit.chain == "forwarded").then_some(tuple);
            trace.passed = Some((if trace.forwarded.is_some() { Hook::Postrouting } else { Hook::Input }, tuple));
            return hit.handle.is_none();
        }
        if hit.handle.is_some() || hit.verdict == Verdict::Drop {
            let position = hit.handle.map(|handle| self.positions[&(table.clone(), handle)]);
            trace.rules.push((table, hit.chain.to_string(), position));
        }
        hit.verdict == Verdict::Drop
    }
}

fn run(program: &str, arguments: &[&str], input: &str) -> String {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("this test needs `{program}`: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program}: {}\n{input}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
