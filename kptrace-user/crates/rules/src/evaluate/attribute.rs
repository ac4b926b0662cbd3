//! Names the rule behind what the kernel was seen to do on one hook.

use model::{
    facts::hook_query::Fate,
    net::{Address, Mark, Tuple},
};

use super::{Branch, End, Outcome, Packet};

/// How a packet left a hook. Its tuple and mark, where they were seen, rule out more branches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observed {
    pub fate: Fate,
    pub tuple: Option<Tuple>,
    pub mark: Option<Mark>,
}

/// One branch for each [`Branch::decider`] that agrees with the kernel, with only the steps that all ways to it
/// share. A branch that could not be followed is always among them. If there is none, these rules cannot
/// have done it: something else did, or they have changed since. `packet` is as it entered the hook.
pub fn attribute<'d>(branches: Vec<Branch<'d>>, packet: &Packet, observed: Observed) -> Vec<Branch<'d>> {
    let mut distinct: Vec<Branch> = Vec::new();
    for branch in branches.into_iter().filter(|branch| observed.agrees_with(packet, branch)) {
        let decision = |branch: &Branch<'d>| (branch.outcome, branch.decider().map(|step| step.rule));
        match distinct.iter_mut().find(|other| decision(other) == decision(&branch)) {
            Some(twin) => twin.keep_common(&branch),
            None => distinct.push(branch),
        }
    }
    distinct
}

impl Observed {
    fn agrees_with(&self, entered: &Packet, branch: &Branch) -> bool {
        let packet = &branch.packet;
        let has_same_fate = match (branch.outcome, self.fate) {
            (Outcome::Unknown(_), _) => return true,
            (_, Fate::Queued) => false,
            (Outcome::Passed, fate) => fate == Fate::Passed,
            (Outcome::Dropped, fate) => fate == Fate::Dropped,
            (Outcome::Rejected, fate) => fate != Fate::Passed,
        };
        // The source port is not compared: NAT changes it without any rule when it is taken.
        let has_same_tuple = self.tuple.is_none_or(|Tuple { source, destination }| {
            may_have_ip(entered.source, packet.source, source)
                && may_have_ip(entered.destination, packet.destination, destination)
                && packet.destination.port.is_none_or(|port| port == destination.port)
        });
        let has_same_mark = self.mark.is_none_or(|Mark(seen)| seen & !packet.mark.unknown == packet.mark.value);
        has_same_fate && has_same_tuple && has_same_mark
    }
}

/// MASQUERADE and REDIRECT pick some local address, which at least is not the remote one that they replace.
fn may_have_ip(before: End, after: End, seen: Address) -> bool {
    let has_other_type = before.address_type.zip(after.address_type).is_some_and(|(before, after)| before != after);
    after.ip.exact().map_or(!has_other_type || before.ip.exact() != Some(seen.ip), |ip| ip == seen.ip)
}
