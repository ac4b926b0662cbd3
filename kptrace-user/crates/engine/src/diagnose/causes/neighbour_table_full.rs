use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::NextHop, find)];

pub fn find(case: &Case) -> Option<Cause> {
    let dropped = case.packet_drop().filter(|dropped| dropped.reason() == "NEIGH_CREATEFAIL")?;
    let summary = format!(
        "The kernel could not make a neighbour entry for the next hop of the {}, most likely because its table is full. All pods of a node share that table.",
        dropped.packet_name()
    );
    let family = if dropped.seen.outermost().source.ip.is_ipv4() { "ipv4" } else { "ipv6" };
    let path = format!("net/{family}/neigh/default/gc_thresh3");
    let limit = case.facts.inside(case.start.namespace).for_detail().sysctl(path.clone()).known().copied().flatten();
    let fix = Fix::new(format!("Raise {} on the node, and gc_thresh2 with it.", path.replace('/', ".")));
    let fix = match limit.filter(|_| !case.is_in_pod) {
        Some(limit) => fix.sysctl(&path, (limit * 4).max(8192), limit),
        None => fix,
    };
    let cause = Cause::new(CauseCode::NeighbourTableFull, Certainty::Inferred, summary).at(dropped);
    let limit = limit.map(|limit| {
        format!("The table may hold {limit} entries. When it is full, dmesg says \"neighbor table overflow\".")
    });
    Some(cause.also(words::drop_evidence(case, dropped)).also(limit).fix(fix))
}
