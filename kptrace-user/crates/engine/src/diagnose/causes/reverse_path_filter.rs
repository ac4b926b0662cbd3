use model::{
    facts::node::{RouteKind, RoutingRule},
    net::Mark,
};

use super::*;
use crate::diagnose::{
    routing::{self, Choice, Question},
    words,
};

const STRICT: i64 = 1;
const LOOSE: i64 = 2;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::SourceValidation, find)];

pub fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
    if let Some(cause) = by_mark(case, dropped) {
        return Some(cause);
    }
    let is_named = dropped.reason() == "IP_RPFILTER";
    let (tuple, input) = (dropped.seen.outermost(), dropped.seen.event.input.as_ref()?);
    if !is_named && (dropped.seen.reason.is_some() || tuple.source.ip.is_ipv6()) {
        return None;
    }
    let source = tuple.source.ip;
    let path = |device: &str| format!("net/ipv4/conf/{device}/rp_filter");
    let [all, own] = ["all", &input.name].map(|device| *case.facts.sysctl(path(device)).known()?);
    let back =
        routing::choose_route(case, &Question { from: tuple.destination.ip, to: source, mark: Mark(0), input: "lo" });
    let route = back.and_then(|choice| if let Choice::Route(_, route) = choice { Some(route) } else { None });
    let leads_away = route.and_then(|route| route.device).is_some_and(|device| device != input.index);
    if !(is_named || all.max(own) == Some(STRICT) && leads_away && case.link(input.index)?.master.is_none()) {
        return None;
    }
    if route.is_some_and(|route| route.device == Some(input.index)) {
        let summary = format!(
            "The reverse path filter dropped the {} from {source}, though the route back leads by {} now.",
            dropped.packet_name(),
            input.name
        );
        let fix = Fix::new("The route may have been away for a moment. Follow it with ip monitor route.");
        let cause = Cause::new(CauseCode::ReversePathFilter, Certainty::Inferred, summary).at(dropped);
        return Some(cause.also(words::drop_evidence(case, dropped)).fix(fix));
    }
    let summary = format!(
        "The {} came in by {}, but the route back to {source} does not lead there, so the reverse path filter drops it.",
        dropped.packet_name(),
        input.name
    );
    let fix = match (routing::route_off_link(case, source, tuple.destination.ip, input), own) {
        (Some(route), _) => routing::delete_route(
            case,
            route,
            format!("{source} is on the link of {}: remove the route that leads elsewhere.", input.name),
        ),
        (None, Some(own)) if route.is_some() && all.max(Some(own)) == Some(STRICT) => Fix::new(format!(
            "Route {source} by {}, or if the two ways are meant to differ, make the filter loose.",
            input.name
        ))
        .sysctl(&path(&input.name), LOOSE, own),
        _ if back.is_none() => {
            Fix::new(format!("See the route back with ip route get {source}, and make it lead by {}.", input.name))
        }
        _ => Fix::new(format!("Add a route to {source} by {}.", input.name)),
    };
    let settings = all.zip(own).map(|(all, own)| {
        format!("rp_filter is {all} for all devices and {own} for {}; the larger counts.", input.name)
    });
    let way_back = route.map(|route| format!("The route back is {}.", routing::route_words(case, route)));
    let cause = Cause::new(CauseCode::ReversePathFilter, Certainty::observed_if(is_named), summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).also(settings).also(way_back).fix(fix))
}

/// With `src_valid_mark`, the way back is looked up with the packet's mark, which may be meant for its way on.
fn by_mark(case: &Case, dropped: PacketDrop) -> Option<Cause> {
    let is_named = ["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE", "IP_RPFILTER"].contains(&dropped.reason());
    let (tuple, input, mark) = (dropped.seen.outermost(), dropped.seen.event.input.as_ref()?, dropped.seen.mark);
    if !(is_named || martian_source::is_unnamed_in_routing(dropped)) || mark == Mark(0) || tuple.source.ip.is_ipv6() {
        return None;
    }
    let (case, source) = (&case.lenient_with_old_recordings(), tuple.source.ip);
    let paths = ["all", &input.name].map(|device| format!("net/ipv4/conf/{device}/src_valid_mark"));
    let path = paths.into_iter().find(|path| case.facts.sysctl(path.clone()).known() == Some(&Some(1)))?;
    let back = routing::choose_route(case, &Question { from: tuple.destination.ip, to: source, mark, input: "lo" })?;
    let Choice::Route(rule @ RoutingRule { mark: Some(_), .. }, route) = back else { return None };
    let is_refused = route.kind == RouteKind::Local || dropped.reason() == "IP_RPFILTER";
    let leads = if route.kind == RouteKind::Local { "calls every address local" } else { "leads another way" };
    let summary = format!(
        "The {} has the mark {mark}, and src_valid_mark makes the kernel check its source {source} with that mark. Routing rule {} then picks table {}, which {leads}, so the packet is dropped.",
        dropped.packet_name(),
        rule.priority,
        route.table
    );
    let fix = Fix::new(
        "Turn src_valid_mark off, unless the VPN that set it needs it. If so, keep the mark off this traffic.",
    )
    .sysctl(&path, 0, 1);
    let cause = Cause::new(CauseCode::ReversePathFilter, Certainty::observed_if(is_named), summary).at(dropped);
    is_refused.then(|| cause.also(words::drop_evidence(case, dropped)).because(format!("{path} is 1.")).fix(fix))
}
