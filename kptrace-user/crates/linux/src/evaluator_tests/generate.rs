//! Makes up rules and packets from few values, so that they often meet.

use model::net::{Address, Family, Tuple};
use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};
use rules::evaluate::Kind;

use super::node::Addresses;

const TABLES: [(&str, &[&str]); 4] = [
    ("raw", &["PREROUTING"]),
    ("mangle", &["PREROUTING", "INPUT", "FORWARD", "POSTROUTING"]),
    ("nat", &["PREROUTING", "POSTROUTING"]),
    ("filter", &["INPUT", "FORWARD"]),
];
const USER_CHAINS: usize = 3;
const PORTS: [&str; 4] = ["80", "443", "8472", "30465"];

/// Each capital word stands for a value that [`Generator::fill`] picks, and `?` for a `!` or nothing.
const MATCHES: [&str; 24] = [
    "-m mark ? --mark BITS",
    "-m mark ? --mark BITS",
    "-m connmark ? --mark BITS",
    "-m conntrack ? --ctstate STATES",
    "-m conntrack ? --ctstate STATES",
    "-m state ? --state NEW,UNTRACKED",
    "-m conntrack ? --ctorigdst NETWORK ? --ctorigdstport PORT",
    "-m conntrack ? --ctstate STATES ? --ctorigsrc NETWORK",
    "-m conntrack --ctdir REPLY",
    "-m addrtype ? --dst-type TYPE",
    "-m addrtype ? --src-type TYPE",
    "-m iprange ? --dst-range PODS",
    "-m set ? --match-set hosts SIDE",
    "-m set ? --match-set nets SIDE",
    "-m set ? --match-set ports SIDE",
    "-m set ? --match-set services dst,SIDE",
    "-m set ? --match-set services dst",
    "-m set ? --match-set sources dst,dst,src",
    "-m set ? --match-set both SIDE",
    "-m physdev ? --physdev-is-in",
    "-m physdev ? --physdev-in veth+",
    "-m pkttype ? --pkt-type unicast",
    "-m comment --comment -j",
    r#"-m comment --comment "it's \"! -s\" -j DROP""#,
];
const UNDECIDABLE: [&str; 3] = [
    "-m statistic --mode random ? --probability 0.5",
    "-m statistic --mode nth --every 2 --packet 0",
    "-m limit --limit 1/hour --limit-burst 2",
];
const PROTOCOLS: [&str; 9] = [
    "? -p tcp",
    "? -p udp",
    "-p tcp -m tcp ? --dport PORT",
    "-p tcp -m tcp ? --sport 1024:30000",
    "-p udp -m udp ? --dport 443:9000",
    "-p tcp -m multiport ? --dports PORT,30000:32767",
    "-p tcp -m multiport ? --ports PORT,22",
    "-p tcp -m tcp ? --syn",
    "-p tcp -m tcp ? --tcp-flags SYN,ACK,FIN SYN,ACK",
];
const MARKING: [&str; 6] = [
    "MARK --set-xmark BITS",
    "MARK --or-mark 0x4000",
    "MARK --xor-mark 0x4001",
    "CONNMARK --set-xmark BITS",
    "CONNMARK --save-mark --nfmask 0x4001 --ctmask 0xffff",
    "CONNMARK --restore-mark --nfmask 0x4000 --ctmask 0x4001",
];

pub struct Generator {
    random: TestRng,
    pub family: Family,
    addresses: &'static Addresses,
    /// Whether this ruleset may hold what no evaluator can decide.
    pub has_doubts: bool,
}

impl Generator {
    pub fn new(seed: u8, family: Family) -> Self {
        Self {
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
            family,
            addresses: Addresses::of(family),
            has_doubts: false,
        }
    }

    pub fn packet(&mut self, client_port: u16) -> (Kind, &'static str, Tuple) {
        let Addresses { node, clients, pods, .. } = self.addresses;
        let (device, sources, others) =
            self.pick(&[("eth0", clients, pods), ("eth0", clients, pods), ("cali1", pods, clients)]);
        let source = Address { ip: self.pick(sources).parse().unwrap(), port: client_port };
        let ip = self.pick(&[&node[..], others].concat()).parse().unwrap();
        let destination = Address { ip, port: self.pick(&PORTS).parse().unwrap() };
        let kind = self.pick(&[Kind::Syn, Kind::Syn, Kind::Syn, Kind::Syn, Kind::Udp, Kind::SynAck]);
        (kind, device, Tuple { source, destination })
    }

    pub fn sets(&mut self) -> String {
        let family = if self.family == Family::Ipv4 { "family inet" } else { "family inet6" };
        let sets = [
            ("hosts", format!("hash:ip {family}"), "HOST"),
            ("nets", format!("hash:net {family}"), "NETWORK EXCEPTION"),
            ("ports", "bitmap:port range 0-65535".into(), "PORT"),
            ("services", format!("hash:ip,port {family}"), "HOST , TRANSPORT PORT"),
            ("sources", format!("hash:ip,port,net {family}"), "HOST , TRANSPORT PORT , NETWORK"),
        ];
        let mut text = String::new();
        for (name, kind, member) in sets {
            text += &format!("create {name} {kind}\nflush {name}\n");
            for _ in 0..3 * member.split(',').count().pow(2) {
                text += &format!("add {name} {}\n", self.fill(member).replace(" , ", ",").replace(": ", ":"));
            }
        }
        text + "create both list:set\nadd both hosts\nadd both ports\n"
    }

    pub fn ruleset(&mut self, has_doubts: bool) -> String {
        self.has_doubts = has_doubts;
        let mut text = String::new();
        for (table, hooks) in TABLES {
            text += &format!("*{table}\n");
            for hook in hooks {
                let drops = table != "nat" && self.one_in(if table == "filter" { 3 } else { 30 });
                text += &format!(":{hook} {}\n", if drops { "DROP" } else { "ACCEPT" });
                text.extend((1..=USER_CHAINS).map(|number| format!(":{hook}-{number} -\n")));
            }
            for (hook, number) in hooks.iter().flat_map(|hook| (0..=USER_CHAINS).map(move |number| (hook, number))) {
                for _ in 0..self.random.random_range(if table == "raw" { 0..2 } else { 1..5 }) {
                    text += &self.rule(table, hook, number);
                }
            }
            text += "COMMIT\n";
        }
        text
    }

    /// A chain jumps only to those with higher numbers, so there are no loops.
    fn rule(&mut self, table: &str, hook: &str, number: usize) -> String {
        let chain = if number == 0 { hook.into() } else { format!("{hook}-{number}") };
        let target = if number < USER_CHAINS && self.one_in(3) {
            format!("{} {hook}-{}", self.pick(&["-j", "-j", "-g"]), self.random.random_range(number + 1..=USER_CHAINS))
        } else if self.one_in(12) {
            String::new()
        } else {
            format!("-j {}", self.target(table, hook))
        };
        let mut parts = Vec::new();
        let devices = match hook {
            "FORWARD" => self.pick(&["? -i DEVICE", "? -o DEVICE", "? -i DEVICE ? -o DEVICE"]),
            "POSTROUTING" => "? -o DEVICE",
            _ => "? -i DEVICE",
        };
        parts.extend(["? -s NETWORK", "? -d NETWORK", devices].into_iter().filter(|_| self.one_in(6)));
        if target.contains("ENDPOINT") || target.contains("tcp-reset") || target.contains("--to-ports") {
            parts.push("-p tcp");
        } else if self.one_in(3) {
            parts.push(self.pick(&PROTOCOLS));
        }
        // iptables confuses the options of a mark match with those of a connmark match in the same rule.
        while self.one_in(3) && !parts.iter().any(|part| part.contains("--mark")) {
            parts.push(self.pick(&MATCHES));
        }
        if table == "raw" {
            parts.retain(|part| !part.contains("-m conn") && !part.contains("-m state"));
        }
        if self.has_doubts && hook == "POSTROUTING" && self.one_in(8) {
            parts.push("-m addrtype ? --src-type LOCAL --limit-iface-out");
        }
        if self.has_doubts && self.one_in(15) {
            parts.push(self.pick(&UNDECIDABLE));
        }
        format!("-A {chain} {}\n", self.fill(&format!("{} {target}", parts.join(" "))))
    }

    fn target(&mut self, table: &str, hook: &str) -> &'static str {
        match (table, hook) {
            _ if self.one_in(5) => self.pick(&["RETURN", "ACCEPT", "NFLOG --nflog-prefix \"a b\""]),
            ("raw", _) => {
                self.pick(&["CT --notrack", "NOTRACK", "CT", "MARK --set-mark 0x1", "MARK --and-mark 0x4000"])
            }
            ("mangle", _) if self.one_in(20) => "DROP",
            ("mangle", _) => self.pick(&MARKING),
            _ if self.one_in(3) => self.pick(&MARKING),
            ("nat", "PREROUTING") if self.has_doubts && self.one_in(5) => "REDIRECT --to-ports PORT",
            ("nat", "PREROUTING") => self.pick(&["DNAT --to-destination ENDPOINT", "DNAT --to-destination HOST"]),
            ("nat", _) => self.pick(&["MASQUERADE", "MASQUERADE --random-fully", "SNAT --to-source NODE"]),
            _ => self.pick(&["ACCEPT", "ACCEPT", "ACCEPT", "DROP", "REJECT", "REJECT --reject-with tcp-reset"]),
        }
    }

    pub fn fill(&mut self, template: &str) -> String {
        let Addresses { node, clients, pods, networks } = self.addresses;
        let hosts = [&node[..], clients, pods].concat();
        let words = template.split(' ').map(|word| match word {
            "?" => self.pick(&["", "", "!"]).into(),
            "~" => self.pick(&["", "", "!="]).into(),
            "ADDRESS" => if self.family == Family::Ipv4 { "ipv4_addr" } else { "ipv6_addr" }.into(),
            "IP" => if self.family == Family::Ipv4 { "ip" } else { "ip6" }.into(),
            "NAME" => self.pick(&["eth0", "cali1", "\"cali*\"", "eth", "\"e*\""]).into(),
            "POD" => self.pick(pods).into(),
            "BITS" => self.pick(&["0x4000/0x4000", "0x0/0x4000", "0x1", "0x0", "0x1/0x4001", "0x4001/0x1"]).into(),
            "DEVICE" => self.pick(&["eth0", "cali1", "cali+", "eth", "lo", "e+"]).into(),
            "ENDPOINT" => Address { ip: self.pick(pods).parse().unwrap(), port: 443 }.to_string(),
            "EXCEPTION" => self.pick(&["", "", "nomatch"]).into(),
            "HOST" => self.pick(&hosts).into(),
            "NETWORK" => self.pick(&[&networks[..], networks, &hosts].concat()).into(),
            "NODE" => self.pick(node).into(),
            "PODS" => format!("{}-{}", pods[0], pods[1]),
            "SIDE" | "dst,SIDE" => word.replace("SIDE", self.pick(&["src", "dst", "dst"])),
            "STATES" => self.pick(&["NEW", "RELATED,ESTABLISHED", "INVALID", "DNAT", "SNAT,UNTRACKED"]).into(),
            "TRANSPORT" => self.pick(&["tcp:", "tcp:", "udp:"]).into(),
            "TYPE" => self.pick(&["LOCAL", "LOCAL", "UNICAST", "MULTICAST"]).into(),
            _ => word.replace("PORT", self.pick(&PORTS)),
        });
        words.collect::<Vec<String>>().join(" ")
    }

    pub fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.random_range(0..values.len())]
    }

    pub fn one_in(&mut self, number: u32) -> bool {
        self.random.random_ratio(1, number)
    }
}
