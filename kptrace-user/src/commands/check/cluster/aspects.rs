//! A node's rules and settings at one place on a path, in words that can be compared with its twin's.

use std::{collections::VecDeque, io, net::IpAddr};

use linux::{
    netlink::Socket,
    node::{self, links, routes},
    rulebook::{Rulebook, Tables, nft, tools},
};
use model::{
    check::{Aspect, Kind, Question},
    facts::{
        node::{Route, RouteKind, RoutingRule, RuleAction},
        rules::{Backend, ChainId},
    },
    net::{Family, Hook},
    text,
};

/// Of one table, from the base chain on.
const MAX_CHAINS: usize = 48;
/// A chain that would go past this many bytes is left out, and so not compared.
const MAX_TEXT: usize = 1 << 20;

/// Empty if the rules could not be read, since a chain that is not listed is taken for empty.
pub fn answer(question: &Question) -> Vec<Aspect> {
    let chains = question.hook.map_or(Ok(Vec::new()), |hook| chains(question.family, hook));
    let Ok(mut aspects) = chains.inspect_err(|error| log::warn!("cannot read the rules to compare: {error}")) else {
        return Vec::new();
    };
    let mut room = MAX_TEXT;
    for aspect in &mut aspects {
        let size = aspect.lines.iter().flatten().map(String::len).sum();
        match room.checked_sub(size) {
            Some(left) => room = left,
            None => aspect.lines = None,
        }
    }
    aspects.extend(settings(question));
    aspects.extend(question.route_to.map(|ip| Aspect {
        kind: Kind::Routes,
        subject: format!("the routes to {ip}"),
        lines: route_lines(ip).ok(),
    }));
    aspects
}

/// Those of each device are apart, since a twin's may have another name.
fn settings(question: &Question) -> Vec<Aspect> {
    let (ip, bridge, keys) = match question.family {
        Family::Ipv4 => ("ipv4", "iptables", ["forwarding", "rp_filter"]),
        Family::Ipv6 => ("ipv6", "ip6tables", ["forwarding", "disable_ipv6"]),
    };
    let line = |path: &String| {
        let value = node::sysctl(path).ok()?;
        // The two are one switch, which people know by the shorter name.
        let path = if path == "net/ipv4/conf/all/forwarding" { "net/ipv4/ip_forward" } else { path };
        Some(format!("{} = {value}", if path.contains('.') { path.into() } else { path.replace('/', ".") }))
    };
    let aspect =
        |subject, paths: &[String]| Aspect { kind: Kind::Setting, subject, lines: paths.iter().map(line).collect() };
    let of = |device: &str| keys.map(|key| format!("net/{ip}/conf/{device}/{key}"));
    let device = question.device.as_deref().filter(|device| text::is_plain_name(device) && !device.contains('/'));
    let aspects = [
        Some(aspect("the sysctls".into(), &of("all"))),
        device.map(|device| aspect(format!("the sysctls of {device}"), &of(device))),
        Some(aspect("the sysctls of bridges".into(), &[format!("net/bridge/bridge-nf-call-{bridge}")])),
    ];
    aspects.into_iter().flatten().collect()
}

fn chains(family: Family, hook: Hook) -> io::Result<Vec<Aspect>> {
    let mut aspects = Vec::new();
    let has_nat = !matches!(hook, Hook::Forward | Hook::Input);
    for dump in Rulebook::default().dumps(family, if has_nat { Tables::All } else { Tables::WithoutNat })? {
        for table in dump.tables.iter().filter(|table| table.chain(hook.name()).is_some()) {
            let subject =
                |chain: &str| format!("{} {}/{chain}", table.backend.unwrap_or(Backend::IptablesNft), table.name);
            aspects.extend(walk(hook.name(), ["-j", "-g"], subject, |name| {
                let chain = table.chain(name)?;
                let policy = chain.drops_by_policy.then(|| format!("-P {name} DROP"));
                Some(Some(policy.into_iter().chain(chain.rules.iter().map(ToString::to_string)).collect()))
            }));
        }
    }
    let native = nft::Reader::default().base_chains(family)?.into_iter();
    for (base, _) in native.filter(|(base, on)| *on == hook && base.table.backend == Backend::Nftables) {
        let subject = |chain: &str| format!("nftables {} {}/{chain}", base.table.family, base.table.name);
        aspects.extend(walk(&base.name, ["jump", "goto"], subject, |name| Some(native_lines(&base.table.chain(name)))));
    }
    Ok(aspects)
}

/// The base chain and those that it leads to, the nearest first. `read` gives `None` for what is no chain.
fn walk(
    base: &str,
    jumps: [&str; 2],
    subject: impl Fn(&str) -> String,
    read: impl Fn(&str) -> Option<Option<Vec<String>>>,
) -> Vec<Aspect> {
    let (mut aspects, mut queue) = (Vec::<Aspect>::new(), VecDeque::from([base.to_owned()]));
    while let Some(name) = queue.pop_front().filter(|_| aspects.len() < MAX_CHAINS) {
        let subject = subject(&name);
        let Some(lines) = aspects.iter().all(|known| known.subject != subject).then(|| read(&name)).flatten() else {
            continue;
        };
        for line in lines.iter().flatten() {
            let words: Vec<_> = line.split_whitespace().collect();
            queue.extend(words.windows(2).rfind(|pair| jumps.contains(&pair[0])).map(|pair| pair[1].to_owned()));
        }
        aspects.push(Aspect { kind: if aspects.is_empty() { Kind::BaseChain } else { Kind::Chain }, subject, lines });
    }
    aspects
}

fn native_lines(id: &ChainId) -> Option<Vec<String>> {
    // nft would read any other name as a command.
    (text::is_plain_name(&id.table.name) && text::is_plain_name(&id.name)).then_some(())?;
    let family = id.table.family.to_string();
    let listing =
        tools::run("nft", &["--stateless", "--terse", "list", "chain", &family, &id.table.name, &id.name]).ok()?;
    let body = listing.lines().skip_while(|line| !line.starts_with("\tchain ")).filter(|line| line.starts_with("\t\t"));
    Some(body.map(|line| line.trim().to_owned()).collect())
}

fn route_lines(ip: IpAddr) -> io::Result<Vec<String>> {
    let socket = &mut Socket::new();
    let (routing, links) = (routes::covering(socket, ip)?, links::read(socket)?);
    let route = |route: &Route| {
        let kind =
            if let RouteKind::Refuse(refusal) = route.kind { format!("{} ", refusal.name()) } else { String::new() };
        let device =
            links.iter().find(|link| Some(link.index) == route.device).map(|link| format!(" dev {}", link.name));
        let gateway = route.gateway.map(|gateway| format!(" via {gateway}"));
        format!(
            "{kind}{}{}{} table {}",
            route.network,
            gateway.unwrap_or_default(),
            device.unwrap_or_default(),
            route.table
        )
    };
    let rule = |rule: &RoutingRule| {
        let selectors = [
            rule.is_inverted.then(|| " not".into()),
            rule.from.map(|from| format!(" from {from}")),
            rule.to.map(|to| format!(" to {to}")),
            rule.mark.map(|(value, mask)| format!(" fwmark {value}/{mask}")),
            rule.input.as_ref().map(|input| format!(" iif {input}")),
        ];
        let action = match rule.action {
            RuleAction::Lookup(table) => format!("lookup {table}"),
            RuleAction::Goto(priority) => format!("goto {priority}"),
            RuleAction::Refuse(refusal) => refusal.name().into(),
            RuleAction::Nothing => "nop".into(),
        };
        format!("rule {}:{} {action}", rule.priority, selectors.into_iter().flatten().collect::<String>())
    };
    let mut routes: Vec<_> = routing.routes.iter().map(route).collect();
    routes.sort();
    Ok(routing.rules.iter().map(rule).chain(routes).collect())
}
