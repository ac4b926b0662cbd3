use model::net::Mark;

use super::*;
use crate::diagnose::{
    routing::{self, Choice, Question},
    words,
};

const STRICT: i64 = 1;
const LOOSE: i64 = 2;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::SourceValidation, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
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
