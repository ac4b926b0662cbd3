use model::net::Mark;

use super::*;
use crate::diagnose::routing::{Choice, Question};

const STRICT: i64 = 1;
const LOOSE: i64 = 2;

pub fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
    let is_named = dropped.reason() == "IP_RPFILTER";
    let (tuple, input) = (dropped.seen.outermost(), dropped.seen.event.input.as_ref()?);
    if !is_named && (dropped.seen.reason.is_some() || tuple.source.ip.is_ipv6()) {
        return None;
    }
    let source = tuple.source.ip;
    let path = |device: &str| format!("net/ipv4/conf/{device}/rp_filter");
    let (all, own) = (case.facts.sysctl(path("all")).copied(), case.facts.sysctl(path(&input.name)).copied());
    let back = case.choose_route(&Question { from: tuple.destination.ip, to: source, mark: Mark(0), input: "lo" });
    let route = back.and_then(|choice| if let Choice::Route(_, route) = choice { Some(route) } else { None });
    let leads_away = route.and_then(|route| route.device).is_some_and(|device| device != input.index);
    if !(is_named || all.max(own) == Some(STRICT) && leads_away && case.link(input.index)?.master.is_none()) {
        return None;
    }
    let summary = format!(
        "The {} came in by {}, but the route back to {source} does not lead there, so the reverse path filter drops it.",
        dropped.packet_name(),
        input.name
    );
    let fix = match (case.route_off_link(source, tuple.destination.ip, input), own) {
        (Some(route), _) => case.delete_route(
            route,
            format!("{source} is on the link of {}: remove the route that leads elsewhere.", input.name),
        ),
        (None, Some(own)) if route.is_some() && all.max(Some(own)) == Some(STRICT) => Fix::new(format!(
            "Route {source} by {}, or if the two ways are meant to differ, make the filter loose.",
            input.name
        ))
        .sysctl(&path(&input.name), LOOSE, own),
        _ => Fix::new(format!("Add a route to {source} by {}.", input.name)),
    };
    let settings = all.zip(own).map(|(all, own)| {
        format!("rp_filter is {all} for all devices and {own} for {}; the larger counts.", input.name)
    });
    let way_back = route.map(|route| format!("The route back is {}.", case.route_words(route)));
    let cause = Cause::new(CauseCode::ReversePathFilter, summary).at(dropped).observed_if(is_named);
    Some(cause.because(case.drop_evidence(dropped)).also(settings).also(way_back).fix(fix))
}
