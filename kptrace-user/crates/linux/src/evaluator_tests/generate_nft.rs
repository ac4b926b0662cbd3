//! Makes up native nftables rulesets: several base chains on a hook, with sets, maps and concatenations.

use model::net::Family;

use super::generate::Generator;

/// Its type, its hook and its priority.
type BaseChain<'a> = (&'a str, &'a str, &'a str);

const USER_CHAINS: usize = 2;

/// Each capital word stands for a value that [`Generator::fill`] picks, and `~` for a `!=` or nothing.
const MATCHES: [&str; 26] = [
    "IP saddr ~ NETWORK",
    "IP daddr ~ NETWORK",
    "IP daddr ~ PODS",
    "IP saddr HOST IP daddr HOST",
    "IP daddr ~ { HOST , PODS }",
    "IP saddr ~ @hosts",
    "IP daddr ~ @nets",
    "IP daddr . meta l4proto . th dport ~ @services",
    "IP saddr . tcp dport ~ @ranges",
    "IP daddr . th dport { HOST . PORT , HOST . 443 }",
    "tcp dport ~ PORT",
    "udp dport ~ 443-9000",
    "tcp dport ~ { PORT , 30000-31000 }",
    "th dport ~ @ports",
    "tcp sport > 9000",
    "th dport <= 443",
    "meta l4proto ~ { tcp , icmp }",
    "tcp flags & (syn | ack) == syn",
    "tcp flags ack",
    "meta mark ~ 0x1",
    "meta mark & 0x4000 == 0x4000",
    "meta mark and 0x4001 != 0",
    "meta mark ~ { 0x0 , 0x4000 }",
    "meta mark 0x1-0x4000",
    "fib daddr type ~ local",
    "fib saddr type { local , broadcast , multicast }",
];
const OF_CONNTRACK: [&str; 9] = [
    "ct state new",
    "ct state established,related",
    "ct state ~ invalid",
    "ct state { new , untracked }",
    "ct status dnat",
    "ct direction reply",
    "ct mark & 0x1 == 0x1",
    "ct original IP daddr ~ NETWORK",
    "meta l4proto tcp ct original proto-dst ~ PORT",
];
const UNDECIDABLE: [&str; 5] = [
    "numgen random mod 2 0",
    "limit rate 1/hour burst 2 packets",
    "IP saddr @seen",
    "meta length > 40",
    "ct count over 1",
];
const MARKING: [&str; 5] = [
    "meta mark set 0x1",
    "meta mark set meta mark | 0x4000",
    "meta mark set meta mark & 0xffffbfff ^ 0x1",
    "meta mark set th dport map { 80 : 0x1 , 443 : 0x4000 }",
    "counter meta mark set meta mark ^ 0x4001 log prefix \"a; b\" group 1",
];

impl Generator {
    pub fn native_ruleset(&mut self, has_doubts: bool) -> String {
        self.has_doubts = has_doubts;
        let own = if self.family == Family::Ipv4 { "ip" } else { "ip6" };
        // No two chains of a hook have one priority, unless doubts are allowed.
        let tie = if has_doubts { "filter" } else { "filter + 10" };
        let tables: [(&str, &str, &[BaseChain]); 3] = [
            ("netdev", "edge", &[("filter", "ingress", "-100")]),
            (
                own,
                "proxy",
                &[
                    ("filter", "prerouting", "raw"),
                    ("nat", "prerouting", "dstnat"),
                    ("filter", "forward", "filter"),
                    ("nat", "postrouting", "srcnat"),
                ],
            ),
            (
                "inet",
                "firewall",
                &[
                    ("nat", "prerouting", "-150"),
                    ("filter", "prerouting", "-120"),
                    ("filter", "forward", tie),
                    ("filter", "input", "filter"),
                ],
            ),
        ];
        let mut text = String::new();
        for (family, name, bases) in tables {
            text += &format!(
                "table {family} {name}\ndelete table {family} {name}\ntable {family} {name} {{\n{}",
                self.native_sets()
            );
            for (kind, hook, priority) in bases {
                // A chain must exist before a jump to it.
                for number in (0..=USER_CHAINS).rev() {
                    text += &format!("chain {kind}-{hook}-{number} {{\n");
                    if number == 0 {
                        let device = if *hook == "ingress" { "device eth0" } else { "" };
                        let drops =
                            *kind == "filter" && self.one_in(if ["input", "forward"].contains(hook) { 5 } else { 40 });
                        text += &format!(
                            "type {kind} hook {hook} {device} priority {priority}; policy {};\n",
                            if drops { "drop" } else { "accept" }
                        );
                    }
                    for _ in 0..self.pick(&[0, 1, 2, 3]) {
                        text += &self.native_rule(kind, hook, *priority == "raw", number);
                    }
                    text += "}\n";
                }
            }
            text += "}\n";
        }
        text
    }

    fn native_sets(&mut self) -> String {
        let sets = "set hosts { type ADDRESS ; elements = { HOST , HOST , HOST } }\n \
            set nets { type ADDRESS ; flags interval ; auto-merge ; elements = { NETWORK , NETWORK } }\n \
            set ports { type inet_service ; flags interval ; elements = { 80 , 81-443 , 30465-65535 } }\n \
            set services { type ADDRESS . inet_proto . inet_service ; elements = { HOST . tcp . PORT , HOST . udp . PORT , HOST . tcp . PORT } }\n \
            set ranges { type ADDRESS . inet_service ; flags interval ; elements = { NETWORK . 80-443 , NETWORK . 30465 } }\n \
            set links { type ifname ; elements = { \"cali1\" , \"lo\" } }\n \
            set seen { type ADDRESS ; flags dynamic ; }\n \
            map verdicts { type inet_proto . inet_service : verdict ; elements = { tcp . 443 : accept , udp . 80 : return } }\n";
        self.fill(sets)
    }

    fn native_rule(&mut self, kind: &str, hook: &str, is_raw: bool, number: usize) -> String {
        let is_tracked = hook != "ingress" && !is_raw;
        let mut parts = Vec::new();
        let devices: &[&str] = match hook {
            "forward" => {
                &["iifname ~ NAME", "oifname ~ NAME", "oif ~ eth0", "iifname . oifname { \"eth0\" . \"cali1\" }"]
            }
            "postrouting" => &["oifname ~ NAME", "oifname @links"],
            _ => &["iifname ~ NAME", "iif ~ cali1", "iifname { \"eth0\" , \"lo\" }", "iifname ~ @links"],
        };
        parts.extend(self.one_in(5).then(|| self.pick(devices)));
        parts.extend((is_tracked && self.one_in(3)).then(|| self.pick(&OF_CONNTRACK)));
        parts.extend(self.pick(&[true, true, false]).then(|| self.pick(&MATCHES)));
        parts.extend((self.has_doubts && is_tracked && self.one_in(12)).then(|| self.pick(&UNDECIDABLE)));
        // nft refuses a rule whose matches name two protocols, and fib after routing.
        let has_protocol = |part: &&str| {
            part.starts_with("tcp") || part.starts_with("udp") || part.contains("l4proto") || part.contains(" tcp ")
        };
        let next = format!("{kind}-{hook}-{}", self.pick(&[number + 1, USER_CHAINS]));
        let statement = match (kind, hook) {
            _ if number < USER_CHAINS && self.one_in(3) => self.pick(&[
                "jump NEXT",
                "goto NEXT",
                "IP daddr vmap { PODS : jump NEXT , NODE : return }",
                "meta l4proto . th dport vmap { tcp . 80 : goto NEXT , tcp . 30465 : jump NEXT }",
            ]),
            _ if self.one_in(8) => {
                self.pick(&["return", "accept", "counter", "meta l4proto . th dport vmap @verdicts"])
            }
            _ if is_raw && self.one_in(3) => "notrack",
            _ if self.one_in(3) => self.pick(&MARKING),
            _ if is_tracked && self.one_in(6) => {
                self.pick(&["ct mark set meta mark", "meta mark set ct mark", "ct mark set 0x1 accept"])
            }
            ("nat", "prerouting") if self.has_doubts && self.one_in(3) => self.pick(&[
                "meta l4proto tcp redirect to :PORT",
                "meta l4proto tcp dnat IP addr . port to numgen random mod 2 map { 0 : POD . 443 , 1 : POD . 80 }",
            ]),
            ("nat", "prerouting") => self.pick(&[
                "meta l4proto tcp dnat IP to ENDPOINT",
                "dnat IP to HOST",
                "meta l4proto tcp dnat IP addr . port to tcp dport map { 80 : POD . 443 , 30465 : POD . 80 }",
            ]),
            ("nat", _) => self.pick(&["masquerade", "masquerade fully-random", "snat to NODE"]),
            (_, "input" | "forward") => {
                self.pick(&["accept", "accept", "drop", "reject", "meta l4proto tcp reject with tcp reset"])
            }
            _ if self.one_in(10) => "drop",
            _ => "accept",
        };
        let mut has_one = statement.contains("l4proto tcp");
        parts.retain(|part| !(has_protocol(part) && std::mem::replace(&mut has_one, true)));
        parts.retain(|part| !(part.starts_with("fib") && ["postrouting", "ingress"].contains(&hook)));
        let comment = if self.one_in(10) { " comment \"not } a; # rule\"" } else { "" };
        let statement = statement.replace("NEXT", &next);
        self.fill(&format!("{} {statement}", parts.join(" "))) + comment + "\n"
    }
}
