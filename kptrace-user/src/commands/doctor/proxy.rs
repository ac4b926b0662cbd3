//! The node's rule backends, and what serves its Services.

use std::{collections::HashSet, io};

use linux::{
    netlink::Socket,
    node::kube_proxy,
    rulebook::{Rulebook, tools},
};
use model::{
    facts::kube_proxy::Distribution,
    facts::{node::Link, other_proxy::OtherProxy, rules::Backend},
    net::Family,
    net::Protocol,
    text,
};

use super::{Check, Finding};

pub fn examine(links: &[Link]) -> Vec<Finding> {
    let mut rules = Rulebook::default();
    if let Err(error) = rules.check_access() {
        let unread = |check: Check| check.unknown(format!("the rules cannot be read: {}", error.kind()));
        return [Check::Backends, Check::RuleText, Check::Proxy].map(unread).into();
    }
    let mut findings = match backends(&mut rules) {
        Ok(used) => vec![describe(&used), rule_text(&used)],
        Err(error) => vec![Check::Backends.limited(
            format!("not all rules can be read: {error}"),
            "Run kptrace as root, with CAP_NET_ADMIN and CAP_NET_RAW",
        )],
    };
    // The quick guess takes any legacy nat table for kube-proxy's.
    let is_confirmed =
        |rules: &mut Rulebook| rules.proxies(Protocol::Tcp, Family::Ipv4).map_or(true, |found| !found.is_empty());
    let mode =
        rules.proxy_mode().filter(|mode| *mode != Backend::IptablesLegacy.to_string() || is_confirmed(&mut rules));
    findings.push(proxy(mode, links));
    findings
}

fn backends(rules: &mut Rulebook) -> io::Result<Vec<Backend>> {
    let (mut all, mut seen) = ([rules.backends(Family::Ipv4)?, rules.backends(Family::Ipv6)?].concat(), HashSet::new());
    all.retain(|backend| seen.insert(*backend));
    Ok(all)
}

fn describe(used: &[Backend]) -> Finding {
    match used {
        [] => Check::Backends.ok("no backend holds rules"),
        [_, _, ..] if used.contains(&Backend::IptablesLegacy) => Check::Backends.limited(
            format!("{} hold rules. A packet must pass them all, and each tool lists only its own", text::list(used)),
            "Move everything on this node to one iptables backend, and empty the other",
        ),
        _ => Check::Backends.ok(text::list(used)),
    }
}

fn rule_text(used: &[Backend]) -> Finding {
    let tool = |backend: &Backend| backend.program(Family::Ipv4);
    let (found, missing): (Vec<_>, Vec<_>) =
        used.iter().map(tool).partition(|name| tools::run(name, &["--version"]).is_ok());
    Check::RuleText.ok(match (&found[..], &missing[..]) {
        ([], []) => "no tool is needed".into(),
        ([], _) => format!("from the kernel, without {}", text::list(missing)),
        _ => format!("from the kernel, and from {}", text::list(found)),
    })
}

fn proxy(mode_of_rules: Option<String>, links: &[Link]) -> Finding {
    let health = kube_proxy::health(&mut Socket::new());
    let restart = format!("{}, after reading its log", Distribution::restart(health.distribution));
    let Some(mode) = mode_of_rules else {
        return match (OtherProxy::among(links), health.process) {
            (Some(proxy), _) => Check::Proxy.limited(proxy.blind_spot(), proxy.advice.trim_end_matches('.')),
            (None, Some(process)) => Check::Proxy.limited(format!("{process} runs, and has no rules here"), restart),
            (None, None) => Check::Proxy.ok("no kube-proxy; packets are explained as on any Linux host"),
        };
    };
    let rules = format!("kube-proxy's rules are in {mode}");
    match (health.process, health.status) {
        (Some(process), _) if health.is_stopped => {
            Check::Proxy.limited(format!("{rules}, but {process} is stopped"), restart)
        }
        (_, Some(200)) => Check::Proxy.ok(format!("{rules}, and it calls itself healthy")),
        (_, Some(status)) => Check::Proxy.limited(format!("{rules}, but its /healthz answers {status}"), restart),
        (Some(process), None) => Check::Proxy.ok(format!("{rules}; {process} runs")),
        (None, None) => {
            Check::Proxy.ok(format!("there are {mode} rules, but no kube-proxy process or health port is visible"))
        }
    }
}
