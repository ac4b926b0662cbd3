//! `no-route` and `no-source-port`, for a `connect()` that made no packet.

use model::{
    event::{FailedConnect, Lack},
    facts::{cluster::Role, node::Link},
    net::{Family, is_link_local},
    text,
};

use super::*;
use crate::diagnose::routing::{self, Choice, Question};

pub const FINDER: Finder = Finder::stops(Stage::Routing, find);

fn find(case: &Case) -> Option<Cause> {
    let failed = case.attempt.failed_connect()?;
    let find = |case: &Case| match failed.lack {
        Lack::Route => without_route(case, failed),
        Lack::SourcePort => Some(without_port(case, failed)),
    };
    match case.in_pod() {
        Some(pod) => Some(in_pod::retell(case, find(&pod)?)),
        None => find(case),
    }
}

/// A socket with a route in a later table also misses in the first, so only the routes show a failure.
fn without_route(case: &Case, failed: &FailedConnect) -> Option<Cause> {
    let question = Question { from: failed.tuple.source.ip, to: case.destination().ip, mark: failed.mark, input: "lo" };
    let mut refusal = no_route::refusal(case, &question)?;
    let is_virtual = case.intent.as_ref().is_some_and(|intent| intent.role == Role::ClusterIp);
    if matches!(routing::choose_route(case, &question), Some(Choice::Nothing)) {
        refusal.fix = if is_virtual && !case.is_in_pod {
            route_to_cluster_ip(case)
        } else {
            Fix::new(format!("Add a default route, or a route to {}.", question.to))
        };
    }
    let summary = format!(
        "{} cannot connect to {}, because {}. No SYN was made.",
        failed.process,
        case.destination(),
        refusal.words
    );
    let cause = Cause::new(CauseCode::NoRoute, Certainty::Observed, summary)
        .because("The kernel's route lookup for this connect() found nothing.");
    let order = is_virtual.then(|| {
        "A ClusterIP needs a route too, since connect() looks for one before any rule translates the address.".into()
    });
    Some(cause.also(order).also(refusal.chosen_by).fix(refusal.fix))
}

/// Any device will do, since the SYN is routed again after its DNAT. It only gives the SYN its source.
fn route_to_cluster_ip(case: &Case) -> Fix {
    let (fix, family) =
        (Fix::new("Restore the default route, or add a route for the whole Service range."), case.family());
    let has_address = |link: &&Link| {
        link.addresses
            .iter()
            .map(|it| it.addr())
            .any(|ip| Family::of(ip) == family && !ip.is_loopback() && !is_link_local(ip))
    };
    let devices = case.links().into_iter().flatten().filter(|link| link.is_up).filter(has_address);
    let Some(device) =
        devices.min_by_key(|link| (link.is_tunnel() || link.is_kind("bridge") || link.is_kind("dummy"), link.index))
    else {
        return fix;
    };
    let command = |verb| {
        format!("{} route {verb} {} dev {}", family.ip_command(), case.destination().ip, text::word(&device.name))
    };
    fix.command(command("add"), command("del")).lasting("Covers this one address, and lasts until a reboot.")
}

fn without_port(case: &Case, failed: &FailedConnect) -> Cause {
    let summary = format!(
        "{} cannot connect to {}, most likely because {} has no source port left for that address (EADDRNOTAVAIL). No SYN was made.",
        failed.process,
        case.destination(),
        case.host()
    );
    let fix = Fix::new(format!(
        "Have the client keep its connections and use them again, or widen net.ipv4.ip_local_port_range where it runs. To see who holds the ports there: ss -tanp dst {}",
        case.destination().ip
    ));
    Cause::new(CauseCode::NoSourcePort, Certainty::Inferred, summary)
        .because("The socket had a route, began to connect, and closed before it had a source port.")
        .fix(fix)
}
