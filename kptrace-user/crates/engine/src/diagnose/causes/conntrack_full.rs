use model::{event::Conntrack, net::Hook};

use super::*;

const LIMIT: &str = "net/netfilter/nf_conntrack_max";

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Conntrack, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.netfilter_drop().filter(|dropped| dropped.is_on_node() && !case.is_verdict_traced())?;
    // The raw table comes before conntrack.
    if case.verdict.as_ref().is_some_and(|verdict| verdict.id.chain.table.name == "raw") {
        return None;
    }
    if dropped.seen.conntrack != Conntrack::None
        || !matches!(dropped.hook(), None | Some(Hook::Prerouting | Hook::Output))
    {
        return None;
    }
    let [count, limit] =
        ["net/netfilter/nf_conntrack_count", LIMIT].map(|path| *case.facts.sysctl(path.into()).known()?);
    // Entries expire all the time, so a full table may be a little under its limit by now.
    let (count, limit) = count.zip(limit).filter(|(count, limit)| *limit > 0 && *count >= *limit - *limit / 100)?;
    let summary = format!(
        "The conntrack table is full, so the kernel could not track the {} and dropped it.",
        dropped.packet_name()
    );
    let fix = Fix::new("Raise the limit, then find what holds so many connections (conntrack -L).")
        .sysctl(LIMIT, (limit * 2).max(131_072), limit)
        .lasting("Lasts until a reboot or a restart of kube-proxy, which sets it from conntrack.maxPerCore.");
    let cause = Cause::new(CauseCode::ConntrackFull, Certainty::Inferred, summary).at(dropped);
    Some(
        cause
            .because(format!("The table holds {count} of at most {limit} entries."))
            .because("Netfilter dropped the packet before it had an entry.")
            .fix(fix),
    )
}
