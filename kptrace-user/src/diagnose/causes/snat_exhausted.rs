use super::*;
use crate::{
    net::Hook,
    observation::{Conntrack, Place},
};

/// Conntrack confirms an entry after every chain, and drops the packet if its tuple is taken.
pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.netfilter_fall().filter(|fall| fall.is_on_node() && case.verdict.is_none())?;
    // Without hooks: the source is translated, which the last of the chains does, and no rule fits the drop.
    let before = match case.start.setup.hooks {
        true => fall.before.filter(|before| before.place == Place::Passed(Hook::Postrouting)),
        false => Some(fall.seen.sighting).filter(|_| case.suspects.names().is_empty() && !case.suspects.is_blind),
    };
    let before = before.filter(|before| before.conntrack == Conntrack::New)?;
    let source = case.journey.snat.filter(|_| before.tunnel.is_none() && fall.direction() == Direction::Request)?;
    let summary = format!(
        "Every chain accepted the SYN, but SNAT found no free source port on {} towards {}, so conntrack dropped it.",
        source.ip,
        case.target_name()
    );
    let fix = Fix::new(
        "Give the SNAT rule more ports or addresses and add --random-fully, or make fewer connections to this \
         target. conntrack -S counts these drops as insert_failed.",
    );
    let cause = Cause::new(CauseCode::SnatExhausted, summary).at(fall).observed_if(case.start.setup.hooks);
    Some(
        cause
            .because(format!(
                "The SYN left POSTROUTING as {source}, and was dropped as its conntrack entry was to be confirmed."
            ))
            .fix(fix),
    )
}
