use model::{
    event::{Conntrack, Place},
    net::Hook,
};

use super::*;

/// Conntrack confirms an entry after every chain, and drops the packet if its tuple is taken.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Netfilter, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.netfilter_drop().filter(|dropped| dropped.is_on_node() && case.verdict.is_none())?;
    // Without hooks: the source is translated, which the last of the chains does, and no rule fits the drop.
    let before = match case.sees_hooks() {
        true => dropped.before.filter(|before| before.place == Place::Passed(Hook::Postrouting)),
        false => Some(dropped.seen.event).filter(|_| case.suspects.names().is_empty() && !case.suspects.is_blind),
    };
    let before = before.filter(|before| before.conntrack == Conntrack::New)?;
    let source =
        case.transmission.snat.filter(|_| before.tunnel.is_none() && dropped.direction() == Direction::Request)?;
    let summary = format!(
        "Every chain accepted the SYN, but the source port that SNAT gave it on {} was taken towards {}, so conntrack dropped it.",
        source.ip,
        case.target_name()
    );
    let fix = Fix::new(
        "If it fails only now and then, two SYNs raced for one port: add --random-fully to the SNAT rule. If it keeps \
         failing, no port is free: give the rule more ports or addresses. conntrack -S counts these drops as insert_failed.",
    );
    // A bridge's or a device's chains come later still.
    let is_sure = case.sees_hooks() && case.suspects.names().is_empty();
    let cause = Cause::new(CauseCode::SnatExhausted, Certainty::observed_if(is_sure), summary).at(dropped);
    Some(
        cause
            .because(format!(
                "The SYN left POSTROUTING as {source}, and was dropped as its conntrack entry was to be confirmed."
            ))
            .fix(fix),
    )
}
