//! A node's rules and settings at one place on a path, in words that can be compared with its twin's.

use std::{collections::VecDeque, io, net::IpAddr};

use linux::{
    netlink::Socket,
    node::{self, links, routes},
    rulebook::{Rulebook, Tables},
};
use model::{
    check::{Aspect, Kind, Question},
    facts::{
        node::{Route, RouteKind, RoutingRule, RuleAction},
        rules::{Backend, TableId},
    },
    net::{Family, Hook},
    text,
};
use rules::{Site, Table};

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
    let has_nat = !matches!(hook, Hook::Forward | Hook::Input);
    Rulebook::default().read(family, if has_nat { Tables::All } else { Tables::WithoutLegacyNat }, |rules| {
        let tables = rules.tables_for(family).filter(|table| !table.is_link_layer());
        let bases = tables.flat_map(|table| table.base_chains.iter().map(move |base| (table, base)));
        let wanted = bases.filter(|(_, base)| base.site == Site::Hook(hook) && (has_nat || !base.is_nat));
        wanted.flat_map(|(table, base)| walk(table, &table.id(family, &base.name), &base.name)).collect()
    })
}

/// The base chain and those that it leads to, the nearest first.
fn walk(table: &Table, id: &TableId, base: &str) -> Vec<Aspect> {
    let is_native = id.backend == Backend::Nftables;
    let place =
        if is_native { format!("nftables {} {}", id.family, id.name) } else { format!("{} {}", id.backend, id.name) };
    let (mut aspects, mut queue) = (Vec::<Aspect>::new(), VecDeque::from([base]));
    while let Some(name) = queue.pop_front().filter(|_| aspects.len() < MAX_CHAINS) {
        let subject = format!("{place}/{name}");
        let Some(chain) = table.chain(name).filter(|_| aspects.iter().all(|known| known.subject != subject)) else {
            continue;
        };
        queue.extend(chain.rules.iter().filter_map(|rule| rule.target()));
        let policy =
            chain.drops_by_policy.then(|| if is_native { "policy drop".into() } else { format!("-P {name} DROP") });
        let lines = Some(policy.into_iter().chain(chain.rules.iter().map(|rule| rule.text.to_string())).collect());
        aspects.push(Aspect { kind: if aspects.is_empty() { Kind::BaseChain } else { Kind::Chain }, subject, lines });
    }
    aspects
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
