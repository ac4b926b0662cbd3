use super::*;
use crate::{
    net::Hook,
    observation::{Conntrack, Place},
};

/// Conntrack confirms an entry after every chain, and drops the packet if its tuple is taken.
pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.netfilter_fall().filter(|fall| fall.is_on_node() && case.verdict.is_none())?;
    let before = fall
        .before
        .filter(|before| before.place == Place::Passed(Hook::Postrouting) && before.conntrack == Conntrack::New)?;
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
    let cause = Cause::new(CauseCode::SnatExhausted, summary).at(fall);
    Some(
        cause
            .because(format!(
                "The SYN left POSTROUTING as {source}, and was dropped as its conntrack entry was to be confirmed."
            ))
            .fix(fix),
    )
}
