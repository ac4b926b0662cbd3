//! firewalld, with either backend. It sorts packets into zones and policies, each with chains of its own.

use model::{
    facts::rules::{Backend, TableFamily, TableId},
    net::{Family, Hook},
    text,
};

use super::{Connection, Meaning, Node, Opening, Owner, Stop, Traffic, Tunnel};

const PREFIXES: &[&str] = &[
    "firewalld",
    "FWDI_",
    "FWDO_",
    "FWD_",
    "IN_",
    "FORWARD_direct",
    "INPUT_direct",
    "OUTPUT_direct",
    "FORWARD_POLICIES",
    "INPUT_POLICIES",
];
const LASTING: &str = "It applies at once and is saved too, so it needs no reload, and survives one and a reboot.";

pub static OWNER: Owner = Owner { claims, is_default, meaning, allow, ..Owner::new("firewalld", PREFIXES) };

/// Why kube-proxy's iptables rules may be gone on a node that runs firewalld, and how to prevent it.
pub const WIPES_RULES: (&str, &str) = (
    "firewalld runs here, and is the likely reason: its start and its reload flush every iptables table. Version 1.3 \
     always does so, and later ones if they use the iptables backend or have direct rules.",
    "To keep it from happening again, change firewalld without --reload (run each command with and without \
     --permanent), upgrade it and use its nftables backend without direct rules, or run kube-proxy in nftables mode.",
);

pub fn is_running(node: &dyn Node, family: Family) -> bool {
    let native = TableId { backend: Backend::Nftables, family: TableFamily::Inet, name: "firewalld".into() };
    let direct = |backend| TableId::new(backend, family, "filter").chain("INPUT_direct");
    let chains = [native.chain("filter_INPUT"), direct(Backend::IptablesNft), direct(Backend::IptablesLegacy)];
    chains.map(|chain| node.chain(chain).is_some()).contains(&true)
}

/// With the iptables backend, its last word is a rule of the built-in chain, after the jumps to its zones.
fn claims(stop: &Stop) -> bool {
    let is_its_jump = |name: &str| ["_ZONES", "_POLICIES", "_POLICIES_post"].iter().any(|end| name.ends_with(end));
    stop.is_in_base_chain()
        && stop.is_unconditional()
        && stop.earlier_rules().filter_map(|rule| rule.target()).any(is_its_jump)
}

enum Decider<'a> {
    Zone(&'a str),
    Policy(&'a str),
}

/// From a chain such as `filter_IN_public_deny` or `FWD_public`, with whether it holds rules that somebody added.
fn decider_of<'a>(stop: &Stop, chain: &'a str) -> Option<(Decider<'a>, bool)> {
    let (direction, name) = chain.strip_prefix("filter_").unwrap_or(chain).split_once('_')?;
    ["IN", "FWD", "FWDI", "FWDO", "OUT"].contains(&direction).then_some(())?;
    let part = ["_pre", "_deny", "_allow", "_post"].iter().find_map(|part| name.strip_suffix(part));
    // The iptables backend names a policy's chains as it does a zone's.
    let is_after_policies =
        stop.trail.iter().any(|name| name.ends_with("_POLICIES_pre") || name.ends_with("_POLICIES_post"));
    let decider = match (part.unwrap_or(name), part.unwrap_or(name).strip_prefix("policy_")) {
        (_, Some(policy)) => Decider::Policy(policy),
        (policy, None) if is_after_policies => Decider::Policy(policy),
        (zone, None) => Decider::Zone(zone),
    };
    Some((decider, part.is_some()))
}

/// From 2.0, a zone's last word stands in the chain that dispatches, just after the jump to the zone.
fn decider<'a>(stop: &Stop<'a>) -> Option<(Decider<'a>, bool)> {
    let dispatched =
        stop.earlier_rules().filter(|_| stop.chain.name.ends_with("_POLICIES")).filter_map(|rule| rule.target());
    let zones = dispatched.filter_map(|chain| decider_of(stop, chain)).find(|(it, _)| matches!(it, Decider::Zone(_)));
    decider_of(stop, &stop.chain.name).or(zones)
}

fn is_default(stop: &Stop) -> bool {
    decider(stop).map_or(stop.is_unconditional(), |(_, is_added)| !is_added)
}

fn meaning(stop: &Stop) -> Option<Meaning> {
    let (reason, advice) = match stop.chain.name.as_str() {
        _ if stop.chain.table.name == "firewalld_policy_drop" => (
            "firewalld stops all new connections while it reloads, and in panic mode.",
            "If this goes on, look at firewall-cmd --query-panic, and end it with firewall-cmd --panic-off.",
        ),
        name if name.ends_with("_direct") => (
            "That is one of firewalld's direct rules, which run ahead of its zones.",
            "Find it with firewall-cmd --direct --get-all-rules, and remove it with --remove-rule, with and without --permanent.",
        ),
        "filter_PREROUTING" if stop.family == Family::Ipv6 => (
            "firewalld drops an IPv6 packet if the route back to its source leads out of another device.",
            "Mend the routes, or set IPv6_rpfilter=no in /etc/firewalld/firewalld.conf and restart firewalld.",
        ),
        "filter_INPUT" | "filter_FORWARD" if stop.rule().is_some_and(|rule| !rule.is_unconditional) => (
            "firewalld stops this packet ahead of its zones, as it does one that conntrack calls invalid.",
            "No zone or port changes that. If the packet is a reply, find why its request did not pass this node.",
        ),
        _ => return None,
    };
    Some(Meaning::Guard { reason, advice })
}

fn allow(stop: &Stop, traffic: &Traffic) -> Option<Opening> {
    // firewalld leaves its base chains' policies at accept, so this is somebody else's doing.
    if stop.is_policy {
        return None;
    }
    let decider = decider(stop).map(|(decider, _)| decider);
    let (scope, whose) = match (&decider, stop.input) {
        (Some(Decider::Zone(zone)), _) => (format!(" --zone={}", text::word(zone)), format!("firewalld's zone {zone}")),
        (Some(Decider::Policy(name)), _) => {
            (format!(" --policy={}", text::word(name)), format!("firewalld's policy {name}"))
        }
        (None, Some(device)) => (
            format!(
                " --zone=$(firewall-cmd --get-zone-of-interface={} 2>/dev/null || firewall-cmd --get-default-zone)",
                text::word(device)
            ),
            format!("firewalld's zone for {device}"),
        ),
        (None, None) => (String::new(), "firewalld's default zone".into()),
    };
    let family = if stop.family == Family::Ipv4 { "ipv4" } else { "ipv6" };
    let priority = if stop.is_default() { "" } else { " priority=-32768" };
    let rules =
        rich_rules(traffic).into_iter().map(|rule| format!("rich-rule='rule{priority} family={family} {rule} accept'"));
    let rules: Vec<String> = rules.collect();
    let with_advice = |advice, commands| Some(Opening { advice, commands, persistence: LASTING });
    // A zone's rules are for traffic to the node. What it forwards, only a policy or another zone can allow.
    match (stop.hook == Some(Hook::Forward) && !matches!(decider, Some(Decider::Policy(_))), traffic) {
        (_, _) if rules.is_empty() => Some(Opening::advice(format!(
            "That is the default of {whose}. Add the pods' network to the trusted zone: firewall-cmd --zone=trusted \
             --add-source=POD_CIDR, with and without --permanent."
        ))),
        (false, _) => with_advice(format!("Allow {traffic} in {whose}."), now_and_saved(&scope, &rules)),
        (true, Traffic::Cluster { pods: Some(pods), .. }) if stop.source.is_some_and(|ip| pods.contains(&ip)) => {
            with_advice(
                format!(
                    "{} forwards nothing that it does not know, whichever ports it has open. Put the pods' network into the \
                 trusted zone, which also lets pods reach the node's own ports.",
                    whose
                ),
                now_and_saved(" --zone=trusted", &[format!("source={pods}")]),
            )
        }
        (true, _) => Some(new_policy(&whose, traffic, &rules)),
    }
}

/// Each without its family and its verdict.
fn rich_rules(traffic: &Traffic) -> Vec<String> {
    match traffic {
        Traffic::Cluster { pods, .. } => pods
            .iter()
            .flat_map(|pods| ["source", "destination"].map(|side| format!("{side} address={pods}")))
            .collect(),
        Traffic::Tunnel(Tunnel { protocol, port, peers, is_outgoing }) => {
            let what =
                port.map_or(format!("protocol value={protocol}"), |port| format!("port port={port} protocol=udp"));
            let side = if *is_outgoing { "destination" } else { "source" };
            peers.iter().map(|peer| format!("{side} address={peer} {what}")).collect()
        }
        Traffic::Connection(Connection { protocol, server, pods, .. }) => {
            let exact = (!server.ip.is_unspecified()).then(|| server.ip.into());
            let to = pods.or(exact).map(|to| format!("destination address={to} ")).unwrap_or_default();
            vec![format!("{to}port port={} protocol={protocol}", server.port)]
        }
    }
}

/// A reload may flush kube-proxy's rules, so each change is made twice instead.
fn now_and_saved(scope: &str, settings: &[String]) -> Vec<(String, String)> {
    let command = |verb, when, setting| format!("firewall-cmd{when}{scope} --{verb}-{setting}");
    let both =
        |setting| ["", " --permanent"].map(|when| (command("add", when, setting), command("remove", when, setting)));
    settings.iter().flat_map(both).collect()
}

fn new_policy(whose: &str, traffic: &Traffic, rules: &[String]) -> Opening {
    const POLICY: &str = "firewall-cmd --permanent --policy=kubernetes";
    let settings = ["ingress-zone=ANY".into(), "egress-zone=ANY".into()].into_iter().chain(rules.iter().cloned());
    let settings: Vec<String> = settings.map(|setting| format!("{POLICY} --add-{setting}")).collect();
    let command = format!(
        "firewall-cmd --permanent --new-policy=kubernetes && {} && firewall-cmd --reload",
        settings.join(" && ")
    );
    Opening {
        advice: format!(
            "{whose} forwards nothing that it does not know, whichever ports it has open. Allow {traffic} with a policy. \
             A new policy needs a reload, which may flush kube-proxy's iptables rules until its next sync."
        ),
        commands: vec![(
            command,
            "firewall-cmd --permanent --delete-policy=kubernetes && firewall-cmd --reload".into(),
        )],
        persistence: "firewalld keeps it across a reload and a reboot.",
    }
}
