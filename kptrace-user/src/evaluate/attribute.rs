//! Names the rule behind what the kernel was seen to do on one hook.

use super::{Branch, End, Outcome, Packet, Truth, hook::through, mark::Masked, walk::Budget};
use crate::{
    net::{Address, Hook, Mark, Tuple},
    rules::save::Dump,
};

/// How a packet left a hook. Its tuple and mark, where they were seen, rule out more branches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observed {
    pub fate: Fate,
    pub tuple: Option<Tuple>,
    pub mark: Option<Mark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Passed,
    /// With no answer seen. A REJECT can do this too, since the kernel limits the rate of its answers.
    Dropped,
    Rejected,
}

#[derive(Clone, Debug)]
pub enum Attribution<'d> {
    /// Every branch that agrees with the kernel has this one's [`Branch::decider`]. It keeps only
    /// the steps that they all share.
    Named(Box<Branch<'d>>),
    /// One branch for each possible decider. A branch that could not be followed is always among them.
    Candidates(Vec<Branch<'d>>),
    /// These rules cannot have done it: something else did, or they have changed since.
    Nothing,
}

/// `packet` is as it entered `hook`.
pub fn attribute<'d>(dumps: &[&'d Dump], hook: Hook, packet: Packet, observed: Observed) -> Attribution<'d> {
    let mut distinct: Vec<Branch> = Vec::new();
    let branches = through(dumps, hook, Branch::start(hook, packet.clone()), &mut Budget::new());
    for branch in branches.into_iter().filter(|branch| observed.agrees_with(&packet, branch)) {
        let decision = |branch: &Branch<'d>| (branch.outcome, branch.decider().map(|step| step.rule));
        match distinct.iter_mut().find(|other| decision(other) == decision(&branch)) {
            Some(twin) => twin.keep_common(&branch),
            None => distinct.push(branch),
        }
    }
    match &distinct[..] {
        [] => Attribution::Nothing,
        [only] if !matches!(only.outcome, Outcome::Unknown(_)) => Attribution::Named(distinct.remove(0).into()),
        _ => Attribution::Candidates(distinct),
    }
}

impl Observed {
    fn agrees_with(&self, entered: &Packet, branch: &Branch) -> bool {
        let packet = &branch.packet;
        let has_same_fate = match (branch.outcome, self.fate) {
            (Outcome::Unknown(_), _) => return true,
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
        let has_same_mark =
            self.mark.is_none_or(|Mark(value)| packet.mark.matches(Masked { value, mask: u32::MAX }) != Truth::No);
        has_same_fate && has_same_tuple && has_same_mark
    }
}

/// MASQUERADE and REDIRECT pick some local address, which at least is not the remote one that they replace.
fn may_have_ip(before: End, after: End, seen: Address) -> bool {
    let has_other_type = before.address_type.zip(after.address_type).is_some_and(|(before, after)| before != after);
    after.ip.exact().map_or(!has_other_type || before.ip.exact() != Some(seen.ip), |ip| ip == seen.ip)
}
