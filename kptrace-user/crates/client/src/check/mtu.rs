//! What a test of the path's MTU shows.

use model::{
    check::{PathMtu, Verdict},
    culprit::Culprit,
    report::{Cause, CauseCode, Certainty, Fix, Phase},
};
use smol_str::SmolStr;

/// `None` if packets of every size pass, or their sender is told that they are too big.
pub fn black_hole(peer: &str, PathMtu { passed, expected }: PathMtu) -> Option<Verdict> {
    (passed < expected).then_some(())?;
    let summary = format!(
        "Packets of {passed} bytes reach {peer} and come back, but those of {} to {expected} vanish with no ICMP error. So connections \
         open, and then hang on large data.",
        passed + 1
    );
    let fix = Fix::new(format!(
        "Raise the MTU on the path by {} bytes, or set the MTU to {passed} in the CNI's configuration. If a device on the way has that \
         MTU already, let ICMP's \"too big\" errors pass.",
        expected - passed
    ));
    let evidence =
        "Each size was sent as an ICMP echo that may not be fragmented, and one that failed was sent three times.";
    let cause = Cause::new(CauseCode::MtuBlackHole, Certainty::Observed, summary).because(evidence).fix(fix);
    Some(Verdict::failure(Cause { phase: Phase::Established, ..cause }))
}

/// The same in a cluster, where the way between the two nodes is at fault.
pub fn between(from: &SmolStr, to: Option<&SmolStr>, peer: &str, mtu: PathMtu) -> Option<Verdict> {
    let culprit = match to {
        Some(to) if to == from => Culprit::node(from),
        _ => Culprit::Way { from: Some(from.clone()), to: to.cloned(), is_both_ways: false },
    };
    Some(super::judge::about(from, culprit, black_hole(peer, mtu)?))
}

/// For the peers that accepted a connection, and whose MTU could not be tested.
pub fn untested(count: usize) -> Option<String> {
    (count > 0).then(|| {
        format!("the MTU was not tested for {}, which answered no echo", model::text::count(count, "endpoint"))
    })
}
